"""What a worker does with the records of a topic."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from roamcast.state.redis.namespace import RedisNamespace
from roamcast.stream.clock import SYSTEM_CLOCK, Clock
from roamcast.stream.kafka.records import KafkaRecord, Topic
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.claim import Claim

log = logging.getLogger("roamcast.worker")


class Job(ABC):
    store: RedisNamespace  # where its partitions are
    topic: Topic  # that it reads
    writes: tuple[Topic, ...]
    group_suffix = ""
    clock: Clock = SYSTEM_CLOCK
    gather = 1, 0.0  # wait for this many records, but no longer than this many seconds
    commit_bytes = 1 << 20  # of a partition's records at a time, which bounds the outbox

    @abstractmethod
    def check(self, has_run: bool) -> None:
        """Refuse stored state that does not suit the job, or is not there although it has run."""

    @abstractmethod
    def claim(self, numbers: Sequence[int]) -> Mapping[int, Claim]:
        """Drop what is in memory, and take these partitions over."""

    @abstractmethod
    def apply(self, records: Mapping[int, Sequence[KafkaRecord]], monitor: Monitor) -> None:
        """Commit each partition's records through its claim."""

    @abstractmethod
    def run_periodic_tasks(self) -> None:
        """Once a second, between batches."""
