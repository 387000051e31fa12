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
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import polars as pl
import redis
from confluent_kafka import Producer

from roamcast.models.settings import Settings
from roamcast.models.units import HOUR_MS
from roamcast.replay import as_records
from roamcast.simulation import simulate
from roamcast.simulation.delivery import delivered
from roamcast.simulation.devices import reports_of
from roamcast.stream import clock
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.sending import partition_of
from roamcast.traces import table
from tests.support import brokers, servers
from tests.support.helpers import roamcast
from tests.support.servers import STEPS
from tests.support.switch import switch
from tests.support.undisturbed import Comparison

NAMESPACE, PARTITIONS, ROLES = "faults", 4, ("main", "hgarn")
EVENTS_A_TICK, TICK_S = 10, 0.05

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["__main__", "tests.support.crashing"])


def _work(*arguments):
    from tests.support import crashing

    crashing.work(*arguments)


class Harness:
    """Two workers of each role, a broker and a Redis."""

    def __init__(self, stack, model, hgarn, days, seed):
        self._stack, self._model, self._hgarn = stack, model, hgarn
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._random, self._logs = random.Random(seed), 0
        self._sent, self._ends = 0, [0] * PARTITIONS
        self._rows, self._silent, self._late = _load(days, seed)
        self._switch = stack.enter_context(switch(servers.free_port()))
        self._redis = redis.Redis(port=self._switch.to, host="127.0.0.1")
        self._state = f"redis://127.0.0.1:{self._switch.server_address[1]}"
        (self._broker,) = stack.enter_context(brokers.cluster())
        self._cluster = Cluster(self._broker.address, NAMESPACE, PARTITIONS)
        asyncio.run(self._cluster.create_topics())

        self._broker.kill()  # Neither server is up when the workers start.
        self._workers = {role: [self._start(role), self._start(role)] for role in ROLES}
        servers.wait_until(lambda: all("waiting" in w.said() for w in self._everyone()), "a word")
        self._start_broker()
        self._start_redis()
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
        leaver = self._pick(role)
        leaver.terminate()
        self._until(lambda: not leaver.is_alive(), "a clean stop")
        assert leaver.exitcode == 0, leaver.said()

    def freeze(self, role):
        frozen = self._random.choice(self._workers[role])
        os.kill(frozen.pid, signal.SIGSTOP)
        self.recover()
        os.kill(frozen.pid, signal.SIGCONT)

    def kill_the_broker(self):
        with self._outage():
            self._broker.kill()
        self._start_broker()

    def restart_the_broker(self):
        with self._outage():
            self._broker.stop()
        self._start_broker()

    def restart_redis(self):
        with self._outage():
            self._redis.shutdown(save=True)
            self._redis_process.wait()
        self._start_redis()

    @contextmanager
    def _outage(self):
        """Give the workers a batch, stop a server under them, and wait until they all say so."""

        def complaints():
            return [worker.said().count("WARNING") for worker in self._everyone()]

        before = complaints()
        self._feed(20 * EVENTS_A_TICK)
        time.sleep(self._random.uniform(0, 0.2))
        yield
        deadline = time.monotonic() + 60
        while silent := [
            worker
            for worker, then, now in zip(self._everyone(), before, complaints(), strict=True)
            if now == then
        ]:
            assert time.monotonic() < deadline, [(w.exitcode, w.said()[-3000:]) for w in silent]
            time.sleep(TICK_S)

    def lose_the_last_second(self):
        self._redis.save()
        self.recover()
        self._redis_process.kill()
        self._redis_process.wait()
        self._start_redis()

    def fail_over(self):
        """The former primary becomes a replica, and keeps the workers' connections open."""
        old, old_process, port = self._redis, self._redis_process, servers.free_port()
        self._start_redis(port)
        new = redis.Redis(port=port, host="127.0.0.1")
        new.replicaof("127.0.0.1", self._switch.to)
        self._until(lambda: new.info("replication")["master_link_status"] == "up", "a replica")
        old.execute_command("FAILOVER")
        servers.wait_until(lambda: new.info("replication")["role"] == "master", "a new primary")
        self._redis, self._switch.to = new, port
        self.recover()
        old_process.kill()

    def crash_and(self, role, fault):
        """Apply a second fault while a dead worker's partitions are still waiting for an owner."""
        self._feed(20 * EVENTS_A_TICK)
        self._pick(role).kill()
        self._workers[role].append(self._start(role))
        getattr(self, fault)()

    def fill_redis(self):
        self._redis.config_set("maxmemory", 1)
        before = [worker.said().count("maxmemory") for worker in self._everyone()]
        self._until(
            lambda: [w.said().count("maxmemory") for w in self._everyone()] != before, "a word"
        )
        self._feed_for(1)
        self._redis.config_set("maxmemory", 0)

    def set_redis_to_evict(self):
        self._feed_for(1.5)
        self._redis.config_set("maxmemory-policy", "allkeys-lru")
        stopped, self._workers = self._everyone(), {}
        self._until(lambda: not any(worker.is_alive() for worker in stopped), "all to stop")
        assert all(worker.exitcode and "noeviction" in worker.said() for worker in stopped)
        self._redis.config_set("maxmemory-policy", "noeviction")
        self._workers = {role: [self._start(role), self._start(role)] for role in ROLES}

    def abort_a_transaction(self):
        """Its events would make the true ones late, and it leaves a gap in the offsets."""
        producer = self._connect({"transactional.id": "aborted"})
        producer.init_transactions(60)
        producer.begin_transaction()
        self._produce(producer, self._rows[self._sent + 500 : self._sent + 600])
        producer.abort_transaction(60)

    def recover(self):
        """Keep up the load until every partition of both roles has got past where it is now."""
        self._feed(EVENTS_A_TICK)
        due = [*self._ends, *(offset + 1 for offset in self._offsets(":hgarn"))]
        self._until(
            lambda: all(
                map(int.__ge__, self._offsets() + self._offsets(":hgarn"), due, strict=True)
            ),
            "recovery",
        )

    def compare(self):
        """Returns what was compared."""
        setup = self._cluster, self._state, self._model, self._hgarn
        return Comparison(*setup, self._sent, self._late, self._offsets).compare()

    def _start_redis(self, port=None):
        options = "--dir", self._folder, "--repl-diskless-sync-delay", "0"
        server = servers.redis_server(*options, port=port or self._switch.to)
        _, self._redis_process = self._stack.enter_context(server)

    def _start_broker(self):
        self._broker.start()
        self._producer = self._connect({"enable.idempotence": True})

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

    def _connect(self, settings):
        return Producer({"bootstrap.servers": self._broker.address, "log_level": 0} | settings)

    def _feed(self, n):
        assert self._sent + n <= len(self._rows), "the trace is used up"
        for message in self._produce(self._producer, self._rows[self._sent : self._sent + n]):
            self._ends[message.partition()] = message.offset() + 1
        self._sent += n

    def _produce(self, producer, rows):
        messages = []
        for record in as_records(rows):
            producer.produce(
                self._cluster.topic("locations"),
                record.value,
                record.key,
                partition_of(record.key, PARTITIONS),
                on_delivery=lambda _, message: messages.append(message),
                # These users' timers have run out already, so ticks race with their next events.
                timestamp=clock.now_ms() - 3 * HOUR_MS * (record.key.decode() in self._silent),
            )
        assert not producer.flush(60) and not any(message.error() for message in messages)
        return messages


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
    *map(partial, (Harness.kill_the_broker, Harness.restart_the_broker, Harness.restart_redis)),
    *map(partial, (Harness.lose_the_last_second, Harness.fill_redis, Harness.set_redis_to_evict)),
    *map(partial, (Harness.abort_a_transaction, Harness.fail_over)),
]
PAIRS = [
    partial(Harness.crash_and, role=role, fault=fault)
    for fault in ("fail_over", "restart_redis", "kill_the_broker", "fill_redis")
    for role in ROLES
]


def _load(days, seed):
    """Return the events in their order of delivery, who falls silent, and who sends late.

    Most people check in, some send a fix each half hour, and some only while they move.
    """
    lives = list(simulate.lives(40, days, seed))
    tables = [simulate.fixes_of(life, 1800) for life in lives[:4]]
    tables += [reports_of(life, "owntracks-ios") for life in lives[4:8]]
    tables += [simulate.stays_of(life).drop("until") for life in lives[8:]]
    users = [rows["user"][0] for rows in tables]
    for i in (late := (3, 4, 5, 8)):
        tables[i] = delivered(tables[i], "shuffled", seed)
    rows = pl.concat(tables, how="diagonal", rechunk=True)
    rows = rows.sort(pl.col("time").cum_max().over("user"), maintain_order=True)
    return rows, set(users[3:9]), {users[i] for i in late}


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
        table.with_dates(table.in_time_order(_load(14, given.seed)[0])).write_parquet(trace)
        roamcast("hgarn", "train", trace, "--out", hgarn, "--epochs", 1)
        run(
            list(islice(cycle(KILLS + OTHERS + PAIRS), given.faults)),
            given.model,
            hgarn,
            given.seed,
        )


if __name__ == "__main__":
    main()
