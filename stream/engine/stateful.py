"""An engine whose state is in a store: it reads what it needs, and says what has changed."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from roamcast.models.adaptive.model import Adaptive
from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.settings import Settings
from roamcast.models.tables import Array, distinct
from roamcast.state import codec
from roamcast.state.store import Commit, Store
from roamcast.state.tracker_cache import TrackerCache
from roamcast.stream.engine.core import Engine, Output, make_model
from roamcast.stream.messages.events import Events

CACHED_TRACKERS = 200_000  # by a process, among all its keepers
CACHED_HISTORIES = 16_384


class StatefulEngine:
    def __init__(
        self,
        stored: Store,
        settings: Settings,
        crowd: Crowd,
        n_partitions: int = 1,
        cached_users: int | None = None,
    ) -> None:
        """It is `n_partitions` the keepers of a process, which share its caches."""
        self._stored, self._n_partitions = stored, n_partitions
        self._cached_users = cached_users or CACHED_TRACKERS
        self._model = make_model(settings, stored.weights())
        self.engine = Engine(settings, crowd, [self._model])
        self.trackers = TrackerCache(
            stored, self.engine.users, self._cached_users / CACHED_TRACKERS
        )
        self._histories = self.engine.users.histories
        self._slots: list[Array] = []
        self._movers: dict[str, None] = {}
        self._added = CrowdCounts()

    @property
    def is_full(self) -> bool:
        """Whether so much waits to be committed that its caches are no longer bounded."""
        return (
            max(len(self._slots), len(self._movers), len(self._added.totals) // 16)
            > CACHED_HISTORIES
            or len(self.engine.users.names) > self._cached_users
        )

    def process(self, events: Events) -> Output:
        """The trackers of its users must have been loaded."""
        tracked = self.engine.track(events)
        movers = dict.fromkeys(tracked.movers)
        if movers:
            self.histories(list(movers))
        output = self.engine.forecast(tracked)
        self._slots.append(tracked.slots)
        self._movers |= movers
        self._added.add(output.crowd_counts)
        return output

    def histories(self, users: Sequence[str]) -> dict[str, History]:
        """The cache, which now holds those of these users who have one."""
        histories = self._histories
        for user in users:
            if user in histories:
                histories[user] = histories.pop(user)  # last in the dict, so last to be evicted
        stored = self._stored.histories([user for user in users if user not in histories])
        histories.update((user, codec.decode_history(data)) for user, data in stored.items())
        return histories

    def changes(self) -> Commit:
        """Since it was last asked. Unless they are then stored, the keeper must be dropped."""
        changed = {user: codec.encode_history(self._histories[user]) for user in self._movers}
        commit = Commit(histories=changed, crowd_counts=self._added)
        if self._added.totals and isinstance(self._model, Adaptive):
            commit.weights = codec.encode_weights(self._model.weights)
        if self._slots:
            slots = distinct(np.concatenate(self._slots))
            self.trackers.store(commit, slots, self._cached_users // self._n_partitions)
        self._slots, self._movers, self._added = [], {}, CrowdCounts()
        excess = len(self._histories) - CACHED_HISTORIES // self._n_partitions
        for user in list(islice(self._histories, max(0, excess))):
            del self._histories[user]
        return commit
