"""What Redis and SQLite have in common: the state of some users, changed a commit at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from roamcast.models.adaptive.model import Weights
from roamcast.models.crowd.counts import CountKey, CrowdCounts, CrowdPlace
from roamcast.models.errors import RoamcastError
from roamcast.models.geo.grid import PLACE_M
from roamcast.state import codec

SCAN = 5000


@dataclass(slots=True)
class Commit:
    """What one batch changed. Its trackers come packed for the journal, or as a checkpoint."""

    next_offset: int = 0
    bookmark: bytes = b""  # identifies the record before `next_offset`; empty if unchanged
    outbox: bytes = b""
    packed_trackers: bytes = b""
    checkpoint: Mapping[str, bytes] = field(default_factory=dict)  # replaces the journal
    histories: Mapping[str, bytes] = field(default_factory=dict)
    weights: bytes = b""
    crowd_counts: CrowdCounts = field(default_factory=CrowdCounts)
    erased: Sequence[str] = ()  # users; it takes a checkpoint to get them out of the journal


class Store(Protocol):
    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        """The trackers that have changed since the last checkpoint. `end` is included."""

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        """As of the last checkpoint."""

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        """The same, about `SCAN` at a time."""

    def histories(self, users: Sequence[str]) -> dict[str, bytes]: ...

    def weights(self) -> Weights | None: ...

    def visitors(self, count_key: Sequence[CountKey]) -> list[int]: ...

    def all_counts(self) -> Iterator[tuple[CountKey, int]]:
        """Its moves and arrivals."""

    def all_places(self) -> Iterator[tuple[int, CrowdPlace]]: ...


def mark(rule: str) -> str:
    """What state is marked with: its format, its grid and its visit rule."""
    return f"{codec.FORMAT} {PLACE_M} {rule}"


def check_mark(stored: str, rule: str, holder: str, whose: str, otherwise: str) -> None:
    """Refuse state that is marked otherwise. No rule goes with any."""
    version, _, rest = stored.partition(" ")
    place_m, _, stored_rule = rest.partition(" ")
    if version != str(codec.FORMAT):
        raise RoamcastError(
            f"{holder} holds state format {version[:20]}, and this release reads format "
            f"{codec.FORMAT}: upgrade roamcast"
        )
    if place_m != str(PLACE_M):
        raise RoamcastError(
            f"{holder} holds places on a grid of {place_m} m, and this release's is {PLACE_M} m: "
            f"use another {otherwise}"
        )
    if rule not in ("", stored_rule):
        raise RoamcastError(
            f"{holder} holds visits found with {stored_rule}, but {whose} {rule}: "
            f"make them agree, or use another {otherwise}"
        )
