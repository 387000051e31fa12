"""The users of one partition, as the engine holds them in memory."""

from collections.abc import Sequence
from itertools import count, repeat

import numpy as np

from roamcast.models.history.history import History
from roamcast.models.tables import Array, Table
from roamcast.models.tracking.stays import TRACKER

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
        unknown = (slots == UNKNOWN).nonzero()[0]
        if len(unknown):
            theirs = list(map(names.__getitem__, unknown.tolist()))
            new = dict(zip(dict.fromkeys(theirs), count(len(self.names))))
            self._slots |= new
            self.names += new
            self.trackers.extend(len(new))
            slots[unknown] = list(map(new.__getitem__, theirs))
        return slots
