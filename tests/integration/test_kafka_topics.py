"""Topics that grow, age, lose records or are deleted while roamcast uses them."""

import asyncio
import shutil
import signal
import time
from contextlib import ExitStack, aclosing

import orjson
import pytest

from roamcast.models.units import DAY_MS
from roamcast.stream import clock
from roamcast.stream.kafka import clients
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.markers import markers_in
from roamcast.stream.messages.encoding import encode
from tests.support import brokers
from tests.support.deployment import Deployment
from tests.support.helpers import CHECK_INS, event, roamcast, run
from tests.support.servers import wait_until

MARKOV = "--model", "markov"
EXPECTED = run(CHECK_INS, model="markov").forecasts


def publish(live, events):
    live.command("publish", input=b"\n".join(map(orjson.dumps, events)))


@pytest.mark.exhaustive
def test_partitions_are_added_under_running_workers(live):
    events = [e | {"user": str(user)} for e in CHECK_INS for user in range(20)]
    workers = live.workers(2, *MARKOV, "--partitions", 2)
    publish(live, events[:100])
    live.wait_for(100)
    for topic in "locations", "predictions", "visits":
        live.admin.grow(live.topic(topic), 5)
    publish(live, events[100:])
    live.wait_for_forecasts(len(events))
    assert set().union(*(worker.partitions() for worker in workers)) == set(range(5))
    expected = [encode(message) for message in run(events, model="markov").output.forecasts]
    assert sorted(live.read()) == sorted(expected) and not live.raw("rejected")


def test_a_subscriber_that_is_behind_misses_nothing_when_partitions_are_added(live):
    live.admin.create(topic := live.topic("predictions"))
    live.produce([{"id": "before"}], topic=topic)

    async def ids_heard():
        heard = []
        async with aclosing(clients.subscribe(Cluster(live.kafka, live.namespace))) as batches:
            await anext(batches)
            live.produce([{"id": "backlog"}], topic=topic)
            live.admin.grow(topic, 2)
            live.produce([{"id": "new partition"}], 1, topic)
            await asyncio.sleep(6)  # Its client learns of the partition while it is not reading.
            deadline = time.monotonic() + 30
            while len(heard) < 2 and time.monotonic() < deadline:
                heard += [orjson.loads(message)["id"] for message in await anext(batches)]
        return heard

    assert sorted(asyncio.run(ids_heard())) == ["backlog", "new partition"]


@pytest.mark.exhaustive
def test_a_worker_says_what_retention_deleted_and_carries_on(live):
    live.admin.create(topic := live.topic("locations"), retention_ms=DAY_MS)
    worker = live.worker(*MARKOV)
    worker.wait_to_say("working on")
    old = {"topic": topic, "timestamp": clock.now_ms() - DAY_MS + 8000}
    live.produce(CHECK_INS[:3], **old)
    live.wait_for(3)
    assert worker.stop() == 0
    live.produce(CHECK_INS[3:5], **old)
    wait_until(lambda: live.admin.oldest_offset(topic) == 5, "retention")

    live.produce(CHECK_INS[5:])
    live.worker(*MARKOV).wait_to_say("retention has deleted 2 unread records")
    live.wait_for(len(CHECK_INS))
    assert live.forecasts() == run(CHECK_INS[:3] + CHECK_INS[5:], model="markov").forecasts


