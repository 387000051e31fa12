"""A namespace in Redis: its format, who owns each user, and who has been forgotten."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings, check_namespace
from roamcast.models.tables import Array
from roamcast.state.format_mark import check_mark, new_mark, raised_mark
from roamcast.state.redis.connection import Connection
from roamcast.state.redis.partition import PartitionStore

HELD_S = 10  # a worker that has not been heard from for this long holds nothing

_ADOPT = """
local owners = {}
for i = 2, #ARGV do
  redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[1])
  owners[i - 1] = redis.call('HGET', KEYS[1], ARGV[i])
end
return owners
"""
_REPLACE = """
if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('SET', KEYS[1], ARGV[2]) end
"""


class StateLost(RoamcastError):
    def __init__(self, namespace: str) -> None:
        super().__init__(
            f"Redis has lost state of namespace {namespace}: restore it from a backup, or run "
            "`roamcast rebuild` with the workers' --kafka, --state, --namespace and visit options "
            "to start again from what the topic still holds"
        )


class RedisNamespace:
    def __init__(self, url: str, namespace: str) -> None:
        check_namespace(namespace)
        self.connection, self.namespace = Connection(url), namespace
        self._prefix = namespace
        self._was_marked = False

    @property
    def client(self) -> Any:
        return self.connection.client

    @property
    def hgarn(self) -> "RedisNamespace":
        """The HGARN worker's partitions, whose histories are its memories."""
        other = copy.copy(self)
        other._prefix = f"{self.namespace}:hgarn"
        return other

    def check(self, settings: Settings, has_run: bool = False) -> None:
        """Refuse state that is not of this format and visit rule; mark new state as such."""
        self.connection.refuse_eviction()
        if not self.check_rule(settings.visit_rule, "this command has", has_run):
            # No user has this name. It shows that these keys have not been lost.
            self.client.hset(self._owners, "", "")
            self.client.zadd(self._forgotten, {"": 0})
            self.client.set(f"{self.namespace}:format", new_mark(settings.visit_rule), nx=True)
            self.check_rule(settings.visit_rule, "this command has")

    def check_rule(self, rule: str = "", whose: str = "", has_run: bool = False) -> bool:
        """The same without marking, where no rule goes with any. Returns whether it is marked."""
        # A namespace is marked before it has a partition, so in this order none is a false alarm.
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
        return sorted(map(int, self.client.smembers(f"{self._prefix}:partitions")))

    def partition(self, number: int) -> PartitionStore:
        return PartitionStore(self.client, self._prefix, number)

    def claim(self, number: int, *, from_workers: bool = True) -> PartitionStore:
        """Take a partition over. From now on, no earlier holder can commit to it."""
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
        self._raise_mark()
        return stored

    def clear(self) -> None:
        """Delete all but who has been forgotten. The format goes first, which stops workers."""
        self.client.unlink(f"{self._prefix}:format")
        for key in self.client.scan_iter(f"{self._prefix}:*", 1000):
            if key != self._forgotten.encode():
                self.client.unlink(key)
        self._was_marked = False

    def adopt(self, users: Sequence[str], partition: int) -> list[int]:
        """The partition that owns each user, which is this one if nobody has seen them yet."""
        return list(map(int, self.client.eval(_ADOPT, 1, self._owners, partition, *users)))

    def owned(self, users: Sequence[str]) -> dict[int, list[str]]:
        """Those who have an owner, by partition."""
        owned = defaultdict(list)
        for user, owner in zip(users, self.client.hmget(self._owners, users), strict=True):
            if owner:
                owned[int(owner)].append(user)
        return owned

    def disown(self, users: Sequence[str]) -> None:
        self.client.hdel(self._owners, *users)

    def note_forgotten(self, times_ms: Mapping[bytes, int]) -> None:
        """By `digest`."""
        if times_ms:
            self.client.zadd(self._forgotten, times_ms, gt=True)

    def forgotten_ms(self, digests: Sequence[bytes]) -> list[int]:
        """When each was last forgotten, or 0. What was received until then is to be ignored."""
        times_ms = self.client.zmscore(self._forgotten, digests) if digests else []
        return [int(time_ms or 0) for time_ms in times_ms]

    def last_forgetting_ms(self) -> int:
        found = self.client.zrevrange(self._forgotten, 0, 0, withscores=True)
        return int(found[0][1]) if found else 0

    def is_ignored(self, users: Sequence[str], received_ms: Array, last_ms: int) -> Array:
        """For each event, whether it was received before its user was forgotten."""
        ignored, old = np.zeros(len(users), bool), np.flatnonzero(received_ms <= last_ms)
        forgotten_ms = np.array(self.forgotten_ms([digest(users[i]) for i in old.tolist()]))
        ignored[old] = (forgotten_ms > 0) & (received_ms[old] <= forgotten_ms)
        return ignored

    def _raise_mark(self) -> None:
        """Shut older releases out, since the holder of a claim writes in the current format."""
        key = f"{self.namespace}:format"
        mark = (self.client.get(key) or b"").decode(errors="replace")
        if raised_mark(mark) != mark:
            self.client.eval(_REPLACE, 1, key, mark, raised_mark(mark))

    @property
    def _owners(self) -> str:
        return f"{self.namespace}:owners"

    @property
    def _forgotten(self) -> str:
        return f"{self.namespace}:forgotten"


def digest(user: str) -> bytes:
    """What stands for a user who has been forgotten."""
    return blake2b(user.encode(), digest_size=16).hexdigest().encode()
