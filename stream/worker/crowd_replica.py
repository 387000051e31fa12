"""A process's copy of the crowd, which is the sum of every partition's share in Redis."""

import time
from collections.abc import Container

from roamcast.models.crowd.crowd import Crowd
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import LogPosition


class CrowdReplica:
    """Holds the crowd in memory, and keeps it up to date from the partitions' change logs.

    `read_at` is the monotonic time at which it last caught up.
    """

    def __init__(self, store: RedisNamespace) -> None:
        self.crowd, self.read_at = Crowd(), 0.0
        self._store = store
        self._positions: dict[int, LogPosition] = {}

    def read(self) -> None:
        """Add every partition's whole share to the crowd. Call this once, on a new replica."""
        for number in self._store.partitions():
            share, self._positions[number] = self._store.partition(number).share()
            self.crowd.absorb(share)
        self.read_at = time.monotonic()

    def follow(self, but: Container[int] = ()) -> None:
        """Add what the partitions have logged since the last read, skipping those in `but`.

        Raises `ResumeRequired` if a change log no longer holds all of that.
        """
        for number in self._store.partitions():
            if number not in but:
                position = self._positions.get(number, LogPosition())
                additions, self._positions[number] = self._store.partition(number).changes_since(
                    position
                )
                for added in additions:
                    self.crowd.absorb(added)
        self.read_at = time.monotonic()
