"""The keys of one partition in Redis.

They share a hash tag, so that a Redis Cluster keeps them on one node. Only the script partition.lua
writes to them, except to the `Requests`.
"""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import chain
from typing import Any, NamedTuple

from roamcast.models.crowd.counts import ARRIVALS, VISITORS, CrowdCounts, CrowdPlace
from roamcast.models.history.history import ModelState
from roamcast.state import codec
from roamcast.state.checksum import CRC_BYTES
from roamcast.state.redis.requests import Requests
from roamcast.state.store import SCAN, Commit

# The change log lists the recent additions to a partition's share of the crowd, and keeps them this
# long. A worker that is further behind reads the whole share again.
CHANGE_LOG_S = 60
# These limit how much of a share is read back to what a crowd can hold in memory. The highest
# counts and the latest times are the ones read.
SHARE_VISITORS, SHARE_COUNTS, SHARE_LATEST = 200_000, 500_000, 200_000

# A worker that has sent no heartbeat for this long no longer counts as holding its partitions.
HELD_S = 10

_SCRIPT = files(__package__).joinpath("partition.lua").read_text()
_OF_PLACES = ARRIVALS, VISITORS


class ResumeRequired(Exception):
    """Tells a worker that what it holds in memory is stale, and must be read again from Redis."""


class Fenced(ResumeRequired):
    """Refuses a write, because someone else has claimed the partition or Redis has lost data."""


class _Keys(NamedTuple):
    """Names a partition's keys, in the order that partition.lua expects.

    Each field's name is the last part of its key. `weights` holds the models' states, `landmarks`
    the crowd places, and `feed` the change log.
    """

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
    """Records how far a reader has followed a partition's change log."""

    additions: int = 0  # The number of the last change that was read.
    feed_id: bytes = b"0"  # The id of the last entry that was read from the Redis stream.


