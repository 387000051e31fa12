"""The main worker's job, which reads events and publishes forecasts and what they rest on."""

import threading
from collections.abc import Mapping, Sequence
from itertools import batched

from roamcast.models.settings import Settings
from roamcast.models.units import SECOND_MS
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.tracker_cache import idle_users
from roamcast.stream.admin import erasure
from roamcast.stream.clock import SYSTEM_CLOCK, Clock
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.engine.warmup import warm_up
from roamcast.stream.fleet.personal import outlook_host
from roamcast.stream.kafka import receipt
from roamcast.stream.kafka.markers import markers_in
from roamcast.stream.kafka.namings import cut_after_namings
from roamcast.stream.kafka.records import KafkaRecord
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.crowd_replica import CrowdReplica
from roamcast.stream.worker.job import Job, log
from roamcast.stream.worker.partition import Partition

# Idle users are searched for this often, or every half of the idle limit if that is shorter.
SWEEP_S = 3600
EXPIRED_PER_COMMIT = 1000


class LocationsJob(Job):
    """Runs an engine for each claimed partition of the locations topic, with one shared crowd."""

    topic = "locations"
    writes = "locations", "predictions", "enroute", "visits", "corrections", "rejected"

    def __init__(
        self,
        settings: Settings,
        store: RedisNamespace,
        idle_s: float | None = None,
        cached_users: int | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        """Prepare the job, and warm the engine up.

        If `idle_s` is given, users who send nothing for that long are erased. `cached_users` limits
        how many users' trackers the process keeps in memory.
        """
        self.settings, self.store, self._idle_s = settings, store, idle_s
        self._cached_users, self.clock = cached_users, clock
        self._partitions: dict[int, Partition] = {}
        self.replica = CrowdReplica(store)
        # The lock is held while the crowd changes, since the HTTP thread reads the crowd too.
        self.lock = threading.Lock()
        self._swept_at = self.clock.monotonic_s()
        # By partition, when the last record applied since the last periodic tasks was received.
        self._reading_ms: dict[int, int] = {}
        warm_up(settings)

    def has_claimed(self, number: int) -> bool:
        """Tell whether this worker has claimed a partition."""
        return number in self._partitions

    def check(self, has_run: bool) -> None:
        """Raise if the stored state is lost or does not suit the settings. Mark a new namespace."""
        self.store.check(self.settings, has_run)

    def claim(self, numbers: Sequence[int]) -> Mapping[int, Partition]:
        """Drop what is in memory, claim these partitions, and read the crowd from Redis."""
        # Drop the old partitions first, or memory would hold both old and new.
        self._partitions.clear()
        replica = self.replica = CrowdReplica(self.store)
        for n in numbers:
            enroute, outlook = enroute_host(self.settings), outlook_host(self.settings)
            engine = Engine(self.settings, replica.crowd, enroute=enroute, outlook=outlook)
            self._partitions[n] = Partition(
                n, self.store, engine, len(numbers), self._cached_users, self.clock
            )
        # The crowd is read after claiming, when no other worker can add to these partitions'
        # shares.
        replica.read()
        self._reading_ms = dict.fromkeys(numbers, 0)
        return self._partitions

    def apply(self, records: Mapping[int, Sequence[KafkaRecord]], monitor: Monitor) -> None:
        """Apply any markers of forgotten users, then process and commit each partition."""
        for number, fetched in records.items():
            erasure.apply_markers(self.store, markers_in(fetched))
            for run in cut_after_namings(fetched):
                with self.lock:
                    output = self._partitions[number].apply(run)
                monitor.note(output.summary, output.forecasts, output.enroute)
            self._reading_ms[number] = receipt.received_ms(fetched[-1])

    def run_periodic_tasks(self) -> None:
        """Read what other workers have added to the crowd, erase users, and send ticks.

        A worker that is behind goes by the time of the record that it is reading, since users may
        have sent events that it has not reached yet.
        """
        with self.lock:
            self.replica.follow(but=self._partitions)
            for partition in self._partitions.values():
                partition.carry_out_requests()
        now_ms, reading_ms, self._reading_ms = self.clock.now_ms(), self._reading_ms, {}
        reached_ms = {n: min(now_ms, reading_ms.get(n, now_ms)) for n in self._partitions}
        for number, partition in self._partitions.items():
            partition.tick(reached_ms[number])
        if self._idle_s and self.clock.monotonic_s() - self._swept_at >= min(
            SWEEP_S, self._idle_s / 2
        ):
            self._swept_at = self.clock.monotonic_s()
            self._expire(self._idle_s, reached_ms)

    def _expire(self, idle_s: float, reached_ms: dict[int, int]) -> None:
        """Erase the users who have been idle for `idle_s`, leaving no marker."""
        for number, partition in self._partitions.items():
            if idle := idle_users(partition.stored, reached_ms[number] / SECOND_MS - idle_s - 1):
                erasure.erase_hgarn_states(idle, self.store)
                for some in batched(idle, EXPIRED_PER_COMMIT, strict=False):
                    with self.lock:
                        partition.erase(some)
                    self.store.disown(some)
                log.info("%s idle users have expired", f"{len(idle):,}")
