"""Events from Kafka's own Java producer."""

import asyncio

import orjson
import pytest

from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.sending import partition_of
from roamcast.stream.messages.encoding import encode
from tests.support import brokers
from tests.support.deployment import by_user, owned_by_anyone
from tests.support.helpers import CHECK_INS, event, run
from tests.support.servers import wait_until

CODECS = "none", "gzip", "snappy", "lz4", "zstd"


def java_producer(live, commands):
    asyncio.run(Cluster(live.kafka, live.namespace).create_topics())
    lines = "".join("\t".join(words) + "\n" for words in commands)
    brokers.run_java(brokers.SOURCES / "Produce.java", live.kafka, input=lines.encode())


def sends(topic, events):
    return [("send", topic, e["user"], orjson.dumps(e).decode()) for e in events]


def test_its_partitioner_and_every_compression(live):
    users = ["u", "van-7", "é/手机", *map(str, range(1000, 1020))]
    events = [e | {"user": user, "pad": " " * 500} for e in CHECK_INS for user in users]
    commands, each = [], len(events) // len(CODECS)
    for i, codec in enumerate(CODECS):
        part = sends(live.topic("locations"), events[each * i : each * (i + 1)])
        commands += [("open", f"compression.type={codec}"), *part, ("close",)]
    live.worker("--model", "markov")
    java_producer(live, commands)
    live.wait_for(len(events))

    records = live.raw("locations")
    assert len(records) == len(events)  # None had to be forwarded.
    assert [r.partition for r in records] == [partition_of(r.key, 8) for r in records]
    expected = [encode(message) for message in run(events, model="markov").output.forecasts]
    assert by_user(live.read()) == by_user(expected)


@pytest.mark.exhaustive
def test_an_aborted_transaction_leaves_no_trace(live, store):
    live.admin.create(feed := f"{live.namespace}-feed")
    topic, junk = live.topic("locations"), [event(10_000, place="z"), event(0, user="ghost")]
    aborted = [("begin",), *sends(topic, junk), *sends(feed, junk), ("abort",)]
    java_producer(live, [("open", f"transactional.id={live.namespace}"), *aborted, ("close",)])
    assert not live.raw("locations")  # This is how `rebuild` and `replay --kafka` see the topic.

    worker = live.worker("--model", "markov", "--feed", feed)
    commands = [("open", f"transactional.id={live.namespace}")]
    for part in CHECK_INS[:5], CHECK_INS[5:]:
        commands += [("begin",), *sends(topic, part), ("commit",), *aborted]
    java_producer(live, [*commands, ("close",)])
    live.wait_for_forecasts(len(CHECK_INS))
    http = worker.http()
    wait_until(lambda: "roamcast_lag_records 0.0" in http.get("/metrics"), "no lag", 20)
    assert worker.stop() == 0

    # The last record that was applied is followed by offsets that hold none.
    successor = live.worker("--model", "markov")
    live.produce([last := event(1000, place="a")], partition_of(b"u", 8))
    live.wait_for_forecasts(len(CHECK_INS) + 1)
    assert live.forecasts() == run([*CHECK_INS, last], model="markov").forecasts
    assert owned_by_anyone(store) == ["u"] and not live.raw("rejected")
    assert "lost records" not in successor.log.read_text()