class PartitionStore:
    """Stores one partition's state in Redis, as a `Store`.

    Any instance may read. Only the one that claimed the partition last can write.
    """

    def __init__(self, client: Any, namespace: str, number: int) -> None:
        self._client, self._script = client, client.register_script(_SCRIPT)
        self._keys = _Keys(*(f"{namespace}:{{{number}}}:{name}" for name in _Keys._fields))
        self.requests = Requests(client, f"{namespace}:{{{number}}}")
        # The claim's token is random, since a counter would repeat if Redis lost its last writes.
        self._holder = secrets.token_hex(8)
        self.before_first_commit: Callable[[], None] | None = None
        self.offset = 0  # The offset of the next Kafka record to apply.
        self.bookmark = b""  # The bookmark identifies the Kafka record before that offset.

    def claim(self, known: bool, idle_s: int) -> str | None:
        """Claim the partition and load its offset and bookmark, or return the reason for refusal.

        The reason is "lost" if keys are missing, or "held" if a worker has sent a heartbeat within
        `idle_s`. `known` tells that the partition was claimed before, and so must have keys.
        """
        answer: bytes = self._run("claim", int(known), idle_s)
        if not answer.isdigit():
            return answer.decode()
        self.offset = int(answer)
        self.bookmark = self._client.hget(self._keys.meta, "bookmark") or b""
        return None

    def commit(self, commit: Commit) -> None:
        """Write the whole commit atomically, or raise `Fenced` and write nothing."""
        if self.before_first_commit:
            self.before_first_commit()
            self.before_first_commit = None
        # The token changes, so that a client that retries by itself cannot commit twice.
        added, holder = commit.crowd_counts, secrets.token_hex(8)
        arguments: list[Any] = [holder, commit.next_offset, commit.outbox, commit.packed_trackers]
        arguments += (
            codec.encode_model_states(commit.model_states) if commit.model_states else b"",
            codec.encode_counts(added) if added.totals else b"",
            CHANGE_LOG_S,
        )
        arguments += commit.bookmark, commit.recount
        tables: list[Mapping[Any, Any]] = [
            commit.journal_edits,
            commit.checkpoint,
            commit.histories,
        ]
        for table in (*tables, *codec.count_fields(added)):
            arguments.append(2 * len(table))
            arguments.extend(chain.from_iterable(table.items()))
        self._write("commit", *arguments, len(commit.erased), *commit.erased)
        self._holder, self.offset = holder, commit.next_offset
        self.bookmark = commit.bookmark or self.bookmark

    def commit_in_place(self, commit: Commit) -> None:
        """Write a commit that leaves the partition's offset and outbox as they are."""
        self.commit(replace(commit, next_offset=self.offset, outbox=self.outbox()))

    def clear_outbox(self) -> None:
        """Delete the outbox once the broker has its records. Does nothing if the claim is lost."""
        self._run("trim")

    def heartbeat(self) -> None:
        """Record that a worker still holds the partition. Raises `Fenced` if the claim is lost."""
        self._write("beat")

    def release(self) -> None:
        """Delete the heartbeat, so that the partition no longer counts as held by a worker."""
        self._run("release")

    def is_held(self) -> bool:
        """Tell whether a worker has sent a heartbeat for the partition lately."""
        beat_s = self._client.hget(self._keys.meta, "beat_s")
        return bool(beat_s and self._run("time") - int(beat_s) < HELD_S)

    def erasures(self) -> int:
        """Return how many commits have erased users."""
        return int(self._client.hget(self._keys.meta, "erasures") or 0)

    def is_recounted(self) -> bool:
        """Tell whether the stored crowd is known to be the sum of the stored histories."""
        return bool(self._client.hexists(self._keys.meta, "recounted"))

    def outbox(self) -> bytes:
        """Return the encoded records that are committed but may not have reached the broker."""
        return self._client.get(self._keys.outbox) or b""

    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        """Return the batches of trackers since the last checkpoint. Entry `end` is included."""
        return list(self._client.lrange(self._keys.journal, start, end))

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return the trackers of those users who had one at the last checkpoint."""
        return self._read(self._keys.trackers, users)

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        """Yield every user's tracker as of the last checkpoint, about `SCAN` at a time."""
        cursor = None
        while cursor != 0:
            cursor, found = self._client.hscan(self._keys.trackers, cursor or 0, count=SCAN)
            yield {user.decode(): data for user, data in found.items()}

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return the encoded histories of those users who have one."""
        return self._read(self._keys.histories, users)

    def model_states(self) -> dict[str, ModelState]:
        """Return what each model has learned across users, by the model's name."""
        return codec.decode_model_states(self._client.get(self._keys.weights))

    def histories_and_models_checksum(self, users: Sequence[str]) -> tuple[dict[str, bytes], bytes]:
        """Return the `histories` of some users, and what changes with `model_states`."""
        with self._client.pipeline(transaction=False) as read:
            read.hmget(self._keys.histories, users or [""])  # Redis refuses an empty list.
            read.getrange(self._keys.weights, -CRC_BYTES, -1)
            values, checksum = read.execute()
        return {user: data for user, data in zip(users, values, strict=False) if data}, checksum

    def users_with_histories(self) -> list[str]:
        """Return every user who has a history here, or in an HGARN partition, a user state."""
        return [user.decode() for user in self._client.hkeys(self._keys.histories)]

    def latest_ms(self) -> dict[tuple[int, int], int]:
        """Return when places were last explored, as `CrowdCounts.latest_ms` has it."""
        lanes = self._client.zscan_iter(self._keys.latest, count=SCAN)
        return codec.counts_from_fields((), lanes).latest_ms

    def all_places(self) -> Iterator[tuple[int, CrowdPlace]]:
        """Yield each place that the partition's users have visited, with its key."""
        for name, data in self._client.hscan_iter(self._keys.landmarks, count=SCAN):
            yield codec.decode_count_key(name)[1], codec.decode_crowd_place(data)

    def share(self) -> tuple[CrowdCounts, LogPosition]:
        """Return the partition's share of the crowd, and the matching change log position."""
        keys = self._keys
        with self._client.pipeline(transaction=True) as read:
            read.zrevrange(keys.visitors, 0, SHARE_VISITORS - 1, withscores=True)
            read.zrevrange(keys.counts, 0, SHARE_COUNTS - 1, withscores=True)
            read.zrevrange(keys.latest, 0, SHARE_LATEST - 1, withscores=True)
            read.hmget(keys.meta, "tallies", "feed_id")
            visitors, counts, latest_ms, (additions, entry_id) = read.execute()
        share = self._described(codec.counts_from_fields(chain(visitors, counts), latest_ms))
        return share, LogPosition(int(additions or 0), entry_id or b"0")

    def changes_since(self, position: LogPosition) -> tuple[list[CrowdCounts], LogPosition]:
        """Return the additions to the partition's share after `position`, and the new position.

        Raises `ResumeRequired` if the change log no longer holds all of them.
        """
        expected, additions = int(self._client.hget(self._keys.meta, "tallies") or 0), []
        if expected == position.additions:
            return [], position
        for entry_id, entry in self._client.xrange(self._keys.feed, b"(" + position.feed_id):
            if int(entry[b"number"]) != position.additions + 1:
                break
            additions.append(self._described(codec.decode_counts(entry[b"tally"])))
            position = LogPosition(position.additions + 1, entry_id)
        if not additions or position.additions < expected:
            raise ResumeRequired("another partition's share of the crowd has to be read again")
        return additions, position

    def _described(self, counts: CrowdCounts) -> CrowdCounts:
        """Fill in the places to which some counts add arrivals or visitors, and return them."""
        keys = {key for (kind, key, _), n in counts.totals.items() if kind in _OF_PLACES and n > 0}
        fields = {codec.place_field(key): key for key in keys}
        for field, data in self._read(self._keys.landmarks, list(fields)).items():
            counts.places[fields[field]] = codec.decode_crowd_place(data)
        return counts

    def _run(self, action: str, *arguments: Any) -> Any:
        """Run an action of partition.lua with this instance's token and offset."""
        return self._script(self._keys, [action, self._holder, self.offset, *arguments])

    def _write(self, action: str, *arguments: Any) -> None:
        """Run an action of partition.lua, and raise `Fenced` if the script refuses it."""
        if not self._run(action, *arguments):
            raise Fenced("a partition was claimed by another process, or Redis is behind")

    def _read[Field: (str, bytes)](self, key: str, fields: Sequence[Field]) -> dict[Field, bytes]:
        values = self._client.hmget(key, fields) if fields else []
        return {name: value for name, value in zip(fields, values, strict=True) if value}
