"""Reading users' latest positions from a store, for a process that does not own their trackers."""

from typing import NamedTuple

import numpy as np

from roamcast.models.tables import Array
from roamcast.state import codec
from roamcast.state.store import Store
from roamcast.state.users import Users

PAGE = 32  # The journal is read this many entries at a time, since it may hold a million users.


class UserPositions(NamedTuple):
    """Lists some users, with the current tracker of each in the same order."""

    names: list[str]
    trackers: Array


class PositionReader:
    """Follows a store's journal to find where the most recently active users are.

    It sees every user in the journal. Of the other users it reads only a sample, which the store
    hands over some thousands at a time.
    """

    def __init__(self, stored: Store) -> None:
        self._stored, self._users = stored, Users()
        # The journal's first entry changes with a checkpoint, and the number with an erasure.
        self._version: tuple[list[bytes], int] = [], 0
        self._entries_read = 0

    def latest(self, most: int) -> UserPositions:
        """Catch up with the store, and return up to `most` users who were heard from last."""
        first = self._stored.journal(0, 0)
        version = first, self._stored.erasures()
        if not first or version != self._version:
            self._users, self._version, self._entries_read = Users(), version, 0
            for stored in self._stored.all_trackers():
                codec.decode_each_tracker(self._users, stored)
                if len(self._users.names) >= most:
                    break
        while page := self._stored.journal(self._entries_read, self._entries_read + PAGE - 1):
            for data in page:
                codec.decode_trackers(self._users, data)
            self._entries_read += len(page)
            self._users.keep_trackers(self._heard_last(most))
            if len(page) < PAGE:  # A busy worker would otherwise always have added more.
                break
        slots = self._heard_last(most)
        names = [self._users.names[slot] for slot in slots.tolist()]
        return UserPositions(names, self._users.trackers.rows[slots])

    def _heard_last(self, most: int) -> Array:
        """Return the slots of up to `most` users who have a position and were heard from last."""
        trackers = self._users.trackers.rows
        placed = np.flatnonzero(trackers["time_ms"])
        return np.sort(placed[np.argsort(trackers["heard_s"][placed], kind="stable")[-most:]])
