"""Subscribers that stop, or are killed, and resume where their group left off."""

import asyncio
import subprocess
import time
from contextlib import aclosing, closing
from itertools import islice

import orjson
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from roamcast import subscribe
from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka import clients
from roamcast.stream.kafka.cluster import Cluster
from tests.support.helpers import CHECK_INS, run
from tests.support.servers import ROAMCAST, wait_until


def messages(*ids):
    return [{"id": each} for each in ids]


def batches_of(live, topic="predictions", group="app", **options):
    cluster = Cluster(live.kafka, live.namespace)
    return aclosing(clients.subscribe(cluster, topic, group=group, idle_s=0.5, **options))


async def ids_in(batches):
    return sorted([orjson.loads(each)["id"] async for batch in batches for each in batch])


def heard(live, *arguments, **options):
    async def read():
        async with batches_of(live, *arguments, **options) as batches:
            return await ids_in(batches)

    return asyncio.run(read())


def stored(live):
    return live.admin.group_offsets(f"{live.namespace}:app")


async def delete_before(live, offset):
    """Move the start of the predictions topic, as retention does."""
    await (admin := AIOKafkaAdminClient(bootstrap_servers=live.kafka)).start()
    partition = TopicPartition(live.topic("predictions"), 0)
    await admin.delete_records({partition: RecordsToDelete(offset)})
    await admin.close()


def test_a_killed_command_loses_nothing(live):
    live.admin.create(topic := live.topic("rejected"))
    live.produce(["before"], topic=topic)
    options = "--topic", "rejected", "--group", "app"
    command = [*ROAMCAST, "subscribe", "--kafka", live.kafka, "--namespace", live.namespace]
    events = [f"{n:0500}" for n in range(400)]  # These are more than a pipe holds.
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, *options], **pipes) as process:
        try:
            assert b"no stored position, and starts at the end" in process.stderr.readline()
            wait_until(lambda: stored(live) == {0: 1}, "the first position", 60)
            live.produce(events, topic=topic)
            written = [process.stdout.readline()]
            time.sleep(1.2 * clients.STORE_S)
        finally:
            process.kill()
        written += process.stdout
    assert len(written) < len(events)
    written += live.command("subscribe", *options, "--from-start", "--idle-s", 0.5).lines
    assert {orjson.loads(line)["event"].strip('"') for line in written} == set(events)


def test_a_forecast_is_read_once_the_loop_comes_back(live):
    live.admin.create(topic := live.topic("predictions"))
    live.produce(forecasts := run(CHECK_INS, model="markov").forecasts, topic=topic)
    ids, options = [each["id"] for each in forecasts], {"group": "app", "idle_s": 0.5}
    with closing(subscribe(live.kafka, live.namespace, from_start=True, **options)) as first:
        assert [each.id for each in islice(first, 3)] == ids[:3]
        wait_until(lambda: stored(live) == {0: 2}, "the position while the loop is busy", 30)
        assert next(first).id == ids[3]
    assert [each.id for each in subscribe(live.kafka, live.namespace, **options)] == ids[3:]
    assert stored(live) == {0: len(ids)}


def test_each_group_has_its_own_position_on_each_topic_and_finds_new_partitions(live, caplog):
    for topic in "visits", "corrections":
        live.admin.create(live.topic(topic))
    assert heard(live, "visits") == [] and "no stored position" in caplog.text
    live.produce(messages("a"), topic=live.topic("visits"))
    live.produce(messages("old"), topic=live.topic("corrections"))
    assert heard(live, "corrections") == heard(live, "visits", "hgarn") == []
    assert not live.admin.group_offsets(f"{live.namespace}.hgarn")

    caplog.clear()
    live.admin.grow(live.topic("visits"), 2)
    live.produce(messages("b"), 1, live.topic("visits"))
    assert heard(live, "visits") == ["a", "b"] and heard(live, "visits") == []
    assert "position" not in caplog.text


def test_a_subscriber_says_what_retention_deleted(live, caplog):
    live.admin.create(topic := live.topic("predictions"))
    assert heard(live) == []
    live.produce(messages("a", "b", "c"), topic=topic)
    asyncio.run(delete_before(live, 2))
    assert heard(live) == ["c"] and caplog.text.count("retention has deleted 2 unread") == 1

    async def fall_behind():
        async with batches_of(live) as batches:
            list(await anext(batches))
            # Each fills a fetch, so the subscriber cannot read ahead past the first.
            live.produce([{"id": id, "filler": "x" * 600_000} for id in "defg"], topic=topic)
            await delete_before(live, 6)
            return await ids_in(batches)

    caplog.clear()
    ids = asyncio.run(fall_behind())
    assert ids[-1] == "g" and f"retention has deleted {4 - len(ids)} unread" in caplog.text


@pytest.mark.parametrize("group", ["", "a:b", "two words", "x" * 201])
def test_a_bad_name_is_refused(kafka, group):
    with pytest.raises(RoamcastError, match="--group must be"):
        next(subscribe(kafka, group=group))
