"""The main worker's job: events in; forecasts, visits and rejections out."""

from collections.abc import Mapping, Sequence

import numpy as np

from roamcast.models.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS
from roamcast.state.redis_store import FeedPosition, RedisStore
from roamcast.stream.claim import Record
from roamcast.stream.engine import Engine
from roamcast.stream.events import decode
from roamcast.stream.partition import Partition
from roamcast.stream.summary import Summary
from roamcast.stream.worker import Job


class Locations(Job):
    topic = "locations"

    def __init__(self, settings: Settings, store: RedisStore) -> None:
        self._settings, self._store = settings, store
        self._partitions: dict[int, Partition] = {}
        self._crowd = Crowd()
        self._feeds: dict[int, FeedPosition] = {}
        _warm_up(settings)

    def check(self) -> None:
        self._store.check(self._settings)

    def claim(self, numbers: Sequence[int]) -> Mapping[int, Partition]:
        self._crowd = Crowd()
        self._partitions = {
            n: Partition(n, self._store, self._settings, self._crowd) for n in numbers
        }
        # After the claims, so that nothing can be added to a share of ours once it is read.
        for number in self._store.partitions():
            share, self._feeds[number] = self._store.share(number)
            self._crowd.absorb(share)
        return self._partitions

    def apply(self, records: Mapping[int, Sequence[Record]], summary: Summary) -> None:
        for number, fetched in records.items():
            summary.add(self._partitions[number].apply(fetched))

    def do_chores(self) -> None:
        """Read what other workers have added to the crowd."""
        for number in self._store.partitions():
            if number not in self._partitions:
                position = self._feeds.get(number, FeedPosition())
                tallies, self._feeds[number] = self._store.news(number, position)
                for tally in tallies:
                    self._crowd.absorb(tally)


def _warm_up(settings: Settings) -> None:
    """Have Numba and the time zones load now, rather than under the first real batch."""
    stay = b'{"user": "%d", "time": %d, "until": %d, "lat": 45, "lon": %d}'
    records = [stay % (n // 4, n * 3600, n * 3600 + 900, n % 2) for n in range(4, 20)]
    Engine(settings, Crowd()).process(decode(records, np.full(len(records), DAY_MS)).events)
