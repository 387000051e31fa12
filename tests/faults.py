"""Seeded faults on real workers under load, then a comparison with an undisturbed replay.

python -m tests.faults [--faults 200] [--seed 0] [--model adaptive]
"""

import argparse
import asyncio
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from urllib.parse import urlsplit

import orjson
import polars as pl
import redis
from aiokafka import AIOKafkaProducer

from roamcast.models.crowd import Crowd
from roamcast.models.hgarn import folder
from roamcast.models.settings import Settings
from roamcast.models.tally import Tally
from roamcast.replay import as_records, through
from roamcast.state.redis_store import RedisStore
from roamcast.stream import messages
from roamcast.stream.engine import Engine
from roamcast.stream.hgarn import Forecaster
from roamcast.stream.kafka import Cluster, partition_of
from roamcast.traces import simulate, table
from tests import servers
from tests.deployment import assert_alike, assert_same_state, records_on
from tests.gateway import Gateway
from tests.helpers import roamcast
from tests.servers import STEPS

NAMESPACE, PARTITIONS, ROLES = "faults", 4, ("main", "hgarn")
EVENTS_A_TICK, TICK_S = 10, 0.05
PERSONAL = ("markov", "stmp-psp", "ieip-psp")

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["__main__", "tests.crashing"])


def _work(*arguments):
    from tests import crashing

    crashing.work(*arguments)


