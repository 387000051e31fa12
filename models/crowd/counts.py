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
CountKey: TypeAlias = tuple[int, int, int]  # one of the kinds above, and its two numbers


class CrowdPlace(NamedTuple):
    """A place as everyone knows it."""

    name: str
    lat: float
    lon: float
    category: int


@dataclass(slots=True)
class CrowdCounts:
    """Part of the crowd's tables: a partition's share, or what one batch adds to it."""

    places: dict[int, CrowdPlace] = field(default_factory=dict)
    totals: dict[CountKey, int] = field(default_factory=dict)
    latest_ms: dict[tuple[int, int], int] = field(default_factory=dict)  # by place and lane

    def add(self, other: "CrowdCounts") -> None:
        for key, place in other.places.items():
            self.places.setdefault(key, place)
        for count_key, n in other.totals.items():
            self.totals[count_key] = self.totals.get(count_key, 0) + n
        for lane, time_ms in other.latest_ms.items():
            self.latest_ms[lane] = max(self.latest_ms.get(lane, 0), time_ms)


def of_move(
    origin: int, key: int, explored: bool, since_ms: int, utc_offset_min: int
) -> list[CountKey]:
    return [
        (EXPLORATIONS if explored else RETURNS, origin, key),
        (ARRIVALS, key, localtime.daypart(since_ms, utc_offset_min)),
    ]


def negated_counts(history: History, places: Iterable[tuple[int, CrowdPlace]] = ()) -> CrowdCounts:
    """What cancels all of a user's counts that their history still tells of.

    Without it, one person who was forgotten twice would count as three visitors to their home.
    The places that it has dropped are recognised among `places`.
    """
    visits = history.visits.rows[["key", "explored", "since_ms", "utc_offset_min"]].tolist()
    moves = zip([NOWHERE, *(key for key, *_ in visits)], visits, strict=False)
    counts = Counter(count_key for origin, visit in moves for count_key in of_move(origin, *visit))
    if len(visits) < history.n_visits:  # the origin of the first is no longer known
        del counts[of_move(NOWHERE, *visits[0])[0]]
    spots = {key: mark[:3] for key, mark in places if history.has_dropped(*mark[:3])}
    spots |= zip(history.places.rows["key"].tolist(), history.spots, strict=True)
    counts.update((VISITORS, key, 0) for key in spots)
    counts.update(
        {
            (ZONE_VISITORS, side_m, grid.cell_of(lat, lon, side_m))
            for _, lat, lon in spots.values()
            for side_m in ZONE_SIDES_M
        }
    )
    return CrowdCounts(totals={count_key: -n for count_key, n in counts.items()})


def places_in(count_key: CountKey) -> tuple[int, ...]:
    """Of a move or an arrival."""
    kind, a, b = count_key
    return (a,) if kind == ARRIVALS else (a, b)
