"""The counts that users add to the crowd, in the form in which they are stored and exchanged.

The numbers are all sums and maxima, so the shares of several partitions add up in any order. A
place is public once three users have visited it, and only then may it be shown to other users.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from roamcast.models.geo import grid, localtime
from roamcast.models.history.history import History
from roamcast.models.settings import ZONE_SIDES_M

# The kinds of count. Each count is identified by its kind and by two numbers.
RETURNS, EXPLORATIONS = 0, 1  # Moves, by the keys of their origin and their target.
ARRIVALS = 2  # Arrivals, by the key of a place and the part of the day.
VISITORS = 3  # Distinct users, by the key of a place. The second number is always 0.
ZONE_VISITORS = 4  # Distinct users, by the length of a zone's side and its grid cell.
NOWHERE = 0  # The key that stands for the origin of a user's first visit.
type CountKey = tuple[int, int, int]  # One of the kinds above, and its two numbers.


class CrowdPlace(NamedTuple):
    """Describes a place as the crowd knows it. Its `category` is a hash of the name, or 0."""

    name: str
    lat: float
    lon: float
    category: int


@dataclass(slots=True)
class CrowdCounts:
    """Holds part of the crowd's counts: a partition's share, or what one batch adds to it."""

    places: dict[int, CrowdPlace] = field(default_factory=dict)  # The places, by their keys.
    totals: dict[CountKey, int] = field(default_factory=dict)
    # When a public place was last explored, by its key and a "lane". Each exploration falls in one
    # of four lanes, so that the maxima give about the four latest times and still merge freely.
    latest_ms: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, other: CrowdCounts) -> None:
        """Merge other counts into these. A place that both describe keeps its description here."""
        for key, place in other.places.items():
            self.places.setdefault(key, place)
        for count_key, n in other.totals.items():
            self.totals[count_key] = self.totals.get(count_key, 0) + n
        for key_and_lane, time_ms in other.latest_ms.items():
            self.latest_ms[key_and_lane] = max(self.latest_ms.get(key_and_lane, 0), time_ms)


def of_move(
    origin: int, key: int, explored: bool, since_ms: int, utc_offset_min: int
) -> list[CountKey]:
    """Return the keys of the two counts that a move raises, one for it and one for its arrival.

    `origin` and `key` are the keys of the places where the move began and ended.
    """
    return [
        (EXPLORATIONS if explored else RETURNS, origin, key),
        (ARRIVALS, key, localtime.daypart(since_ms, utc_offset_min)),
    ]


def negated_counts(history: History, places: Iterable[tuple[int, CrowdPlace]] = ()) -> CrowdCounts:
    """Return negative counts that cancel what a user added, as far as their history records it.

    Without this, someone who was erased and came back twice would count as three visitors, and
    make their own home public. A full history drops places and keeps only a Bloom filter of them.
    Pass the crowd's `places` to have those found again, so that their visitor is cancelled too.
    """
    visits = history.visits.rows[["key", "explored", "since_ms", "utc_offset_min"]].tolist()
    moves = zip([NOWHERE, *(key for key, *_ in visits)], visits, strict=False)
    counts = Counter(count_key for origin, visit in moves for count_key in of_move(origin, *visit))
    # The move to the oldest remembered visit cannot be cancelled, since its origin is not known.
    if len(visits) < history.n_visits:
        del counts[of_move(NOWHERE, *visits[0])[0]]
    spots = {key: place[:3] for key, place in places if history.has_dropped(*place[:3])}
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
    """Return the keys of the places that a count of moves or of arrivals refers to."""
    kind, a, b = count_key
    return (a,) if kind == ARRIVALS else (a, b)
