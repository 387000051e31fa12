"""Where users are now, for a reader that does not own their trackers."""

from typing import NamedTuple

import numpy as np

from roamcast.models.tables import Array
from roamcast.models.tracking.loop import NOW
from roamcast.state import codec
from roamcast.state.store import Store
from roamcast.state.users import Users


class UserPositions(NamedTuple):
    names: list[str]
    trackers: Array


class PositionReader:
    """Follows a store's journal. Of the users who are not in that, it knows some thousands."""

    def __init__(self, stored: Store) -> None:
        self._stored, self._users = stored, Users()
        self._first: list[bytes] = []
        self._read = 0

    def latest(self, most: int) -> UserPositions:
        """Of those who were heard from last."""
        first = self._stored.journal(0, 0)
        if not first or first != self._first:  # there has been a checkpoint
            self._users, self._first, self._read = Users(), first, 0
            for stored in self._stored.all_trackers():
                codec.decode_each_tracker(self._users, stored)
                if len(self._users.names) >= most:
                    break
        for data in self._stored.journal(self._read):
            codec.decode_trackers(self._users, data)
            self._read += 1
        trackers = self._users.trackers.rows[:, NOW]
        placed = np.flatnonzero(trackers["time_ms"])
        slots = np.sort(placed[np.argsort(trackers["heard_s"][placed], kind="stable")[-most:]])
        return UserPositions([self._users.names[slot] for slot in slots.tolist()], trackers[slots])
