"""A partition on a real Redis, driven without Kafka."""

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.worker.partition import Partition
from tests.support.helpers import records
from tests.support.in_memory import ManualClock


def opened(store, number=0, model="stmp-psp"):
    crowd = Crowd()
    crowd.absorb(store.partition(number).share()[0])
    engine = Engine(Settings(model), crowd, enroute=enroute_host(Settings()))
    return Partition(number, store, engine, clock=ManualClock())


def take(partition, events, topic="predictions"):
    partition.apply(records(events, partition.stored.offset))
    sent = [record for record in partition.unsent if record.topic == topic]
    partition.mark_sent()
    return sent
