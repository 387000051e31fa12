"""The trackers and histories that an engine holds in memory for the users of one partition."""

from collections.abc import Sequence
from itertools import count, repeat

import numpy as np

from roamcast.models.history.history import History
from roamcast.models.tables import Array, Table
from roamcast.models.tracking.tracker import TRACKER

# `Users.find` gives this slot for a user who has no tracker in memory.
UNKNOWN = -1


class Users:
    """Holds users' trackers and histories in memory.

    A user gets a slot when first seen, which is their index in `names` and their row in `trackers`.
    They get a history with their first visit.
    """

    def __init__(self) -> None:
        self.names: list[str] = []
        self.trackers = Table(np.empty(0, TRACKER))
        self.histories: dict[str, History] = {}
        self._slots: dict[str, int] = {}

    def keep_trackers(self, kept: Array) -> None:
        """Remove all trackers but those in the slots `kept`, which invalidates all slots."""
        self.names = [self.names[slot] for slot in kept.tolist()]
        self._slots, self.trackers = dict(zip(self.names, count())), Table(self.trackers.rows[kept])

    def remove(self, names: Sequence[str]) -> None:
        """Remove users' histories and trackers. Their slots stay blank, and are not used again."""
        for name in names:
            self.histories.pop(name, None)
            if (slot := self._slots.pop(name, None)) is not None:
                self.names[slot], self.trackers.rows[slot] = "", 0

    def with_timers(self) -> Array:
        """Return the slots of the users who wait for a presumed arrival or for an amendment."""
        trackers = self.trackers.rows
        return np.flatnonzero(trackers["due_ms"] | trackers["amend_s"])

    def find(self, names: Sequence[str]) -> Array:
        """Return the slot of each user, or `UNKNOWN` for a user who has none."""
        return np.fromiter(map(self._slots.get, names, repeat(UNKNOWN)), np.int64, len(names))

    def admit(self, names: Sequence[str]) -> Array:
        """Return the slot of each user, giving a blank tracker to those who had none."""
        slots = self.find(names)
        self.admit_unknown(names, slots)
        return slots

    def admit_unknown(self, names: Sequence[str], slots: Array) -> None:
        """Fill in the `slots` that `find` left `UNKNOWN`, giving new users a blank tracker."""
        unknown = (slots == UNKNOWN).nonzero()[0]
        if len(unknown):
            unknown_names = list(map(names.__getitem__, unknown.tolist()))
            new = [name for name in dict.fromkeys(unknown_names) if name not in self._slots]
            self._slots.update(zip(new, count(len(self.names))))
            self.names += new
            self.trackers.extend(len(new))
            slots[unknown] = list(map(self._slots.__getitem__, unknown_names))
