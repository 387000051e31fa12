"""State in Redis. All that one partition commits shares a hash tag; see docs/architecture.md."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

import redis

from roamcast.models.crowd import Tally
from roamcast.models.settings import RoamcastError, Settings
from roamcast.models.units import MINUTE_MS
from roamcast.state import codec

FEED_MS = MINUTE_MS  # a worker further behind than this reads the whole crowd again
TIMEOUT_S = 30

_COMMIT = files(__package__).joinpath("commit.lua").read_text()
_CLAIM = """
local epoch = redis.call('HINCRBY', KEYS[1], 'epoch', 1)
redis.call('HSETNX', KEYS[1], 'offset', 0)
local offset = redis.call('HGET', KEYS[1], 'offset')
return {epoch, offset, redis.call('GET', KEYS[2]) or '', redis.call('LRANGE', KEYS[3], 0, -1)}
"""
_TRIM = "if redis.call('HGET', KEYS[1], 'epoch') == ARGV[1] then redis.call('DEL', KEYS[2]) end"
_ADOPT = """
local owners = {}
for i = 2, #ARGV do
  redis.call('HSETNX', KEYS[1], ARGV[i], ARGV[1])
  owners[i - 1] = redis.call('HGET', KEYS[1], ARGV[i])
end
return owners
"""


class Fenced(Exception):
    """Redis does not hold what this worker thinks: another has claimed the partition, say."""


class _Keys(NamedTuple):
    meta: str
    outbox: str
    journal: str
    trackers: str
    histories: str
    weights: str
    landmarks: str
    counts: str
    latest: str
    feed: str


class FeedPosition(NamedTuple):
    """How much of a partition's share of the crowd has been read."""

    tallies: int = 0
    feed_id: bytes = b"0"


@dataclass(slots=True)
class Commit:
    """What one batch changed. Its trackers come packed for the journal, or as a checkpoint."""

    next_offset: int
    outbox: bytes = b""
    packed_trackers: bytes = b""
    checkpoint: Mapping[str, bytes] = field(default_factory=dict)  # replaces the journal
    histories: Mapping[str, bytes] = field(default_factory=dict)
    weights: bytes = b""
    tally: Tally = field(default_factory=Tally)


