"""Comparing what disturbed workers published and stored with an undisturbed replay."""

import math
import time
from collections import Counter

import orjson

from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.hgarn import folder
from roamcast.models.settings import Settings
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.stream import clock
from roamcast.stream.engine import timers
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.hgarn.engine import HgarnEngine
from roamcast.stream.kafka import receipt
from roamcast.stream.kafka.ticks import decode_with_ticks
from roamcast.stream.messages.encoding import encode
from tests.support import servers
from tests.support.deployment import PERSONAL, assert_alike, assert_same_state, records_on


class Comparison:
    """`sent` counts the events, `late` names who sent late ones, and `offsets` reads a role's."""

    def __init__(self, cluster, state, model, hgarn, sent, late, offsets):
        self._cluster, self._state, self._model, self._hgarn = cluster, state, model, hgarn
        self._sent, self._late, self._offsets = sent, late, offsets

    def compare(self):
        """Returns what was compared."""
        settings, added = Settings(self._model), CrowdCounts()
        hgarn = HgarnEngine(folder.load(self._hgarn), settings)
        engine = Engine(settings, Crowd(), enroute=enroute_host(settings), batch_model=hgarn)
        expected = {"predictions": [], "enroute": [], "visits": [], "corrections": []}
        for output in self._replay_of_the_topic(engine):
            added.add(output.crowd_counts)
            expected["predictions"] += map(encode, output.forecasts)
            expected["enroute"] += map(encode, output.enroute)
            expected["visits"] += map(encode, output.visits)
            expected["corrections"] += map(encode, output.corrections)
        kinds = Counter(orjson.loads(correction)["kind"] for correction in expected["corrections"])
        assert kinds["retracted"] and kinds["found"], "the load lacked timers or late events"
        assert expected["enroute"], "the load lacked trips"
        visits = Counter(r.partition for r in records_on(self._cluster, "visits"))
        ends = [visits[partition] for partition in range(self._cluster.partitions)]
        servers.wait_until(lambda: self._offsets(":hgarn") == ends, "the last visits")

        resends = 0
        for topic, wanted in expected.items():
            values = [record.value for record in records_on(self._cluster, topic)]
            sent = _by_id(values)
            others = [(v, last) for v in values if (last := sent[orjson.loads(v)["id"]]) != v]
            assert not others, ("a resend had other bytes", len(others), others[:3])
            assert sent.keys() == _by_id(wanted).keys(), f"{topic} were lost or invented"
            for name, message in _by_id(wanted).items():
                self._assert_equal(sent[name], message)
            resends += len(values) - len(sent)
        assert_same_state(RedisNamespace(self._state, self._cluster.namespace), engine.users, added)
        forecasts, on_the_way = len(expected["predictions"]), len(expected["enroute"])
        return (
            f"{self._sent:,} events, {forecasts:,} forecasts, {on_the_way:,} on the way, "
            f"{kinds.total():,} corrections and {resends:,} resends"
        )

    def _replay_of_the_topic(self, engine):
        """Yield the outputs for the locations topic, once the workers have sent every tick due.

        Where a tick falls among the events depends on the faults, so the trace alone would not do.
        """
        ends, deadline, events = [0] * self._cluster.partitions, math.inf, 0
        while events < self._sent or len(timers.expired(engine.users, clock.now_ms())):
            assert time.monotonic() < deadline, "a timer was lost"
            new = [
                r for r in records_on(self._cluster, "locations") if r.offset >= ends[r.partition]
            ]
            for record in new:
                ends[record.partition] = record.offset + 1
            output = engine.process(decode_with_ticks(new, receipt.all_received_ms(new)).events)
            events += output.summary.events
            yield output
            # The first round replays nearly everything, which may itself take minutes.
            deadline = min(deadline, time.monotonic() + 60)
        assert events == self._sent
        servers.wait_until(
            lambda: all(map(int.__ge__, self._offsets(), ends, strict=True)), "the last records"
        )

    def _assert_equal(self, sent, expected):
        ours, theirs = orjson.loads(sent), orjson.loads(expected)
        if ours.get("trigger") == "enroute":  # each partition has learned its own weights
            assert all(ours[field] == theirs[field] for field in ("time", "lat", "lon", "from"))
            return
        if "model" in ours:
            assert ours["at"]["since"] <= ours["time"]
        # An HGARN worker that is behind reads a history that late events have amended since.
        if ours.get("model") == "hgarn" and ours["user"] not in self._late:
            assert_alike([ours], [theirs])
        elif ours.get("model", PERSONAL[0]) in PERSONAL:
            assert sent == expected
        else:  # each partition has learned its own weights
            assert all(ours[field] == theirs[field] for field in ("visit", "time", "profile", "at"))


def _by_id(values):
    return {orjson.loads(value)["id"]: value for value in values}
