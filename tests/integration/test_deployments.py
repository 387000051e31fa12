"""The ways that real clusters and producers differ from the simplest."""

import signal
import time
from contextlib import ExitStack

import polars as pl
import psutil
import pytest

from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.traces.read import read
from tests.support import servers
from tests.support.deployment import (
    Deployment,
    assert_same_state,
    by_user,
    contents,
    owned_by_anyone,
)
from tests.support.helpers import CHECK_INS, event, roamcast, run


def replayed(trace):
    engine, added = Engine(Settings(), Crowd(), enroute=enroute_host(Settings())), CrowdCounts()
    for output in run_engine(engine, read([trace]).rows):
        added.add(output.crowd_counts)
    return engine.users, added


def test_null_records_and_events_on_any_partition_without_a_key(live):
    live.worker("--model", "markov")
    for i in range(5):
        live.produce(CHECK_INS[2 * i : 2 * i + 2], partition=i)
        live.wait_for(2 + 4 * i)  # each stray is there twice
    live.produce([None], key=b"u")
    live.wait_for(19)
    assert live.forecasts() == run(CHECK_INS, model="markov").forecasts
    assert not live.raw("rejected")


@pytest.mark.exhaustive
def test_a_redis_cluster_of_three_nodes(kafka, namespace, tmp_path, town):
    with ExitStack() as stack:
        state, nodes = stack.enter_context(servers.redis_cluster())
        live, store = (
            Deployment(kafka, state, namespace, tmp_path, stack),
            RedisNamespace(state, namespace),
        )
        workers = live.workers(2)
        live.command("replay", town)
        live.wait_for(len(pl.read_parquet(town)))
        users, added = replayed(town)
        assert_same_state(store, users, added)
        assert all(node.dbsize() for node in nodes)
        roamcast("forget", users.names[0], "--state", state, "--namespace", namespace)
        assert owned_by_anyone(store) == sorted(users.names[1:])
        assert [worker.stop() for worker in workers] == [0, 0]  # or they would claim keys anew
        store.clear()
        assert sum(node.dbsize() for node in nodes) <= 1 + len(store.partitions())


def test_a_worker_carries_on_from_a_backfill(live, town, tmp_path):
    rows, store = pl.read_parquet(town), RedisNamespace(live.state, live.namespace)
    model, part = ("--model", "stmp-psp"), tmp_path / "old.parquet"
    backfill = "replay", part, *model, "--state", live.state, "--namespace", live.namespace
    lines = []
    for start in 0, 500:
        rows[start : start + 500].write_parquet(part)
        lines += roamcast(*backfill).lines
    (worker,) = live.workers(1, *model, "--partitions", 2)
    before = contents(store, "*:histories")
    assert "workers hold" in roamcast(*backfill, fails=True).said
    assert contents(store, "*:histories") == before != {}

    rows[1000:].write_parquet(part)
    live.command("replay", part)
    assert "--append" in live.command("replay", part, fails=True).said
    live.wait_for(len(rows) - 1000)
    assert by_user(lines + live.read()) == by_user(roamcast("replay", town, *model).lines)
    assert_same_state(store, *replayed(town))
    assert worker.stop() == 0
    assert "nothing was stored" in roamcast(*backfill, fails=True).said


@pytest.mark.exhaustive
def test_a_flood_into_a_stalled_redis_waits_on_the_topic(kafka, namespace, tmp_path):
    flood = [event(i, user=i % 8, pad=" " * 200_000) for i in range(1000)]
    with ExitStack() as stack:
        state, redis_process = stack.enter_context(servers.redis_server())
        live = Deployment(kafka, state, namespace, tmp_path, stack)
        worker = psutil.Process(live.workers(1)[0].process.pid)
        before = worker.memory_info().rss
        redis_process.send_signal(signal.SIGSTOP)
        for partition in range(8):
            live.produce(flood[partition::8], partition)
        time.sleep(3)
        assert worker.memory_info().rss - before < 100e6  # of 200 MB
        redis_process.send_signal(signal.SIGCONT)
        live.wait_for(len(flood))
