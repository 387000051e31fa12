"""The interface between the worker's loop and the processing of a topic's records."""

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
    """Defines which topic a worker reads, and how it processes and commits the records."""

    store: RedisNamespace  # The namespace that holds the state of the job's partitions.
    topic: Topic  # The topic that the job reads.
    writes: tuple[Topic, ...]  # The topics that the job writes.
    group_suffix = ""  # The consumer group's name is the namespace followed by this.
    clock: Clock = SYSTEM_CLOCK
    gather = 1, 0.0  # A poll waits for this many records, but for no longer than this many seconds.
    # One commit covers about this many bytes of a partition's records, which bounds the outbox.
    commit_bytes = 1 << 20

    @abstractmethod
    def check(self, has_run: bool) -> None:
        """Raise if the stored state does not suit the job, or is missing although it `has_run`."""

    @abstractmethod
    def claim(self, numbers: Sequence[int]) -> Mapping[int, Claim]:
        """Drop what is in memory, take these partitions over, and return the claims by number."""

    @abstractmethod
    def apply(self, records: Mapping[int, Sequence[KafkaRecord]], monitor: Monitor) -> None:
        """Process each partition's records, and commit the results through its claim."""

    @abstractmethod
    def run_periodic_tasks(self) -> None:
        """Do the job's upkeep. The worker calls this about once a second, between batches.

        Afterwards it sends any records that the job has added to its claims' `unsent`.
        """
