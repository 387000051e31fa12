"""Which notifications a user's records call for, and how the backlog delivers them."""

import asyncio
import random
from datetime import timedelta
from operator import attrgetter

import pytest
from msgspec.structs import replace

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.relay.delivery import Delivery, Failure
from roamcast.relay.destinations import Destinations, Watch
from roamcast.relay.notifications import Watcher
from roamcast.state import backlog as backlog_module
from roamcast.state.sqlite import SqliteStore
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.messages.schema import Correction
from tests.support.helpers import batch, drive, stay
from tests.support.vans import DAY_MIN, at_s, rounds, until

LAST_EVENING = 9 * DAY_MIN - 360 + 990  # The minute at which the van leaves its site on day 9.


def learned(events, name=None):
    engine = Engine(Settings(), enroute=enroute_host(Settings()))
    output, history = engine.process(batch(events)), engine.users.histories[events[0]["user"]]
    if name:
        engine.name_place(history, "home", name)
    return output, history


def notified(records, history, watch="home:15"):
    trips = Watcher()
    return [n for record in records for n in trips.follow(record, [Watch.parse(watch)], history)]


def in_order(output):
    return sorted([*output.forecasts, *output.enroute], key=attrgetter("time"))


def one_van(days):
    return [each for each in rounds(3, days) if each["user"] == "van-2"]


def turning_away():
    way = [*drive(LAST_EVENING, LAST_EVENING + 22, 6000, 1600, every=2, user="van-2")]
    way += drive(LAST_EVENING + 22, LAST_EVENING + 60, 1600, 20_000, every=2, user="van-2")
    way += stay(LAST_EVENING + 60, LAST_EVENING + 90, 20_000, user="van-2")
    return until(one_van(10), at_s(9, 16.49)) + way


@pytest.mark.parametrize("name", [None, "The yard"])
def test_each_way_home_is_announced_once_and_in_time(name):
    output, history = learned(one_van(10), name)
    found = notified(in_order(output), history)
    late = [n for n in found if n.timestamp.timestamp() > at_s(4, 0)]
    assert [n.type for n in late] == [
        "departed",
        "arrived",
        "departed",
        "approaching",
        "arrived",
    ] * 6
    for approaching, arrived in zip(late[3::5], late[4::5], strict=True):
        assert 8 < (arrived.data.at.since - approaching.timestamp).seconds / 60 < 20
    assert len({n.id for n in found}) == len(found)


def test_an_approach_is_cancelled_before_the_user_stops_elsewhere():
    output, history = learned(turning_away())
    *_, approaching, cancelled, arrived = notified(in_order(output), history)
    assert (approaching.type, cancelled.type) == ("approaching", "approach_cancelled")
    assert cancelled.data == approaching.data and cancelled.timestamp < arrived.data.at.since


def test_an_approach_that_a_tunnel_cancelled_is_announced_again():
    output, history = learned(until(one_van(10), at_s(9, 16.95)))
    way, announced = output.enroute[-1], notified(in_order(output), history)[-1]
    at = replace(output.forecasts[0].at, place="tunnel", since=announced.timestamp, presumed=True)
    time = way.time - timedelta(minutes=1)
    presumed = replace(output.forecasts[0], at=at, time=time)
    retraction = Correction(
        "", "van-2", "retracted", time, "", "tunnel", 0, 0, at.since, None, "explore"
    )
    before = [each for each in in_order(output) if each.time <= announced.timestamp]
    kinds = [n.type for n in notified([*before, presumed, retraction, way], history)[-5:]]
    assert kinds == ["approaching", "arrived", "approach_cancelled", "corrected", "approaching"]
    kinds = [n.type for n in notified([*before, retraction, presumed, way], history)[-3:]]
    assert kinds == ["approaching", "corrected", "arrived"]


def test_it_does_not_matter_which_topic_is_ahead():
    output, history = learned(turning_away())
    expected = sorted(n.id for n in notified(in_order(output), history))
    for seed in range(20):
        topics = [iter(output.forecasts), iter(output.enroute)]
        turns = [0] * len(output.forecasts) + [1] * len(output.enroute)
        random.Random(seed).shuffle(turns)
        turns = sorted(turns, reverse=bool(seed)) if seed < 2 else turns
        assert sorted(n.id for n in notified((next(topics[t]) for t in turns), history)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"mqtt": "http://host"},
        {"mqtt": "mqtt://me:pass/word@host"},
        {"mqtt": "mqtt://host", "mqtt_ca": "ca.pem"},
        {"mqtt_prefix": "a/#"},
        {"mqtt_topic": "#"},
        {"mqtt_topic": "roamcast/+/+"},
        {"webhook": "file:///word"},
        {"webhook_secret": "word"},
    ],
)
def test_a_bad_option_is_named_and_no_password_is_repeated(options):
    with pytest.raises(RoamcastError, match=f"--{[*options][-1].replace('_', '-')}") as refusal:
        Destinations(**options)
    assert "/word" not in str(refusal.value)


@pytest.fixture
def backlog():
    (backlog := SqliteStore.in_memory("").backlog).create()
    return backlog


def delivered(backlog, messages, fails, n):
    """The first `n` bodies to arrive, if `fails` says what becomes of each attempt."""
    arrived = []

    async def send(message):
        if not (failure := fails(message)):
            arrived.append(message.body)
        return failure

    async def deliver():
        (delivery := Delivery("webhook", backlog)).add([(m[:1].decode(), "", m) for m in messages])
        task = asyncio.create_task(delivery.run(send))
        async with asyncio.timeout(30):
            while len(arrived) < n:
                await asyncio.sleep(0.01)
        task.cancel()

    asyncio.run(deliver())
    return arrived


@pytest.mark.parametrize(
    ("is_refused", "order"), [(False, [b"b1", b"a1", b"a2"]), (True, [b"a2", b"b1", b"a1"])]
)
def test_a_failure_holds_up_only_its_user_and_a_refusal_nobody(backlog, is_refused, order):
    def fails(message):
        return Failure("no", is_refused) if message.body == b"a1" and not message.attempts else None

    assert delivered(backlog, [b"a1", b"a2", b"b1"], fails, 3) == order


def test_the_backlog_is_bounded_and_counts_what_it_drops(backlog, monkeypatch):
    monkeypatch.setattr(backlog_module, "MAX_WAITING", 3)
    backlog.add("webhook", [("a", "", b"a%d" % n) for n in range(5)], now_ms=0)
    assert backlog.counts("webhook") == (3, 2) and backlog.counts("mqtt") == (0, 0)
    # The oldest that is left was made long ago, and is given up at its first failure.
    arrived = delivered(backlog, [], lambda m: Failure("no") if m.body == b"a2" else None, 2)
    assert arrived == [b"a3", b"a4"] and backlog.counts("webhook") == (0, 3)
