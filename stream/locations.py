"""The main worker's job: events in; forecasts, visits and rejections out."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from roamcast.models.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS, SECOND_MS
from roamcast.state.partition_store import FeedPosition, Fenced
from roamcast.state.redis_store import RedisStore
from roamcast.stream import erasure
from roamcast.stream.claim import Record
from roamcast.stream.engine import Engine
from roamcast.stream.events import decode
from roamcast.stream.job import Job
from roamcast.stream.partition import Partition
from roamcast.stream.summary import Summary

SWEEP_S = 3600  # between searches for idle users, or half their time if that is less


class Locations(Job):
    topic = "locations"

    def __init__(self, settings: Settings, store: RedisStore, idle_s: float | None = None) -> None:
        """Users expire after `idle_s`, if that is given."""
        self._settings, self.store, self._idle_s = settings, store, idle_s
        self._partitions: dict[int, Partition] = {}
        self._crowd = Crowd()
        self._feeds: dict[int, FeedPosition] = {}
        self._swept_at = time.monotonic()
        self._reading_ms: dict[int, int] = {}  # of the last record since the last chores
        _warm_up(settings)

    def check(self, has_run: bool) -> None:
        self.store.check(self._settings, has_run)

    def claim(self, numbers: Sequence[int]) -> Mapping[int, Partition]:
        self._partitions.clear()  # before the new are made, or memory would hold both
        self._crowd = Crowd()
        for n in numbers:
            self._partitions[n] = Partition(
                n, self.store, self._settings, self._crowd, len(numbers)
            )
        # After the claims, so that nothing can be added to a share of ours once it is read.
        for number in self.store.partitions():
            share, self._feeds[number] = self.store.partition(number).share()
            self._crowd.absorb(share)
        self._reading_ms = dict.fromkeys(numbers, 0)
        return self._partitions

    def apply(self, records: Mapping[int, Sequence[Record]], summary: Summary) -> None:
        for number, fetched in records.items():
            erasure.honour(self.store, erasure.markers_in(fetched))
            summary.add(self._partitions[number].apply(fetched))
            self._reading_ms[number] = fetched[-1].timestamp

    def do_chores(self) -> None:
        """Read what other workers have added to the crowd, and now and then expire users."""
        for number in self.store.partitions():
            if number not in self._partitions:
                position = self._feeds.get(number, FeedPosition())
                tallies, self._feeds[number] = self.store.partition(number).news(position)
                for tally in tallies:
                    self._crowd.absorb(tally)
        reading_ms, self._reading_ms = self._reading_ms, {}
        if self._idle_s and time.monotonic() - self._swept_at >= min(SWEEP_S, self._idle_s / 2):
            self._swept_at = time.monotonic()
            self._expire(self._idle_s, reading_ms)

    def _expire(self, idle_s: float, reading_ms: dict[int, int]) -> None:
        """A worker that is behind goes by the time of what it reads: the rest is not silence."""
        expired = 0
        for number, partition in self._partitions.items():
            now_s = min(time.time(), reading_ms.get(number, np.inf) / SECOND_MS)
            if idle := partition.trackers.idle_since(now_s - idle_s - 1):
                erasure.expire(self.store, partition, idle)
                expired += len(idle)
        if expired:
            raise Fenced(f"{expired:,} idle users have expired")


def _warm_up(settings: Settings) -> None:
    """Have Numba and the time zones load now, rather than under the first real batch."""
    stay = b'{"user": "%d", "time": %d, "until": %d, "lat": 45, "lon": %d}'
    records = [stay % (n // 4, n * 3600, n * 3600 + 900, n % 2) for n in range(4, 20)]
    Engine(settings, Crowd()).process(decode(records, np.full(len(records), DAY_MS)).events)
