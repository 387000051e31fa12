"""The counts that users add to the crowd, in the form in which they are stored and exchanged.

The crowd is the sum of what the users' histories remember: what a history drops is subtracted, so
subtracting the rest erases its user. The numbers are all sums and maxima, so the shares of several
partitions add up in any order.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from roamcast.models.geo import grid, localtime
from roamcast.models.history import roles
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.history.route import MICRO
from roamcast.models.tables import Array

# The kinds of count. Each count is identified by its kind and by two numbers. Format 1 used the
# kind 4, for zones.
RETURNS, EXPLORATIONS = 0, 1  # Moves, by the keys of their origin and their target.
ARRIVALS = 2  # Arrivals, by the key of a place and the part of the day.
VISITORS = 3  # Distinct users, by the key of a place. The second number is always 0.
RESIDENTS = 5  # Those of the visitors who live there. The second number is always 0.
GUESTS = 6  # Those who are guests, by the key of a place and the position that they gave it.
SURE_GUESTS = 7  # Those of the guests who were seen to sleep elsewhere. The second number is 0.
OF_MOVES, OF_USERS = (RETURNS, EXPLORATIONS), (VISITORS, RESIDENTS, GUESTS, SURE_GUESTS)
type CountKey = tuple[int, int, int]  # One of the kinds above, and its two numbers.

_LON_BITS = 29  # A position is packed in millionths of a degree.


class CrowdPlace(NamedTuple):
    """Describes a place as the crowd knows it. Its `category` is a hash of the name, or 0.

    Its position is the centre of its grid cell, so that no one visitor's coordinates are kept.
    """

    name: str
    lat: float
    lon: float
    category: int

    @classmethod
    def of(cls, name: str, lat: float, lon: float, category: int) -> CrowdPlace:
        """Describe a place that a visitor has at this position."""
        return cls(name, *grid.centre_of_place(name, lat, lon), category)


@dataclass(slots=True)
class CrowdCounts:
    """Holds part of the crowd's counts: a partition's share, or what one batch adds to it."""

    places: dict[int, CrowdPlace] = field(default_factory=dict)  # The places, by their keys.
    totals: dict[CountKey, int] = field(default_factory=dict)
    # When a place was last explored, by its key and a "lane". Each exploration falls in one of four
    # lanes, so that the maxima give about the four latest times and still merge freely.
    latest_ms: dict[tuple[int, int], int] = field(default_factory=dict)

    def add(self, other: CrowdCounts) -> None:
        """Merge other counts into these. Of two descriptions of a place, theirs is kept."""
        self.places |= other.places
        for count_key, n in other.totals.items():
            self.totals[count_key] = self.totals.get(count_key, 0) + n
        for key_and_lane, time_ms in other.latest_ms.items():
            self.latest_ms[key_and_lane] = max(self.latest_ms.get(key_and_lane, 0), time_ms)


def differences(lost: Iterable[CountKey], gained: Iterable[CountKey]) -> dict[CountKey, int]:
    """Return by how much each count changes, if some are lowered by one and others are raised."""
    totals: dict[CountKey, int] = {}
    for count_keys, n in (gained, 1), (lost, -1):
        for count_key in count_keys:
            totals[count_key] = totals.get(count_key, 0) + n
    return {count_key: n for count_key, n in totals.items() if n}


def of_history(history: History) -> list[CountKey]:
    """Return all the counts that a user raises, each as often as they do."""
    counts = of_visits(history.visits.rows, len(history.visits))
    places = history.places.rows[["key", "role"]].tolist()
    for (key, role), spot in zip(places, history.spots, strict=True):
        counts += (VISITORS, key, 0), *of_role(role, key, spot)
    return counts


def share_of(history: History) -> CrowdCounts:
    """Return all that a user adds to the crowd's counts, with the places that those refer to."""
    places = zip(history.places.rows[["key", "category"]].tolist(), history.spots, strict=True)
    described = {key: CrowdPlace.of(*spot, category) for (key, category), spot in places}
    return CrowdCounts(described, differences((), of_history(history)))


def negated_counts(history: History) -> CrowdCounts:
    """Return negative counts that cancel all that a user has added."""
    return CrowdCounts(totals=differences(of_history(history), ()))


def of_visits(visits: Array, n: int) -> list[CountKey]:
    """Return the counts that the first `n` visits raise: their arrivals, and the moves from them.

    A visit whose place has been dropped counts for nothing.
    """
    counts, origin = [], None
    rows = visits[: n + 1][["key", "place", "explored", "since_ms", "utc_offset_min"]].tolist()
    for i, (key, place, explored, since_ms, utc_offset_min) in enumerate(rows):
        if place >= 0 and origin is not None:
            counts.append(of_move(origin, key, explored))
        if place >= 0 and i < n:
            counts.append(of_arrival(key, since_ms, utc_offset_min))
        origin = key if place >= 0 else None
    return counts


def of_move(origin: int, key: int, explored: bool) -> CountKey:
    """Return the count that a move raises, given the keys of the places at its two ends."""
    return EXPLORATIONS if explored else RETURNS, origin, key


def of_arrival(key: int, since_ms: int, utc_offset_min: int) -> CountKey:
    """Return the count that an arrival at a place raises."""
    return ARRIVALS, key, localtime.daypart(since_ms, utc_offset_min)


def of_role(role: int, key: int, spot: PlainSpot) -> list[CountKey]:
    """Return the counts that a user's role at one of their places raises."""
    if role == roles.SURE_GUEST:
        return [(GUESTS, key, _packed_position(*spot)), (SURE_GUESTS, key, 0)]
    if role == roles.GUEST:
        return [(GUESTS, key, _packed_position(*spot))]
    return [(RESIDENTS, key, 0)] if role == roles.RESIDENT else []


def position_in(packed: int) -> tuple[float, float]:
    """Return the latitude and longitude in a count of guests. `packed` must not be 0."""
    lat, lon = divmod(packed, 1 << _LON_BITS)
    return (lat - 90 * MICRO) / MICRO, (lon - 180 * MICRO) / MICRO


def _packed_position(name: str, lat: float, lon: float) -> int:
    """Return a position as one number, or 0 for a grid cell, which each user has elsewhere."""
    if name.startswith(grid.CELL_PREFIX):
        return 0
    return round((lat + 90) * MICRO) << _LON_BITS | round((lon + 180) * MICRO)
