"""A store's trackers, and those of them that are in memory.

With many users nearly every fix in a batch belongs to a different one. So a batch's trackers are
appended to a journal as one value, and only now and then written one by one, as a checkpoint.
"""

from collections.abc import Sequence

import numpy as np

from roamcast.models.tables import Array, distinct
from roamcast.models.tracking.loop import NOW
from roamcast.state import codec
from roamcast.state.store import Commit, Store
from roamcast.state.users import UNKNOWN, Users

JOURNAL_BYTES = 8 << 20


class TrackerCache:
    def __init__(self, stored: Store, users: Users, scale: float = 1) -> None:
        """With `scale` times the users in memory, the journal is as many times as long."""
        self._scale = scale
        self._stored, self._users = stored, users
        journal = stored.journal()
        self._journal_bytes = sum(map(len, journal))
        self._journaled = [codec.decode_trackers(users, data) for data in journal]

    def load(self, names: Sequence[str]) -> list[str]:
        """Read those that are not in memory. Returns the users who have none here."""
        unknown = (self._users.find(names) == UNKNOWN).nonzero()[0]
        if not len(unknown):
            return []
        uncached = list(dict.fromkeys(names[i] for i in unknown.tolist()))
        stored = self._stored.trackers(uncached)
        codec.decode_each_tracker(self._users, stored)
        return [user for user in uncached if user not in stored]

    def store(self, commit: Commit, slots: Array, cached: int) -> None:
        """Add changed ones to a commit, and keep about `cached` at most in memory."""
        self._journaled.append(slots)
        full = len(self._users.names) > cached
        if full or self._journal_bytes >= JOURNAL_BYTES * self._scale:
            self.checkpoint(commit)
        else:
            commit.packed_trackers = codec.encode_trackers(self._users, slots)
            self._journal_bytes += len(commit.packed_trackers)
        if full:  # one in the journal cannot be read back alone, so they go only at a checkpoint
            self._users.drop_trackers()

    def checkpoint(self, commit: Commit, changed: Array | None = None) -> None:
        slots = np.concatenate([np.empty(0, int) if changed is None else changed, *self._journaled])
        commit.checkpoint = codec.encode_each_tracker(self._users, distinct(slots))
        self._journal_bytes, self._journaled = 0, []

    def everyone(self) -> list[str]:
        return self.idle_since(np.inf)

    def idle_since(self, time_s: float) -> list[str]:
        """The users who have not been heard from since then."""
        idle = _unheard(self._users, time_s)
        for stored in self._stored.all_trackers():
            codec.decode_each_tracker(some := Users(), stored)
            unheard = _unheard(some, time_s)
            idle += [unheard[i] for i in np.flatnonzero(self._users.find(unheard) == UNKNOWN)]
        return list(dict.fromkeys(idle))


def _unheard(users: Users, time_s: float) -> list[str]:
    return [users.names[i] for i in np.flatnonzero(users.trackers.rows["heard_s"][:, NOW] < time_s)]
