"""The crowd as the sum of every partition's share in Redis, kept up to date."""

import time
from collections.abc import Container

from roamcast.models.crowd.crowd import Crowd
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import LogPosition


class CrowdReplica:
    def __init__(self, store: RedisNamespace) -> None:
        self.crowd, self.read_at = Crowd(), 0.0
        self._store = store
        self._feeds: dict[int, LogPosition] = {}

    def read(self) -> None:
        for number in self._store.partitions():
            share, self._feeds[number] = self._store.partition(number).share()
            self.crowd.absorb(share)
        self.read_at = time.monotonic()

    def follow(self, but: Container[int] = ()) -> None:
        """Read what has been added since. Raises `ResumeRequired` if some of that is gone."""
        for number in self._store.partitions():
            if number not in but:
                position = self._feeds.get(number, LogPosition())
                additions, self._feeds[number] = self._store.partition(number).changes_since(
                    position
                )
                for added in additions:
                    self.crowd.absorb(added)
        self.read_at = time.monotonic()
