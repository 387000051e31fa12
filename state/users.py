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
        """Return the slot of each user, giving a blank tracker to those who had none."""
        slots = self.find(names)
        self.admit_unknown(names, slots)
        return slots

    def admit_unknown(self, names: Sequence[str], slots: Array) -> None:
        """Fill in the slots that an earlier `find` left UNKNOWN, adding the users who are new."""
        unknown = (slots == UNKNOWN).nonzero()[0]
        if len(unknown):
            theirs = list(map(names.__getitem__, unknown.tolist()))
            new = [name for name in dict.fromkeys(theirs) if name not in self._slots]
            self._slots.update(zip(new, count(len(self.names))))
            self.names += new
            self.trackers.extend(len(new))
            slots[unknown] = list(map(self._slots.__getitem__, theirs))
