"""What a history keeps for the sake of late events: the gaps that they may fill, and the events."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from roamcast.models.tables import Array, Table

MAX_GAPS, KEPT_GAPS = 128, 96  # When the table of gaps is full, this many are kept.
MAX_HELD = 4096  # The history is amended at once when this many late events wait.

# A time in which no fix came, with the fixes on either side of it.
GAP = np.dtype(
    [
        ("from_ms", "i8"),
        ("from_lat", "f4"),
        ("from_lon", "f4"),
        ("to_ms", "i8"),
        ("to_lat", "f4"),  # The position is NaN if no fix is known at that end.
        ("to_lon", "f4"),
    ]
)
type Gap = tuple[int, float, float, int, float, float]
type Point = tuple[int, float, float]
type Device = tuple[float, float, float, float]  # The fields of `tracker.DEVICE`.


class HeldEvent(NamedTuple):
    """A late event that waits to amend the history."""

    time_ms: int
    lat: float
    lon: float
    is_visit: bool = False
    accuracy_m: float = 0.0
    until_ms: int = 0
    place: str | None = None
    category: str | None = None
    utc_offset_min: int | None = None


@dataclass(slots=True)
class LateEvents:
    """Holds one user's gaps, oldest first, and the late events that have not been used yet."""

    gaps: Table = field(default_factory=lambda: Table(np.empty(0, GAP)))
    forgotten_ms: int = 0  # The end of the latest gap that has been dropped from the table.
    held: dict[tuple[int, str | None], HeldEvent] = field(
        default_factory=dict
    )  # By time and place.
    # How the device reported when the last of them came, and since when its fixes had had no gap.
    device: Device = (0.0, 0.0, 0.0, 0.0)
    covered_ms: int = 0
    first: Point = (0, 0.0, 0.0)  # The user's first event that was not late.
    # The visits that were taken back with a wrong clock, in case that clock proves right after all.
    ahead: list[HeldEvent] = field(default_factory=list)

    def copy(self) -> LateEvents:
        """Return a copy that shares nothing that either of the two would change."""
        return replace(self, gaps=self.gaps.copy(), held=self.held.copy())

    def hold(self, event: HeldEvent) -> bool:
        """Keep an event, and return False if one of that time and place is held already."""
        return self.held.setdefault((event.time_ms, event.place), event) is event

    def add_gap(self, gap: Gap) -> None:
        """Record a gap that is later than all the others."""
        self.gaps.append(gap)
        if len(self.gaps) > MAX_GAPS:
            self.set_gaps(self.gaps.rows)

    def set_gaps(self, gaps: Array) -> None:
        """Replace the gaps. Of too many, those that are longest for their age are kept."""
        if len(gaps) > MAX_GAPS:
            age_ms = gaps["to_ms"][-1] - gaps["from_ms"]
            order = np.argsort((gaps["from_ms"] - gaps["to_ms"]) / age_ms, kind="stable")
            self.forgotten_ms = max(self.forgotten_ms, int(gaps["to_ms"][order[KEPT_GAPS:]].max()))
            gaps = gaps[np.sort(order[:KEPT_GAPS])]
        self.gaps = Table(gaps)
