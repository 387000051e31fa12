"""A store's trackers, and those of them that are in memory.

With many users nearly every fix in a batch belongs to a different one. So a batch's trackers are
appended to a journal as one value, and only now and then written one by one, as a checkpoint.
"""

from collections.abc import Sequence

import numpy as np

from roamcast.models.tables import Array, distinct
from roamcast.models.tracking.loop import NOW
from roamcast.state import codec
from roamcast.state.store import Commit, Store, UserStore
from roamcast.state.users import UNKNOWN, Users

JOURNAL_BYTES = 8 << 20


class TrackerCache:
    """Reads a store's trackers into `users` as they are needed, and adds changed ones to commits.

    Creating it reads the whole journal, since a user's entry there cannot be found on its own.
    """

    def __init__(self, stored: UserStore, users: Users, journal_scale: float = 1) -> None:
        """The journal may grow to `journal_scale` times its usual size before a checkpoint."""
        self._stored, self._users, self._journal_scale = stored, users, journal_scale
        journal = stored.journal()
        self._journal_bytes = sum(map(len, journal))
        self._journaled = [codec.decode_trackers(users, data) for data in journal]
        self._absent: set[str] = set()  # Saves `slots_of` from asking the store a second time.

    def load(self, names: Sequence[str]) -> list[str]:
        """Read the trackers that are not in memory, and return the users who have none stored."""
        return self._load(names, self._users.find(names))

    def slots_of(self, names: Sequence[str]) -> Array:
        """Return the slot of each user's tracker, which is read or created if need be."""
        slots = self._users.find(names)
        if (slots == UNKNOWN).any():
            self._load(names, slots)
            self._users.admit_unknown(names, slots)
        self._absent.clear()
        return slots

    def add_to(self, commit: Commit, slots: Array, max_cached: int) -> None:
        """Put changed trackers into a commit, and empty the cache if it is over `max_cached`."""
        self._journaled.append(slots)
        is_full = len(self._users.names) > max_cached
        if is_full or self._journal_bytes >= JOURNAL_BYTES * self._journal_scale:
            self.checkpoint(commit)
        else:
            commit.packed_trackers = codec.encode_trackers(self._users, slots)
            self._journal_bytes += len(commit.packed_trackers)
        if is_full:  # Only after a checkpoint can each be read back on its own.
            self._users.drop_trackers()

    def checkpoint(self, commit: Commit) -> None:
        """Put every tracker of the journal into the commit's checkpoint, which replaces it."""
        slots = np.concatenate([np.empty(0, int), *self._journaled])
        commit.checkpoint = codec.encode_each_tracker(self._users, distinct(slots))
        self._journal_bytes, self._journaled = 0, []

    def _load(self, names: Sequence[str], slots: Array) -> list[str]:
        unknown = (slots == UNKNOWN).nonzero()[0].tolist()
        uncached = list(dict.fromkeys(map(names.__getitem__, unknown)))
        if unread := [user for user in uncached if user not in self._absent]:
            stored = self._stored.trackers(unread)
            codec.decode_each_tracker(self._users, stored)
            self._absent.update(user for user in unread if user not in stored)
        return [user for user in uncached if user in self._absent]


def idle_users(stored: Store, since_s: float = np.inf) -> list[str]:
    """Return the users from whom nothing was received at or after a time; by default, all users."""
    TrackerCache(stored, journaled := Users())
    idle = _unheard(journaled, since_s)
    for trackers in stored.all_trackers():
        codec.decode_each_tracker(some := Users(), trackers)
        unheard = _unheard(some, since_s)
        idle += [unheard[i] for i in np.flatnonzero(journaled.find(unheard) == UNKNOWN)]
    return list(dict.fromkeys(idle))


def _unheard(users: Users, time_s: float) -> list[str]:
    return [users.names[i] for i in np.flatnonzero(users.trackers.rows["heard_s"][:, NOW] < time_s)]
