"""Reading trackers from a store into memory, and writing the changed ones back.

With many users, nearly every fix in a batch belongs to a different user. So a batch's trackers are
appended to a journal as one value. Only now and then does a checkpoint replace the journal with one
value per user. The trackers that have a timer running stay in the journal and in memory, so that
whoever takes the store over has every timer without scanning its users.
"""

from collections.abc import Sequence

import numpy as np

from roamcast.models.tables import Array, distinct
from roamcast.state import codec
from roamcast.state.store import Commit, Store, UserStore
from roamcast.state.users import UNKNOWN, Users

# A journal is replaced by a checkpoint once it has this size, and this many entries for each user
# in memory. A checkpoint writes each user by themselves, so more users must make it rarer.
JOURNAL_BYTES, JOURNAL_ROUNDS = 8 << 20, 2


class TrackerCache:
    """Reads a store's trackers into `users` as they are needed, and adds changed ones to commits.

    Creating it reads the whole journal, since a user's entry there cannot be found on its own.
    """

    def __init__(self, stored: UserStore, users: Users) -> None:
        """Read the store's journal into `users`."""
        self._stored, self._users = stored, users
        journal = stored.journal()
        self._journal_bytes = sum(map(len, journal))
        self._journaled = [codec.decode_trackers(users, data) for data in journal]
        self.n_kept = 0  # How many trackers were kept for their timers when the cache was emptied.
        # What `load` has found, which saves `slots_of` from looking for the same users again.
        self._absent: set[str] = set()
        self._loaded: tuple[Sequence[str], Array] | None = None

    def load(self, names: Sequence[str]) -> list[str]:
        """Read the trackers that are not in memory, and return the users who have none stored."""
        self._loaded = names, self._users.find(names)
        return self._load(*self._loaded)

    def slots_of(self, names: Sequence[str]) -> Array:
        """Return the slot of each user's tracker, which is read or created if need be."""
        loaded, self._loaded = self._loaded, None
        slots = loaded[1] if loaded and loaded[0] is names else self._users.find(names)
        if len((slots == UNKNOWN).nonzero()[0]):
            self._load(names, slots)
            self._users.admit_unknown(names, slots)
        self._absent.clear()
        return slots

    def add_to(self, commit: Commit, slots: Array, max_cached: int) -> None:
        """Put changed trackers into a commit, and empty the cache if it is over `max_cached`."""
        self._journaled.append(slots)
        is_full = len(self._users.names) > max_cached + self.n_kept
        most_bytes = max(JOURNAL_BYTES, JOURNAL_ROUNDS * self._users.trackers.rows.nbytes)
        if is_full or self._journal_bytes >= most_bytes:
            self.checkpoint(commit)
        else:
            commit.packed_trackers = codec.encode_trackers(self._users, slots)
            self._journal_bytes += len(commit.packed_trackers)
        if is_full:  # The checkpoint above lets each dropped tracker be read back on its own.
            self._users.keep_trackers(self._users.with_timers())
            self.n_kept = len(self._users.names)
            self._journaled = [np.arange(self.n_kept)]

    def checkpoint(self, commit: Commit) -> None:
        """Put every tracker of the journal into the commit's checkpoint, to replace the journal."""
        slots = np.concatenate([np.empty(0, int), *self._journaled])
        commit.checkpoint = codec.encode_each_tracker(self._users, distinct(slots))
        timed = self._users.with_timers()
        commit.packed_trackers = codec.encode_trackers(self._users, timed) if len(timed) else b""
        self._journal_bytes, self._journaled = 0, [timed]

    def drop(self, names: Sequence[str]) -> None:
        """Drop users from memory, once they have been erased from the store."""
        slots = np.concatenate([np.empty(0, int), *self._journaled])
        self._journaled = [slots[~np.isin(slots, self._users.find(names))]]
        self._users.remove(names)

    def _load(self, names: Sequence[str], slots: Array) -> list[str]:
        unknown = (slots == UNKNOWN).nonzero()[0].tolist()
        uncached = list(dict.fromkeys(map(names.__getitem__, unknown)))
        if unread := [user for user in uncached if user not in self._absent]:
            stored = self._stored.trackers(unread)
            codec.decode_each_tracker(self._users, stored)
            self._absent.update(user for user in unread if user not in stored)
        return [user for user in uncached if user in self._absent]


def idle_users(stored: Store, since_s: float = np.inf) -> list[str]:
    """Return the users from whom nothing was received at or after `since_s`, by default all."""
    TrackerCache(stored, journaled := Users())
    idle = _idle_since(journaled, since_s)
    for trackers in stored.all_trackers():
        codec.decode_each_tracker(scanned := Users(), trackers)
        candidates = _idle_since(scanned, since_s)
        idle += [candidates[i] for i in np.flatnonzero(journaled.find(candidates) == UNKNOWN)]
    return list(dict.fromkeys(idle))


def _idle_since(users: Users, time_s: float) -> list[str]:
    return [users.names[i] for i in np.flatnonzero(users.trackers.rows["heard_s"] < time_s)]
