"""What a worker's HTTP API reads from Redis about users who may be another worker's."""

from roamcast.models.settings import Settings
from roamcast.state import position_reader
from roamcast.stream.kafka.sending import partition_of
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.web.cluster_reader import ClusterReader
from tests.support.helpers import event, records
from tests.support.in_memory import ManualClock
from tests.support.partitions import opened, take


def test_a_forecast_follows_the_weights_of_whichever_partition_owns_the_user(store):
    job = LocationsJob(Settings(), store, clock=ManualClock())
    claims, reader = job.claim([0, 1]), ClusterReader(job, 2)
    owner = 1 - partition_of(b"u", 2)
    assert reader.forecast("u", 0) is None
    for hour in range(30):
        visit = event(60 * hour, 900 * (hour % 3), place=f"p{hour % 3}")
        job.apply({owner: records([visit], claims[owner].stored.offset)}, Monitor())
        job.run_periodic_tasks()
        *_, published = (r.value for r in claims[owner].unsent if r.topic == "predictions")
        assert reader.forecast("u", 0) == published


def test_the_map_keeps_only_the_users_heard_from_last_of_a_long_journal(store, monkeypatch):
    monkeypatch.setattr(position_reader, "PAGE", 3)
    partition = opened(store)
    for i in range(10):
        take(partition, [event(i, user=f"u{i}")])
    reader = position_reader.PositionReader(store.partition(0))
    assert reader.latest(2).names == ["u8", "u9"]
    take(partition, [event(10, user="u0")])
    assert reader.latest(2).names == ["u9", "u0"]
