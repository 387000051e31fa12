"""What the Redis and SQLite stores have in common: how they are read, and what a commit holds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Literal, Protocol

import numpy as np

from roamcast.models.crowd.counts import CrowdCounts, CrowdPlace
from roamcast.models.history.history import ModelState
from roamcast.models.tables import Array

SCAN = 5000  # How many entries a scan reads at a time.


@dataclass(slots=True)
class Commit:
    """The changes that a store writes all at once or not at all.

    A `checkpoint` of trackers empties the journal, and `packed_trackers` are then appended to it.
    A field that is empty leaves its part unchanged, except for `outbox`.
    """

    next_offset: int = 0
    bookmark: bytes = b""  # Identifies the Kafka record before `next_offset`.
    outbox: bytes = b""
    packed_trackers: bytes = b""
    checkpoint: Mapping[str, bytes] = field(default_factory=dict)
    histories: Mapping[str, bytes] = field(default_factory=dict)
    model_states: Mapping[str, ModelState] = field(default_factory=dict)  # Replaces every model's.
    crowd_counts: CrowdCounts = field(default_factory=CrowdCounts)  # Adds to what is stored.
    erased: Sequence[str] = ()  # The users whose trackers and histories are deleted.
    journal_edits: Mapping[int, bytes] = field(default_factory=dict)  # Replaces entries, by index.
    # "begin" deletes the stored crowd, and "end" records that it has been counted afresh.
    recount: Literal["", "begin", "end"] = ""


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
    """A `UserStore` that can also be scanned, as expiry, the map and an upgrade need."""

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        """Yield every user's tracker as of the last checkpoint, about `SCAN` at a time."""

    def erasures(self) -> int:
        """Return a number that changes whenever users are erased."""

    def is_recounted(self) -> bool:
        """Tell whether the stored crowd is known to be the sum of the stored histories."""

    def users_with_histories(self) -> list[str]:
        """Return every user who has a history."""

    def latest_ms(self) -> dict[tuple[int, int], int]:
        """Return when places were last explored, as `CrowdCounts.latest_ms` has it."""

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
