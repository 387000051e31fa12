"""What users add to the crowd. It is sums and maxima, so that the shares of partitions add up."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from roamcast.models.geo import grid, localtime
from roamcast.models.history.history import History
from roamcast.models.settings import ZONE_SIDES_M

RETURNS, EXPLORATIONS = 0, 1  # moves, from the key of one place to that of another
ARRIVALS = 2  # by the key of a place and the part of the day
VISITORS = 3  # distinct users, by the key of a place and 0
ZONE_VISITORS = 4  # the same, by the side and cell of a zone
NOWHERE = 0  # the origin of a first visit
Counted: TypeAlias = tuple[int, int, int]  # one of the kinds above, and its two numbers


class Landmark(NamedTuple):
    """A place as everyone knows it."""

    name: str
    lat: float
    lon: float
    category: int


@dataclass(slots=True)
class Tally:
    """Part of the crowd's tables: a partition's share, or what one batch adds to it."""

    landmarks: dict[int, Landmark] = field(default_factory=dict)
    counts: dict[Counted, int] = field(default_factory=dict)
    latest_ms: dict[tuple[int, int], int] = field(default_factory=dict)  # by place and lane

    def add(self, other: "Tally") -> None:
        for key, landmark in other.landmarks.items():
            self.landmarks.setdefault(key, landmark)
        for counted, n in other.counts.items():
            self.counts[counted] = self.counts.get(counted, 0) + n
        for lane, time_ms in other.latest_ms.items():
            self.latest_ms[lane] = max(self.latest_ms.get(lane, 0), time_ms)


def of_move(
    origin: int, key: int, explored: bool, since_ms: int, utc_offset_min: int
) -> list[Counted]:
    return [
        (EXPLORATIONS if explored else RETURNS, origin, key),
        (ARRIVALS, key, localtime.daypart(since_ms, utc_offset_min)),
    ]


def taken_back(history: History, landmarks: Iterable[tuple[int, Landmark]] = ()) -> Tally:
    """What cancels all of a user's counts that their history still tells of.

    Without it, one person who was forgotten twice would count as three visitors to their home.
    The places that it has dropped are recognised among `landmarks`.
    """
    visits = history.visits.rows[["key", "explored", "since_ms", "utc_offset_min"]].tolist()
    moves = zip([NOWHERE, *(key for key, *_ in visits)], visits, strict=False)
    counts = Counter(counted for origin, visit in moves for counted in of_move(origin, *visit))
    if len(visits) < history.n_visits:  # the origin of the first is no longer known
        del counts[of_move(NOWHERE, *visits[0])[0]]
    spots = {key: mark[:3] for key, mark in landmarks if history.has_dropped(*mark[:3])}
    spots |= zip(history.places.rows["key"].tolist(), history.spots, strict=True)
    counts.update((VISITORS, key, 0) for key in spots)
    counts.update(
        {
            (ZONE_VISITORS, side_m, grid.cell_of(lat, lon, side_m))
            for _, lat, lon in spots.values()
            for side_m in ZONE_SIDES_M
        }
    )
    return Tally(counts={counted: -n for counted, n in counts.items()})


def places_in(counted: Counted) -> tuple[int, ...]:
    """Of a move or an arrival."""
    kind, a, b = counted
    return (a,) if kind == ARRIVALS else (a, b)
