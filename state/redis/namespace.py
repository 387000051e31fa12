"""A namespace in Redis: its format, which partition owns each user, and who has been forgotten."""

import copy
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings, check_namespace
from roamcast.models.tables import Array
from roamcast.state.format_mark import check_mark, new_mark, raised_mark
from roamcast.state.recount import recount
from roamcast.state.redis.connection import Connection
from roamcast.state.redis.partition import HELD_S, PartitionStore
from roamcast.state.store import Commit, is_cancelled

NOTICE_S = 2.0  # Workers read the format mark every second.

# This script gives partition ARGV[1] each listed user who has no owner, and returns every owner.
_ADOPT = """
local owners = {}
for i = 2, #ARGV do
  redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[1])
  owners[i - 1] = redis.call('HGET', KEYS[1], ARGV[i])
end
return owners
"""
# This script sets a key to ARGV[2] only if it still holds ARGV[1].
_REPLACE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2]) end
"""


class StateLost(RoamcastError):
    """Reports that keys which a namespace should have are missing from Redis."""

    def __init__(self, namespace: str) -> None:
        super().__init__(
            f"Redis has lost state of namespace {namespace}: restore it from a backup, or run "
            "`roamcast rebuild` with the workers' --kafka, --state, --namespace and visit options "
            "to start again from what the topic still holds"
        )


class RedisNamespace:
    """Manages the keys that a namespace's partitions share, and gives access to each partition."""

    def __init__(self, url: str, namespace: str) -> None:
        check_namespace(namespace)
        self.connection, self.namespace = Connection(url), namespace
        self._prefix = namespace
        self._was_marked = False

    @property
    def client(self) -> Any:
        """The Redis client, which connects on first use."""
        return self.connection.client

    @property
    def hgarn(self) -> RedisNamespace:
        """A view of this namespace with the HGARN worker's partitions instead of the main ones.

        Those partitions store HGARN's user states where the main ones store histories.
        """
        other = copy.copy(self)
        other._prefix = f"{self.namespace}:hgarn"
        return other

    def check(self, settings: Settings, has_run: bool = False) -> None:
        """Check that the stored state suits these settings, and mark a new namespace as in use.

        Raises `RoamcastError` if Redis may evict keys, and otherwise whatever `check_rule` raises.
        """
        self.connection.refuse_eviction()
        if not self.check_rule(settings.visit_rule, "this command has", has_run):
            # No user has the empty name. These entries keep both keys in existence, so that a lost
            # key can be told from an empty one.
            self.client.hset(self._owners, "", "")
            self.client.zadd(self._forgotten, {"": 0})
            self.client.set(f"{self.namespace}:format", new_mark(settings.visit_rule), nx=True)
            self.check_rule(settings.visit_rule, "this command has")

    def check_rule(self, rule: str = "", whose: str = "", has_run: bool = False) -> bool:
        """Check the stored format and visit rule without writing. Return False if they are unset.

        An empty `rule` matches any. A mismatch raises `RoamcastError`, in whose message `whose`
        introduces the rule. Raises `StateLost` if state should exist and does not. `has_run` tells
        that the caller knows of earlier work, so that state should exist.
        """
        # A namespace is marked before it has a partition. Reading the partitions first keeps one
        # that is just being created from looking as if it had lost its mark.
        has_run = has_run or self._was_marked or bool(self.partitions())
        stored = self.client.get(f"{self.namespace}:format")
        if stored is None:
            if has_run:
                raise StateLost(self.namespace)
            return False
        holder = f"namespace {self.namespace}"
        check_mark(stored.decode(errors="replace"), rule, holder, whose, "--namespace")
        if (
            not self.client.hexists(self._owners, "")
            or self.client.zscore(self._forgotten, "") is None
        ):
            raise StateLost(self.namespace)
        self._was_marked = True
        return True

    def partitions(self) -> list[int]:
        """Return the numbers of all partitions that have ever been claimed, in order."""
        return sorted(map(int, self.client.smembers(f"{self._prefix}:partitions")))

    def partition(self, number: int) -> PartitionStore:
        """Return a partition's store for reading, without claiming it."""
        return PartitionStore(self.client, self._prefix, number)

    def claim(self, number: int, *, from_workers: bool = True) -> PartitionStore:
        """Take a partition over, so that no earlier holder can commit to it, and return its store.

        If `from_workers` is False, raises `RoamcastError` instead of taking it from a running
        worker. Raises `StateLost` if some of the partition's keys are missing. A crowd of format 1
        is counted afresh, and `Fenced` is raised if someone else claims the partition meanwhile.
        """
        stored, listed = self.partition(number), f"{self._prefix}:partitions"
        known = bool(self.client.sismember(listed, number))
        refusal = stored.claim(known, idle_s=0 if from_workers else HELD_S)
        if refusal == "lost":
            raise StateLost(self.namespace)
        if refusal == "held":
            raise RoamcastError(
                f"workers hold namespace {self.namespace}: stop them (one that was killed counts "
                f"for {HELD_S} s), or use another --namespace"
            )
        if not known:
            self.client.sadd(listed, number)
        stored.before_first_commit = self._raise_mark
        if self._prefix == self.namespace:  # HGARN's partitions have no crowd.
            _recount(stored)
        return stored

    def clear(self) -> None:
        """Delete every key of the namespace except the record of who has been forgotten.

        The format mark is deleted first, which stops any running workers.
        """
        self.client.unlink(f"{self._prefix}:format")
        for key in self.client.scan_iter(f"{self._prefix}:*", 1000):
            if key != self._forgotten.encode():
                self.client.unlink(key)
        self._was_marked = False

    def adopt(self, users: Sequence[str], partition: int) -> list[int]:
        """Give `partition` the users who have no owner yet, and return the owner of each user."""
        return list(map(int, self.client.eval(_ADOPT, 1, self._owners, partition, *users)))

    def owned(self, users: Sequence[str]) -> dict[int, list[str]]:
        """Group users by the partition that owns them, leaving out those who have no owner."""
        owned = defaultdict(list)
        for user, owner in zip(users, self.client.hmget(self._owners, users), strict=True):
            if owner:
                owned[int(owner)].append(user)
        return owned

    def disown(self, users: Sequence[str]) -> None:
        """Delete the record of which partition owns each of these users."""
        self.client.hdel(self._owners, *users)

    def note_forgotten(self, times_ms: Mapping[bytes, int], is_final: bool = False) -> None:
        """Record when users were forgotten, keyed by `digest`.

        A later stored time is kept, unless these times are final.
        """
        if times_ms:
            self.client.zadd(self._forgotten, times_ms, gt=not is_final)

    def forgotten_ms(self, digests: Sequence[bytes]) -> list[int]:
        """Return when the user behind each digest was last forgotten, or 0 if never.

        That user's events must be ignored if they were dated or received by this time.
        """
        times_ms = self.client.zmscore(self._forgotten, digests) if digests else []
        return [int(time_ms or 0) for time_ms in times_ms]

    def last_forgetting_ms(self) -> int:
        """Return the latest time at which any user was forgotten, or 0 if none has been."""
        found = self.client.zrevrange(self._forgotten, 0, 0, withscores=True)
        return int(found[0][1]) if found else 0

    def is_ignored(self, users: Sequence[str], times_ms: Array) -> Array:
        """Return for each event whether its user was forgotten at or after its time."""
        return is_cancelled(users, times_ms, self.last_forgetting_ms(), self.forgotten_ms)

    def _raise_mark(self) -> None:
        """Shut older releases out, before anything is written in the current format."""
        key = f"{self.namespace}:format"
        mark = (self.client.get(key) or b"").decode(errors="replace")
        if raised_mark(mark) != mark:
            self.client.eval(_REPLACE, 1, key, mark, raised_mark(mark))
            # A worker of 0.2.0 that met a new value before the mark would take it for damage.
            time.sleep(NOTICE_S)

    @property
    def _owners(self) -> str:
        return f"{self.namespace}:owners"

    @property
    def _forgotten(self) -> str:
        return f"{self.namespace}:forgotten"


def _recount(stored: PartitionStore) -> None:
    """Count a partition's crowd afresh if need be, with heartbeats that make `forget` wait."""

    def commit(commit: Commit) -> None:
        stored.commit_in_place(commit)
        if commit.recount == "end":
            stored.release()
        else:
            stored.heartbeat()

    recount(stored, commit)