class Harness:
    """Two workers of each role, which reach Redis and the broker through gateways."""

    def __init__(self, stack, model, hgarn, days, seed):
        self._stack, self._model, self._hgarn = stack, model, hgarn
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._random, self._logs = random.Random(seed), 0
        self._rows, self._sent, self._ends = _trace(days, seed), 0, [0] * PARTITIONS
        self._redis_port, kafka_port, state_port = (servers.free_port() for _ in range(3))
        self._start_redis()
        self._redis = redis.Redis(port=self._redis_port, host="127.0.0.1")
        broker = stack.enter_context(servers.tansu(advertised_port=kafka_port))
        self._gateways = {
            "Kafka": stack.enter_context(Gateway(kafka_port, urlsplit(f"//{broker}").port)),
            "Redis": stack.enter_context(Gateway(state_port, self._redis_port)),
        }
        self._cluster = Cluster(f"127.0.0.1:{kafka_port}", NAMESPACE, PARTITIONS)
        self._state = f"redis://127.0.0.1:{state_port}"
        self._loop = stack.enter_context(asyncio.Runner())
        self._producer = self._loop.run(self._connect())
        stack.callback(lambda: self._loop.run(self._producer.stop()))

        for gateway in self._gateways.values():  # neither is up yet when the workers start
            gateway.cut()
        self._workers = {role: [self._start(role), self._start(role)] for role in ROLES}
        servers.wait_until(lambda: all("waiting" in w.said() for w in self._everyone()), "a word")
        for gateway in self._gateways.values():
            gateway.mend()
        self.recover()

    def kill(self, role, step):
        victim = self._pick(role)
        self._until(victim.has_partitions, "partitions")
        victim.armed.value = STEPS.index(step)
        if step == "claimed":
            self._workers[role].append(self._start(role))
        self._until(lambda: not victim.is_alive(), f"a death at: {step}")
        assert victim.exitcode == -signal.SIGKILL, victim.said()
        if step != "claimed":
            self._workers[role].append(self._start(role))

    def join_and_leave(self, role):
        self._workers[role].append(newcomer := self._start(role))
        self._until(newcomer.has_partitions, "a rebalance")
        self._stop_one(role)

    def _stop_one(self, role):
        leaver = self._pick(role)
        leaver.terminate()
        self._until(lambda: not leaver.is_alive(), "a clean stop")
        assert leaver.exitcode == 0, leaver.said()

    def freeze(self, role):
        frozen = self._random.choice(self._workers[role])
        os.kill(frozen.pid, signal.SIGSTOP)
        self.recover()
        os.kill(frozen.pid, signal.SIGCONT)

    def cut_off(self, server):
        def complaints():
            return [worker.said().count("WARNING") for worker in self._everyone()]

        before = complaints()
        self._feed(20 * EVENTS_A_TICK)
        self._gateways[server].cut()
        servers.wait_until(lambda: all(map(int.__gt__, complaints(), before)), "a word", 60)
        self._gateways[server].mend()

    def lose_the_last_second(self):
        self._redis.save()
        self.recover()
        self._redis_process.kill()
        self._redis_process.wait()
        self._start_redis()

    def fill_redis(self):
        self._redis.config_set("maxmemory", 1)
        before = [worker.said().count("maxmemory") for worker in self._everyone()]
        self._until(
            lambda: [w.said().count("maxmemory") for w in self._everyone()] != before, "a word"
        )
        self._feed_for(1)
        self._redis.config_set("maxmemory", 0)

    def set_redis_to_evict(self):
        for role in ROLES:  # Tansu loses a group whose members leave together
            self._stop_one(role)
        self.recover()
        self._feed_for(1.5)
        self._redis.config_set("maxmemory-policy", "allkeys-lru")
        stopped, self._workers = self._everyone(), {}
        self._until(lambda: not any(worker.is_alive() for worker in stopped), "all to stop")
        assert all(worker.exitcode and "noeviction" in worker.said() for worker in stopped)
        self._redis.config_set("maxmemory-policy", "noeviction")
        self._workers = {role: [self._start(role), self._start(role)] for role in ROLES}

    def leave_gaps(self):
        self._feed(20 * EVENTS_A_TICK, gaps=True)

    def recover(self):
        """Keep up the load until every partition of both roles has got past where it is now."""
        self._feed(EVENTS_A_TICK)
        due = [*self._ends, *(offset + 1 for offset in self._offsets(":hgarn"))]
        self._until(
            lambda: all(map(int.__ge__, self._offsets() + self._offsets(":hgarn"), due)), "recovery"
        )

    def compare(self):
        """Returns what was compared."""
        settings, tally = Settings(self._model), Tally()
        engine, hgarn = Engine(settings, Crowd()), Forecaster(folder.load(self._hgarn), settings)
        expected = {"predictions": [], "visits": []}
        for output in through(engine, self._rows[: self._sent], hgarn):
            tally.add(output.tally)
            expected["predictions"] += [message.json for message in output.forecasts]
            expected["visits"] += [messages.visit(arrival).json for arrival in output.visits]
        servers.wait_until(lambda: self._offsets() == self._ends, "the last events")
        visits = Counter(r.partition for r in records_on(self._cluster, "visits"))
        ends = [visits[partition] for partition in range(PARTITIONS)]
        servers.wait_until(lambda: self._offsets(":hgarn") == ends, "the last visits")

        resends = 0
        for topic, wanted in expected.items():
            values = [record.value for record in records_on(self._cluster, topic)]
            sent = _by_id(values)
            assert len(sent) == len(set(values)), "a resend had other bytes"
            assert sent.keys() == _by_id(wanted).keys(), f"{topic} were lost or invented"
            for name, message in _by_id(wanted).items():
                self._assert_equal(sent[name], message)
            resends += len(values) - len(sent)
        assert_same_state(RedisStore(self._state, NAMESPACE), engine.users, tally)
        forecasts = len(expected["predictions"])
        return f"{self._sent:,} events, {forecasts:,} forecasts and {resends:,} resends"

    def _assert_equal(self, sent, expected):
        ours, theirs = orjson.loads(sent), orjson.loads(expected)
        if ours.get("model") == "hgarn":
            assert_alike([ours], [theirs])
        elif ours.get("model", PERSONAL[0]) in PERSONAL:
            assert sent == expected
        else:  # each partition has learned its own weights
            assert all(ours[field] == theirs[field] for field in ("visit", "time", "profile", "at"))

    def _start_redis(self):
        server = servers.redis_server("--dir", self._folder, port=self._redis_port)
        _, self._redis_process = self._stack.enter_context(server)

    def _start(self, role):
        arguments = ["worker", "--model", self._model]
        if role == "hgarn":
            arguments = ["hgarn", "worker", str(self._hgarn)]
        arguments += ["--kafka", self._cluster.brokers, "--state", self._state]
        arguments += ["--namespace", NAMESPACE, "--session-timeout-s", "2"]
        self._logs += 1
        worker = _Worker(arguments, self._folder / f"{self._logs}.log")
        self._stack.callback(worker.kill)
        return worker

    def _everyone(self):
        return [worker for workers in self._workers.values() for worker in workers]

    def _pick(self, role):
        return self._workers[role].pop(self._random.randrange(len(self._workers[role])))

    def _offsets(self, role=""):
        keys = (f"{NAMESPACE}{role}:{{{partition}}}:meta" for partition in range(PARTITIONS))
        return [int(self._redis.hget(key, "offset") or 0) for key in keys]

    def _until(self, condition, what):
        deadline = time.monotonic() + 90
        while not condition():
            for worker in self._everyone():
                assert worker.is_alive(), worker.said()
            assert time.monotonic() < deadline, (what, [w.said()[-900:] for w in self._everyone()])
            self._feed(EVENTS_A_TICK)
            time.sleep(TICK_S)

    def _feed_for(self, seconds):
        end = time.monotonic() + seconds
        self._until(lambda: time.monotonic() > end, "time to pass")

    async def _connect(self):
        await self._cluster.create_topics()
        await (producer := AIOKafkaProducer(**self._cluster.options)).start()
        return producer

    def _feed(self, n, gaps=False):
        async def send(records):
            batches = {}
            for record in records:
                partition = partition_of(record.key, PARTITIONS)
                batch = batches.setdefault(partition, self._producer.create_batch())
                if gaps:  # as compaction leaves them
                    batch._relative_offset += self._random.randrange(4)
                assert batch.append(timestamp=None, key=record.key, value=record.value)
            for partition, batch in batches.items():
                topic = self._cluster.topic("locations")
                sent = await (await self._producer.send_batch(batch, topic, partition=partition))
                self._ends[partition] = sent.offset + batch._relative_offset

        assert self._sent + n <= len(self._rows), "the trace is used up"
        self._loop.run(send(as_records(self._rows[self._sent : self._sent + n])))
        self._sent += n


