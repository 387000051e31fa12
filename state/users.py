"""The users of one partition, as the engine holds them in memory."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np

from roamcast.models.arrays import Array, Table
from roamcast.models.history import History
from roamcast.models.stays import TRACKER

UNKNOWN = -1


class Users:
    """A user has a slot in `trackers` from first sight, and a history from the first visit."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.trackers = Table(np.empty((0, 2), TRACKER))  # now, and before a leap in time
        self.histories: dict[str, History] = {}
        self._slots: dict[str, int] = {}

    def drop_trackers(self) -> None:
        self.names, self._slots, self.trackers = [], {}, Table(self.trackers.rows[:0].copy())

    def find(self, names: Sequence[str]) -> Array:
        """The slot of each user, or UNKNOWN."""
        return np.fromiter(map(self._slots.get, names, repeat(UNKNOWN)), np.int64, len(names))

    def admit(self, names: Sequence[str]) -> Array:
        """The slot of each user, with a blank tracker for those who had none."""
        slots = self.find(names)
        for i in np.flatnonzero(slots == UNKNOWN).tolist():
            if names[i] not in self._slots:
                self._slots[names[i]] = self.trackers.append(_BLANK)
                self.names.append(names[i])
            slots[i] = self._slots[names[i]]
        return slots


_BLANK = np.zeros(2, TRACKER)