def test_the_copy_of_an_old_feed_outlives_retention_and_keeps_its_receipt(live):
    live.admin.create(feed := f"{live.namespace}-feed", retention_ms=-1)
    live.admin.create(live.topic("locations"), retention_ms=DAY_MS)
    worker = live.worker(*MARKOV, "--feed", feed)
    worker.wait_to_say("working on")
    roamcast("forget", "gone", "--state", live.state, "--namespace", live.namespace)
    live.wait_for(1)  # The worker has noted the forgetting on the topic.

    received_ms = clock.now_ms() - 30 * DAY_MS
    too_soon = event(0) | {"time": received_ms // 1000 + 3600}
    backlog = [event(0, user="gone", place="a"), too_soon, *CHECK_INS]
    live.produce(backlog, topic=feed, timestamp=received_ms)
    live.wait_for(1 + len(backlog) + 1)
    assert live.forecasts() == EXPECTED
    assert [dict(r.headers)["reason"] for r in live.raw("rejected")] == [b"future"]
    records = live.raw("locations")
    assert min(record.timestamp for record in records) > clock.now_ms() - DAY_MS
    assert markers_in(records[-1:]) == markers_in(records[:1]) != {}


@pytest.mark.parametrize(
    "topic", ["locations", pytest.param("predictions", marks=pytest.mark.exhaustive)]
)
def test_a_deleted_topic_comes_back_whole_and_the_worker_carries_on(live, topic):
    worker = live.worker(*MARKOV, "--partitions", 4)
    worker.wait_to_say("working on")
    live.produce(CHECK_INS[:2], partition=3)
    live.wait_for(2)
    live.admin.delete(name := live.topic(topic))
    worker.wait_to_say(f"topic {name} is gone")
    assert len(wait_until(lambda: live.admin.partitions(name), "the topic")) == 4
    assert live.admin.settings(name)["segment.ms"] == str(DAY_MS)

    live.produce(CHECK_INS[2:], partition=3)  # These reach past the offset that Redis holds.
    expected = EXPECTED if topic == "locations" else EXPECTED[2:]
    live.wait_for_forecasts(len(expected))
    assert live.forecasts() == expected
    assert worker.stop() == 0


@pytest.mark.parametrize("worker_was", ["stopped", "running"])
@pytest.mark.exhaustive
def test_no_record_is_skipped_after_a_power_cut_took_the_end_of_the_log(
    state, namespace, tmp_path, worker_was
):
    """A copy of the broker's files from before the last writes stands for what was on disk."""
    with brokers.cluster() as (node,), ExitStack() as stack:
        live = Deployment(node.address, state, namespace, tmp_path, stack)
        worker = live.worker(*MARKOV, "--partitions", 1, "--session-timeout-s", 60)
        worker.wait_to_say("working on")
        assert live.admin.settings(live.topic("locations"))["flush.messages"] == "1"
        live.produce(CHECK_INS[:2])
        live.wait_for(2)
        log = next((node.data / f"{live.topic('locations')}-0").glob("*.log"))
        shutil.copy(log, on_disk := tmp_path / "on-disk.log")
        live.produce(CHECK_INS[2:5])
        wait_until(lambda: live.admin.group_offsets(namespace) == {0: 5}, "the group's offset")

        # A frozen worker stands for one whose next fetch comes after the producers' next records.
        worker.stop() if worker_was == "stopped" else worker.process.send_signal(signal.SIGSTOP)
        node.kill()
        shutil.copy(on_disk, log)
        node.start()
        live.produce(CHECK_INS[5:])
        if worker_was == "stopped":
            worker = live.worker(*MARKOV)
        worker.process.send_signal(signal.SIGCONT)
        worker.wait_to_say("partition 0 has lost records")
        live.wait_for_forecasts(len(CHECK_INS))
        assert live.forecasts() == EXPECTED


def assert_resumes_without_the_group(live, lose_offsets):
    worker = live.worker(*MARKOV)
    live.produce(CHECK_INS[:5])
    live.wait_for(5)
    assert worker.stop() == 0 and live.admin.group_offsets(live.namespace)[0] == 5
    lose_offsets()
    wait_until(lambda: not live.admin.group_offsets(live.namespace), "the offsets to go")
    live.produce(CHECK_INS[5:])
    live.worker(*MARKOV)
    live.wait_for(len(CHECK_INS))
    assert [orjson.loads(record.value) for record in live.raw("predictions")] == EXPECTED
    assert not live.raw("rejected")


@pytest.mark.exhaustive
def test_a_worker_resumes_from_redis_when_its_group_was_deleted(live):
    assert_resumes_without_the_group(live, lambda: live.admin.delete_group(live.namespace))


@pytest.mark.exhaustive
def test_a_worker_resumes_from_redis_when_its_groups_offsets_have_expired(
    state, namespace, tmp_path
):
    soon = {"offsets.retention.minutes": 1, "offsets.retention.check.interval.ms": 1000}
    with brokers.cluster(settings=soon) as (node,), ExitStack() as stack:
        live = Deployment(node.address, state, namespace, tmp_path, stack)
        assert_resumes_without_the_group(live, lambda: time.sleep(60))


def test_a_session_timeout_that_the_broker_refuses_is_named(live):
    worker = live.worker("--session-timeout-s", 1)
    assert worker.process.wait(90) == 1
    assert "refuses this --session-timeout-s" in worker.log.read_text()
