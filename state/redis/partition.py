"""One partition's keys in Redis. They share a hash tag, and only partition.lua writes to them."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from roamcast.models.crowd.counts import CountKey, CrowdCounts, CrowdPlace
from roamcast.models.history.history import ModelState
from roamcast.state import codec
from roamcast.state.store import SCAN, Commit

CHANGE_LOG_S = 60  # a worker further behind than this reads the whole share again
# No more of a share is read back than a crowd can hold: the highest counts, and the latest times.
SHARE_VISITORS, SHARE_COUNTS, SHARE_LATEST = 200_000, 500_000, 200_000

_SCRIPT = files(__package__).joinpath("partition.lua").read_text()
Field = TypeVar("Field", str, bytes)


class ResumeRequired(Exception):
    """Tells a worker that what it holds in memory is stale, and must be read again from Redis."""


class Fenced(ResumeRequired):
    """Refuses a write, because the partition is no longer as this writer left it."""


class _Keys(NamedTuple):
    meta: str
    outbox: str
    journal: str
    trackers: str
    histories: str
    weights: str
    landmarks: str
    visitors: str
    counts: str
    latest: str
    feed: str


class LogPosition(NamedTuple):
    """How much of a partition's share of the crowd has been read."""

    additions: int = 0
    feed_id: bytes = b"0"


class PartitionStore:
    """A `Store`. Anyone may read. Only the last to claim it can write."""

    def __init__(self, client: Any, namespace: str, number: int) -> None:
        self._client, self._script = client, client.register_script(_SCRIPT)
        self._keys = _Keys(*(f"{namespace}:{{{number}}}:{name}" for name in _Keys._fields))
        # Not a counter, which would repeat itself if Redis lost its last writes.
        self._holder = secrets.token_hex(8)
        self.offset = 0  # of the next record to apply
        self.bookmark = b""  # see `Commit`

    def claim(self, known: bool, idle_s: int) -> str | None:
        """Returns why not: it is `lost`, or a worker has `held` it within `idle_s`."""
        answer: bytes = self._run("claim", int(known), idle_s)
        if not answer.isdigit():
            return answer.decode()
        self.offset = int(answer)
        self.bookmark = self._client.hget(self._keys.meta, "bookmark") or b""
        return None

    def commit(self, commit: Commit) -> None:
        """Write it all, or raise `Fenced` and write nothing."""
        # The token changes, so that a client that retries by itself cannot commit twice.
        added, holder = commit.crowd_counts, secrets.token_hex(8)
        arguments: list[Any] = [holder, commit.next_offset, commit.outbox, commit.packed_trackers]
        arguments += (
            codec.encode_model_states(commit.model_states) if commit.model_states else b"",
            codec.encode_counts(added) if added.totals else b"",
            CHANGE_LOG_S,
        )
        arguments.append(commit.bookmark)
        tables: list[Mapping[Any, Any]] = [commit.checkpoint, commit.histories]
        for table in (*tables, *codec.count_fields(added)):
            arguments.append(2 * len(table))
            arguments.extend(chain.from_iterable(table.items()))
        self._write("commit", *arguments, len(commit.erased), *commit.erased)
        self._holder, self.offset = holder, commit.next_offset
        self.bookmark = commit.bookmark or self.bookmark

    def trim_outbox(self) -> None:
        self._run("trim")

    def heartbeat(self) -> None:
        """Show that a worker holds it, and raise `Fenced` if this one no longer does."""
        self._write("beat")

    def release(self) -> None:
        self._run("release")

    def outbox(self) -> bytes:
        return self._client.get(self._keys.outbox) or b""

    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        return list(self._client.lrange(self._keys.journal, start, end))

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read(self._keys.trackers, users)

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        cursor = None
        while cursor != 0:
            cursor, found = self._client.hscan(self._keys.trackers, cursor or 0, count=SCAN)
            yield {user.decode(): data for user, data in found.items()}

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read(self._keys.histories, users)

    def model_states(self) -> dict[str, ModelState]:
        return codec.decode_model_states(self._client.get(self._keys.weights))

    def users_with_histories(self) -> list[str]:
        return [user.decode() for user in self._client.hkeys(self._keys.histories)]

    def visitors(self, count_key: Sequence[CountKey]) -> list[int]:
        fields = list(map(codec.encode_count_key, count_key))
        return [int(n or 0) for n in self._client.zmscore(self._keys.visitors, fields)]

    def all_counts(self) -> Iterator[tuple[CountKey, int]]:
        for name, n in self._client.zscan_iter(self._keys.counts, count=SCAN):
            yield codec.decode_count_key(name), int(n)

    def all_places(self) -> Iterator[tuple[int, CrowdPlace]]:
        for name, data in self._client.hscan_iter(self._keys.landmarks, count=SCAN):
            yield codec.decode_count_key(name)[1], codec.decode_crowd_place(data)

    def share(self) -> tuple[CrowdCounts, LogPosition]:
        """What it has added to the crowd."""
        keys = self._keys
        with self._client.pipeline(transaction=True) as read:
            read.zrevrange(keys.visitors, 0, SHARE_VISITORS - 1, withscores=True)
            read.zrevrange(keys.counts, 0, SHARE_COUNTS - 1, withscores=True)
            read.zrevrange(keys.latest, 0, SHARE_LATEST - 1, withscores=True)
            read.hmget(keys.meta, "tallies", "feed_id")
            visitors, counts, latest_ms, (additions, feed_id) = read.execute()
        added = codec.counts_from_fields(
            chain(visitors, counts), latest_ms, lambda fields: self._read(keys.landmarks, fields)
        )
        return added, LogPosition(int(additions or 0), feed_id or b"0")

    def changes_since(self, position: LogPosition) -> tuple[list[CrowdCounts], LogPosition]:
        """What it has added since `position`. Raises `ResumeRequired` if some is missing."""
        expected, additions = int(self._client.hget(self._keys.meta, "tallies") or 0), []
        if expected == position.additions:
            return [], position
        for feed_id, entry in self._client.xrange(self._keys.feed, b"(" + position.feed_id):
            if int(entry[b"number"]) != position.additions + 1:
                break
            additions.append(codec.decode_counts(entry[b"tally"]))
            position = LogPosition(position.additions + 1, feed_id)
        if not additions or position.additions < expected:
            raise ResumeRequired("another partition's share of the crowd has to be read again")
        return additions, position

    def _run(self, action: str, *arguments: Any) -> Any:
        return self._script(self._keys, [action, self._holder, self.offset, *arguments])

    def _write(self, action: str, *arguments: Any) -> None:
        if not self._run(action, *arguments):
            raise Fenced(
                "a partition was claimed by another worker or by `forget`, or Redis is behind"
            )

    def _read(self, key: str, fields: Sequence[Field]) -> dict[Field, bytes]:
        values = self._client.hmget(key, fields) if fields else []
        return {name: value for name, value in zip(fields, values, strict=True) if value}
