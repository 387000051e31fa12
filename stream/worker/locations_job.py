"""The main worker's job: events in; forecasts, visits and rejections out."""

import threading
from collections.abc import Mapping, Sequence

import numpy as np

from roamcast.models.settings import Settings
from roamcast.models.units import SECOND_MS
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import ResumeRequired
from roamcast.state.tracker_cache import idle_users
from roamcast.stream.admin import erasure
from roamcast.stream.clock import SYSTEM_CLOCK, Clock
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.warmup import warm_up
from roamcast.stream.kafka import receipt
from roamcast.stream.kafka.records import KafkaRecord
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.crowd_replica import CrowdReplica
from roamcast.stream.worker.job import Job
from roamcast.stream.worker.partition import Partition

SWEEP_S = 3600  # between searches for idle users, or half their time if that is less


class LocationsJob(Job):
    topic = "locations"
    writes = "locations", "predictions", "visits", "rejected"

    def __init__(
        self,
        settings: Settings,
        store: RedisNamespace,
        idle_s: float | None = None,
        cached_users: int | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Users expire after `idle_s`, if that is given."""
        self.settings, self.store, self._idle_s = settings, store, idle_s
        self._cached_users, self.clock = cached_users, clock
        self._partitions: dict[int, Partition] = {}
        self.replica = CrowdReplica(store)
        self.lock = threading.Lock()  # held while the crowd changes, since HTTP reads it too
        self._swept_at = self.clock.monotonic_s()
        self._reading_ms: dict[int, int] = {}  # of the last record since the last chores
        warm_up(settings)

    def check(self, has_run: bool) -> None:
        self.store.check(self.settings, has_run)

    def claim(self, numbers: Sequence[int]) -> Mapping[int, Partition]:
        self._partitions.clear()  # before the new are made, or memory would hold both
        replica = self.replica = CrowdReplica(self.store)
        for n in numbers:
            engine = Engine(self.settings, replica.crowd)
            self._partitions[n] = Partition(
                n, self.store, engine, len(numbers), self._cached_users, self.clock
            )
        replica.read()  # after the claims, so that nothing can be added to a share of ours since
        self._reading_ms = dict.fromkeys(numbers, 0)
        return self._partitions

    def apply(self, records: Mapping[int, Sequence[KafkaRecord]], monitor: Monitor) -> None:
        for number, fetched in records.items():
            erasure.apply_markers(self.store, erasure.markers_in(fetched))
            with self.lock:
                output = self._partitions[number].apply(fetched)
            monitor.note(output.summary, output.forecasts)
            self._reading_ms[number] = receipt.received_ms(fetched[-1])

    def run_periodic_tasks(self) -> None:
        """Read what other workers have added to the crowd, and now and then expire users."""
        with self.lock:
            self.replica.follow(but=self._partitions)
        reading_ms, self._reading_ms = self._reading_ms, {}
        if self._idle_s and self.clock.monotonic_s() - self._swept_at >= min(
            SWEEP_S, self._idle_s / 2
        ):
            self._swept_at = self.clock.monotonic_s()
            self._expire(self._idle_s, reading_ms)

    def _expire(self, idle_s: float, reading_ms: dict[int, int]) -> None:
        """A worker that is behind goes by the time of what it reads: the rest is not silence."""
        expired = 0
        for number, partition in self._partitions.items():
            now_s = min(self.clock.now_ms(), reading_ms.get(number, np.inf)) / SECOND_MS
            if idle := idle_users(partition.stored, now_s - idle_s - 1):
                erasure.expire(self.store, partition, idle)
                expired += len(idle)
        if expired:
            raise ResumeRequired(f"{expired:,} idle users have expired")
