"""Real worker processes, between a broker and a Redis."""

import asyncio
import sys
from contextlib import ExitStack
from itertools import pairwise
from statistics import fmean

import orjson
import polars as pl
import psutil
import pytest
from aiokafka import AIOKafkaProducer

from tests.support.deployment import PERSONAL, Deployment, by_user
from tests.support.helpers import days_of, event, roamcast, run, stay
from tests.support.servers import wait_until


def assert_equals_replay(live, trace, model, n_workers):
    # A model that learns across users equals a replay only on one partition.
    partitions = ("--partitions", 8 if model in PERSONAL else 1)
    workers = live.workers(n_workers, "--model", model, *partitions)
    live.command("replay", trace)
    expected = roamcast("replay", trace, "--model", model)
    live.wait_for(pl.scan_parquet(trace).select(pl.len()).collect().item())
    assert [worker.stop() for worker in workers] == [0] * n_workers
    assert by_user(live.read()) == by_user(expected.lines) != []


# A plain run takes the start of each trace through one of these, and --exhaustive all through all.
PLAIN_ROWS = 10_000
SETUPS = [("stmp-psp", 2), ("markov", 1), ("ieip-psp", 2), ("stmp-psp", 1)]
SETUPS += [("markov", 2), ("ieip-psp", 1), ("stmp-jsp", 1), ("ieip-jsp", 1), ("adaptive", 1)]


def test_forecasts_equal_those_of_replay(kafka, state, namespace, tmp_path, trace, request):
    one = SETUPS[request.node.callspec.indices["trace"] % len(SETUPS)]
    if not (exhaustive := request.config.getoption("exhaustive")):
        pl.read_parquet(trace).head(PLAIN_ROWS).write_parquet(trace := tmp_path / "head.parquet")
    for model, n in SETUPS if exhaustive else [one]:
        with ExitStack() as stack:
            live = Deployment(kafka, state, f"{namespace}-{model}-{n}", tmp_path, stack)
            assert_equals_replay(live, trace, model, n)


def top_one(lines):
    """How often the first place of an arrival's forecast was where the user arrived next."""
    arrivals = [f for f in map(orjson.loads, by_user(lines)) if f["trigger"] == "arrived"]
    moves = [(a, b) for a, b in pairwise(arrivals) if a["user"] == b["user"]]
    return fmean(a["places"][0]["place"] == b["at"]["place"] for a, b in moves)


@pytest.mark.exhaustive
def test_adaptive_is_as_accurate_on_sixteen_partitions(live, long_trace):
    workers = live.workers(2, "--partitions", 16)
    live.command("replay", long_trace)
    expected = roamcast("replay", long_trace).lines
    live.wait_for(pl.scan_parquet(long_trace).select(pl.len()).collect().item())
    assert [worker.stop() for worker in workers] == [0, 0]
    sent = live.read()
    print(f"top-1 {top_one(sent):.4f} on 16 partitions, {top_one(expected):.4f} in replay")
    assert {line.split(b",")[0] for line in sent} == {line.split(b",")[0] for line in expected}
    assert top_one(sent) == pytest.approx(top_one(expected), abs=0.01)


def test_a_stopped_worker_resumes_where_it_was_and_repeats_nothing(live, simulated, tmp_path):
    rows = pl.read_parquet(simulated).head(30_000)
    for start, end in (0, 15_001), (15_001, len(rows)):
        live.send(rows[start:end], "--partitions", 1)
        worker = live.worker("--partitions", 1, *["--no-http"] * bool(start))
        live.wait_for(end)
        connections = psutil.Process(worker.process.pid).net_connections()
        assert [c.laddr.ip for c in connections if not c.raddr] == ["127.0.0.1"] * (not start)
        assert worker.stop() == 0
        assert f"{end - start:,} events" in worker.log.read_text()
    sent = [record.value for record in live.raw("predictions")]
    rows.write_parquet(trace := tmp_path / "head.parquet")
    assert sent == roamcast("replay", trace).lines  # on one partition, what is shared too


def test_bad_events_are_rejected_and_strays_find_their_way(live):
    events = stay(0, 20) + stay(25, 50, 3000)
    bad = {
        b"\xff\x00 not JSON": b"not_json",
        orjson.dumps(event(19) | {"lat": 91}): b"out_of_range",
        orjson.dumps(event(19) | {"lat": 0, "lon": 0}): b"null_island",
        orjson.dumps(event(3)): b"late",
        orjson.dumps(event(0) | {"time": "2999-01-01T00:00:00Z"}): b"future",
    }

    async def send(partition, values):
        options = {"bootstrap_servers": live.kafka, "compression_type": "gzip"}
        async with AIOKafkaProducer(**options) as producer:
            for value in values:
                await producer.send(f"{live.namespace}.locations", value, partition=partition)

    (worker,) = live.workers(1, "--heartbeat-file", "beat")
    wait_until(worker.log.with_name("beat").exists, "a heartbeat")
    asyncio.run(send(0, [*map(orjson.dumps, events[:20]), *bad]))
    live.wait_for(25)
    asyncio.run(send(5, [orjson.dumps(events[20:])]))
    live.wait_for(25 + 1 + 25)
    assert list(map(orjson.loads, live.read("--user", "u"))) == run(events).forecasts
    assert list(map(orjson.loads, live.read("--topic", "visits"))) == run(events).visits
    assert not live.read("--user", "v")
    assert {r.value: dict(r.headers)["reason"] for r in live.raw("rejected")} == bad
    shown = {orjson.loads(line)["reason"].encode() for line in live.read("--topic", "rejected")}
    assert shown == set(bad.values())


def test_topics_have_a_retention_and_replayed_records_are_not_old(live, simulated):
    live.send(pl.read_parquet(simulated).head(10))
    assert live.admin.settings(live.topic("locations"))["retention.ms"] == str(7 * 86_400_000)
    assert min(r.timestamp for r in live.raw("locations")) > 1000 * psutil.Process().create_time()


def test_speed_spaces_records_out(live, tmp_path):
    path = tmp_path / "two.jsonl"
    path.write_bytes(b"\n".join(map(orjson.dumps, [event(0), event(1)])))
    live.command("replay", path, "--speed", 60)
    first, second = live.raw("locations")
    assert second.timestamp - first.timestamp > 500


def test_publish_names_the_lines_that_are_not_events(live):
    lines = b"\xef\xbb\xbf" + orjson.dumps(event(0)) + b"\r\n\r\n{oops\n"
    said = live.command("publish", input=lines, fails=True).said
    assert "line 3" in said and "1 events sent" in said and "1 not_json" in said
    assert {(r.key, r.value) for r in live.raw("locations")} == {
        (b"u", orjson.dumps(event(0))),
        (None, b"{oops"),
    }


def test_a_worker_runs_in_a_folder_that_nobody_can_write_to(live):
    live.send(pl.DataFrame(days_of("a")), "--partitions", 1)
    worker = live.worker("--model", "markov", cwd="/proc" if sys.platform == "linux" else "/")
    worker.wait_to_say("working on partitions")
    live.wait_for_forecasts(6)
