"""What the Redis and SQLite stores have in common: how they are read, and what a commit holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Protocol

import numpy as np

from roamcast.models.crowd.counts import CountKey, CrowdCounts, CrowdPlace
from roamcast.models.history.history import ModelState
from roamcast.models.tables import Array

SCAN = 5000  # How many entries a scan reads at a time.


@dataclass(slots=True)
class Commit:
    """The changes that a store writes all at once or not at all.

    A `checkpoint` of trackers empties the journal, and `packed_trackers` are then appended to it.
    A field that is empty leaves its part unchanged,
    except for `outbox`.
    """

    next_offset: int = 0
    bookmark: bytes = b""  # Identifies the Kafka record before `next_offset`.
    outbox: bytes = b""
    packed_trackers: bytes = b""
    checkpoint: Mapping[str, bytes] = field(default_factory=dict)
    histories: Mapping[str, bytes] = field(default_factory=dict)
    model_states: Mapping[str, ModelState] = field(default_factory=dict)  # Replaces every model's.
    crowd_counts: CrowdCounts = field(default_factory=CrowdCounts)  # Adds to what is stored.
    erased: Sequence[str] = ()  # Users. It takes a checkpoint to get them out of the journal.


class UserStore(Protocol):
    """The state that an engine reads to forecast for some users."""

    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        """Return the batches of trackers since the last checkpoint. Entry `end` is included."""

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return the trackers of those users who had one at the last checkpoint."""

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return the histories of those users who have one."""

    def model_states(self) -> dict[str, ModelState]:
        """Return what each model has learned across users, by the model's name."""


class Store(UserStore, Protocol):
    """A `UserStore` that can also be scanned, as erasure and expiry need."""

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        """Yield every user's tracker as of the last checkpoint, about `SCAN` at a time."""

    def visitors(self, keys: Sequence[CountKey]) -> list[int]:
        """Return the stored number of visitors under each key."""

    def all_counts(self) -> Iterator[tuple[CountKey, int]]:
        """Yield every stored count of moves and of arrivals."""

    def all_places(self) -> Iterator[tuple[int, CrowdPlace]]:
        """Yield each place that the store's users have visited, with its key."""


def digest(user: str) -> bytes:
    """Return the hash that is stored in place of a forgotten user's id."""
    return blake2b(user.encode(), digest_size=16).hexdigest().encode()


def is_cancelled(
    users: Sequence[str],
    times_ms: Array,
    last_ms: int,
    forgotten_ms: Callable[[list[bytes]], list[int]],
) -> Array:
    """Return for each event whether its user was forgotten at or after its time.

    `forgotten_ms` looks up when users were forgotten, by `digest`, and gives 0 for never. Events
    after `last_ms`, the latest erasure of anyone, need no look-up.
    """
    cancelled, old = np.zeros(len(users), bool), np.flatnonzero(times_ms <= last_ms)
    if last_ms and len(old):
        names = list(map(users.__getitem__, old.tolist()))
        distinct = list(set(names))
        by_user = dict(zip(distinct, forgotten_ms(list(map(digest, distinct))), strict=True))
        erased_ms = np.array(list(map(by_user.__getitem__, names)))
        cancelled[old] = (erased_ms > 0) & (times_ms[old] <= erased_ms)
    return cancelled
