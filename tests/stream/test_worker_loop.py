"""The worker's loop on a real Redis, with polls and a clock that the test controls."""

import orjson
import pytest
from aiokafka.errors import KafkaTimeoutError

from roamcast.models.settings import Settings
from roamcast.stream.admin.export import export
from roamcast.stream.worker.locations_job import LocationsJob
from tests.support.helpers import CHECK_INS, NOW_MS, event, run, stay
from tests.support.in_memory import driven


@pytest.fixture
def worker(store, topic, clock):
    return driven(LocationsJob(Settings("markov"), store, idle_s=100, clock=clock), topic)


def forecasts(topic):
    return [orjson.loads(record.value) for record in topic.sent if record.topic == "predictions"]


def test_a_poll_that_went_missing_is_read_again_and_nothing_is_sent_twice(worker, topic):
    topic.append(CHECK_INS[:4])
    worker.run()
    topic.append(CHECK_INS[4:7])
    topic.poll()
    topic.append(CHECK_INS[7:])
    worker.run()
    assert forecasts(topic) == run(CHECK_INS, model="markov").forecasts
    assert topic.committed == len(CHECK_INS)


def test_a_send_that_fails_is_repeated_with_the_same_bytes_after_a_pause(worker, topic, clock):
    topic.append(CHECK_INS)
    topic.send_failure = KafkaTimeoutError()
    worker.run(2)
    assert "KafkaTimeoutError" in worker.monitor.health_problem() and not topic.committed
    worker.run()
    assert forecasts(topic) == 2 * run(CHECK_INS, model="markov").forecasts
    assert worker.monitor.health_problem() is None and clock.elapsed_s == 1


def test_records_that_took_the_offsets_of_lost_ones_are_not_skipped(worker, topic):
    topic.append(CHECK_INS[:5])
    worker.run()
    del topic.log[3:]
    topic.append(CHECK_INS[5:])
    topic.interrupt()
    worker.run(5)
    assert forecasts(topic) == run(CHECK_INS, model="markov").forecasts


def test_only_idle_users_expire_and_a_backlog_is_not_idleness(worker, topic, clock, store):
    worker.run()
    clock.elapsed_s = 500
    topic.append(stay(0, 15, user="idle"), NOW_MS)
    worker.run()
    assert export(store, "idle")
    clock.elapsed_s = 560
    topic.append([event(0, user="active")], clock.now_ms())
    worker.run()
    assert export(store, "active") and not export(store, "idle")