class RedisStore:
    """One namespace."""

    def __init__(self, url: str, namespace: str) -> None:
        try:
            self.client: Any = redis.Redis.from_url(url, socket_timeout=TIMEOUT_S)
        except ValueError:
            raise RoamcastError("--state must be a URL such as redis://localhost:6379") from None
        self._namespace = namespace

    def beside(self, name: str) -> "RedisStore":
        """The same Redis, for another kind of worker with partitions of its own."""
        other = copy.copy(self)
        other._namespace = f"{self._namespace}:{name}"
        return other

    def check(self, settings: Settings) -> None:
        """Refuse state that another format or visit rule wrote; mark new state as ours."""
        ours = f"{codec.FORMAT} {settings.visit_rule}"
        self.client.set(f"{self._namespace}:format", ours, nx=True)
        self.check_rule(settings.visit_rule, "this worker has")

    def check_rule(self, rule: str, whose: str) -> None:
        """The same, without marking. An empty rule goes with any."""
        stored = self.client.get(f"{self._namespace}:format")
        version, stored_rule = stored.decode().split(" ", 1) if stored else (codec.FORMAT, rule)
        if int(version) != codec.FORMAT:
            raise RoamcastError(
                f"namespace {self._namespace} holds state format {version}, and this release "
                f"reads format {codec.FORMAT}: upgrade roamcast"
            )
        if rule not in ("", stored_rule):
            raise RoamcastError(
                f"namespace {self._namespace} was built with {stored_rule}, but {whose} {rule}: "
                "make them agree, or use another --namespace"
            )

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        """Whichever partitions own them, and whoever holds those."""
        owners = self.client.hmget(f"{self._namespace}:owners", users)
        owned = {user: int(owner) for user, owner in zip(users, owners, strict=True) if owner}
        with self.client.pipeline(transaction=False) as read:
            for user, owner in owned.items():
                read.hget(self._keys(owner).histories, user)
            return {user: data for user, data in zip(owned, read.execute(), strict=True) if data}

    def claim(self, partition: int) -> "PartitionStore":
        """Take a partition over. From now on, no earlier holder can commit to it."""
        self.client.sadd(f"{self._namespace}:partitions", partition)
        return PartitionStore(self.client, self._keys(partition))

    def adopt(self, users: Sequence[str], partition: int) -> list[int]:
        """The partition that owns each user, which is this one if nobody has seen them yet."""
        owners = self.client.eval(_ADOPT, 1, f"{self._namespace}:owners", partition, *users)
        return list(map(int, owners))

    def partitions(self) -> list[int]:
        return sorted(map(int, self.client.smembers(f"{self._namespace}:partitions")))

    def share(self, partition: int) -> tuple[Tally, FeedPosition]:
        """All that a partition has added to the crowd."""
        keys = self._keys(partition)
        with self.client.pipeline(transaction=True) as read:
            read.hgetall(keys.landmarks).hgetall(keys.counts)
            read.zrange(keys.latest, 0, -1, withscores=True).hmget(keys.meta, "tallies", "feed_id")
            landmarks, counts, latest_ms, (tallies, feed_id) = read.execute()
        position = FeedPosition(int(tallies), feed_id) if tallies else FeedPosition()
        return codec.tally_from_fields(landmarks.items(), counts.items(), latest_ms), position

    def news(self, partition: int, position: FeedPosition) -> tuple[list[Tally], FeedPosition]:
        """What a partition has added since `position`. Raises `Fenced` if some has expired."""
        tallies = []
        for feed_id, entry in self.client.xrange(
            self._keys(partition).feed, b"(" + position.feed_id
        ):
            if int(entry[b"number"]) != position.tallies + 1:
                raise Fenced(f"missed some of partition {partition}'s crowd counts")
            tallies.append(codec.decode_tally(entry[b"tally"]))
            position = FeedPosition(position.tallies + 1, feed_id)
        return tallies, position

    def _keys(self, partition: int) -> _Keys:
        return _Keys(*(f"{self._namespace}:{{{partition}}}:{name}" for name in _Keys._fields))


class PartitionStore:
    """One partition, for as long as nobody else claims it."""

    def __init__(self, client: Any, keys: _Keys) -> None:
        self._client, self._keys = client, keys
        self._commit = client.register_script(_COMMIT)
        claimed = client.eval(_CLAIM, 3, keys.meta, keys.outbox, keys.journal)
        self._epoch: int = claimed[0]
        self.offset = int(claimed[1])  # of the next record to apply
        self.unsent: bytes = claimed[2]  # the outbox that the last holder left
        self.journal: list[bytes] = claimed[3]  # its trackers since the last checkpoint

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        """As of the last checkpoint."""
        return self._read(self._keys.trackers, users)

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read(self._keys.histories, users)

    def weights(self) -> bytes:
        return self._client.get(self._keys.weights) or b""

    def commit(self, commit: Commit) -> None:
        """Write it all, or raise `Fenced` and write nothing."""
        tally = commit.tally
        arguments: list[Any] = [
            *(self._epoch, self.offset, commit.next_offset, commit.outbox, commit.packed_trackers),
            *(commit.weights, codec.encode_tally(tally) if tally.counts else b"", FEED_MS),
        ]
        tables: list[Mapping[Any, Any]] = [commit.checkpoint, commit.histories]
        for table in (*tables, *codec.tally_fields(tally)):
            arguments.append(len(table))
            arguments.extend(chain.from_iterable(table.items()))
        if not self._commit(self._keys, arguments):
            raise Fenced("another worker has claimed a partition, or Redis has lost writes")
        self.offset = commit.next_offset

    def trim_outbox(self) -> None:
        self._client.eval(_TRIM, 2, self._keys.meta, self._keys.outbox, self._epoch)

    def _read(self, key: str, users: Sequence[str]) -> dict[str, bytes]:
        values = self._client.hmget(key, users) if users else []
        return {user: value for user, value in zip(users, values, strict=True) if value}