class _Worker:
    def __init__(self, arguments, log):
        self._log, self.armed = log, _forks.Value("i", -1, lock=False)
        log.touch()
        self._process = _forks.Process(target=_work, args=(arguments, log, self.armed))
        self._process.start()

    def __getattr__(self, name):
        return getattr(self._process, name)

    def said(self):
        return self._log.read_text()

    def has_partitions(self):
        return "working on partitions" in self.said()


KILLS = [partial(Harness.kill, role=role, step=step) for role in ROLES for step in STEPS]
OTHERS = [
    *(partial(f, role=role) for f in (Harness.join_and_leave, Harness.freeze) for role in ROLES),
    *(partial(Harness.cut_off, server=server) for server in ("Kafka", "Redis")),
    *map(partial, (Harness.lose_the_last_second, Harness.fill_redis, Harness.set_redis_to_evict)),
    partial(Harness.leave_gaps),
]


def _trace(days, seed):
    """Most people check in, and some carry a receiver."""
    lives = list(simulate.lives(40, days, seed))
    fixes = [simulate.fixes_of(life, 1800) for life in lives[:6]]
    check_ins = [simulate.stays_of(life).drop("until") for life in lives[6:]]
    return table.in_time_order(pl.concat(fixes + check_ins, how="diagonal", rechunk=True))


def _by_id(values):
    return {orjson.loads(value)["id"]: value for value in values}


def run(faults, model, hgarn, seed=0):
    os.environ["OMP_NUM_THREADS"] = "1"  # a pool of threads would not survive a fork
    faults = random.Random(seed).sample(faults, len(faults))
    with ExitStack() as stack:
        harness = Harness(stack, model, hgarn, min(1000, 90 + 10 * len(faults)), seed)
        for number, fault in enumerate(faults, 1):
            started = time.monotonic()
            fault(harness)
            harness.recover()
            print(number, fault.func.__name__, *fault.keywords.values(), end=": ")
            print(f"{time.monotonic() - started:.1f} s", flush=True)
        print(f"{len(faults)} faults, {harness.compare()}: all as in an undisturbed replay")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=Settings().model)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trace, hgarn = Path(scratch, "trace.parquet"), Path(scratch, "hgarn")
        table.with_dates(_trace(14, given.seed)).write_parquet(trace)
        roamcast("hgarn", "train", trace, "--out", hgarn, "--epochs", 1)
        run(list(islice(cycle(KILLS + OTHERS), given.faults)), given.model, hgarn, given.seed)


if __name__ == "__main__":
    main()
