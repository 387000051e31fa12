"""The privacy rule: a forecast shows a user only their own places and the crowd's public ones.

A place is public once it has enough guests, who evidently live elsewhere. `Crowd` decides that.
The engine applies the rule to every model's answer, so a model cannot break it by mistake.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from msgspec.structs import replace

from roamcast.models.base import Candidate, Place, Zone
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.geo import grid
from roamcast.models.history.arrival import place_key
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.settings import Labeller

ZONE_REACH = 1.5  # A zone's centre may be this many sides away from a place that may be shown.


class Audience(Protocol):
    """The user whom a forecast is for, as far as it matters to what they may be shown.

    Attributes:
        own_spots: The user's own places.
        own_rows: The index in `own_spots` of each of those places, by its name.
    """

    own_spots: Sequence[PlainSpot]
    own_rows: Mapping[str, int]

    def other_place(self, spot: PlainSpot, p: float) -> Place | None:
        """Return a candidate that is not among `own_spots` as it is shown, or None to hide it."""

    def zone(self, zone: Zone) -> Zone:
        """Return the zone, or another in its stead if it could give a private place away."""


class UserInCrowd:
    """An `Audience` that goes by a user's history and by the crowd."""

    __slots__ = ("_crowd", "_history", "_snaps_zones", "own_rows", "own_spots")

    def __init__(self, history: History, crowd: Crowd, snaps_zones: bool = False) -> None:
        """With `snaps_zones`, a zone is moved onto the grid, so that its centre tells nothing."""
        self._history, self._crowd, self._snaps_zones = history, crowd, snaps_zones
        self.own_spots: Sequence[PlainSpot] = history.spots
        self.own_rows: Mapping[str, int] = history.rows

    def other_place(self, spot: PlainSpot, p: float) -> Place | None:
        """Allow a public place, unless the user has a place of their own by the same name."""
        name, lat, lon = spot
        if spot in self._crowd.public_spots and name not in self.own_rows:
            return Place(name, float(lat), float(lon), p, name not in self._history.dropped)
        return None

    def zone(self, zone: Zone) -> Zone:
        """Allow a zone near a place that may be shown.

        Any other is replaced by the square around the user's current place.
        """
        history, crowd = self._history, self._crowd
        lat, lon, side_m = zone.lat, zone.lon, zone.side_m
        if self._snaps_zones and not any(spot[1:] == (lat, lon) for spot in history.spots):
            lat, lon = grid.centre_of(grid.cell_of(lat, lon, side_m), side_m)
            zone = Zone(lat, lon, side_m, zone.p)
        reach_m = ZONE_REACH * side_m
        if (
            history.has_place_near(lat, lon, reach_m)
            or crowd.may_name_zone(side_m, grid.cell_of(lat, lon, side_m))
            or len(crowd.public_rows_near(lat, lon, reach_m))
        ):
            return zone
        _, lat, lon = history.spots[history.here]
        return Zone(lat, lon, side_m, None)


def is_within_reach(zone: Zone, lat: float, lon: float) -> bool:
    """Tell whether a place at this position, if it may be shown, lets a zone be shown too."""
    return grid.apart_m(zone.lat, zone.lon, lat, lon) < ZONE_REACH * zone.side_m


def visible_places(
    ranked: Iterable[tuple[Candidate, float]], audience: Audience, limit: int, label_of: Labeller
) -> list[Place]:
    """Return the first `limit` candidates that the audience may see, each name once.

    Raises ValueError if the probabilities are out of range or out of order, or sum to over 1.
    """
    shown: dict[str, Place] = {}
    highest, total, own_spots = 1.0, 0.0, audience.own_spots
    for candidate, p in ranked:
        if not 0.0 <= p <= highest:
            raise ValueError(f"the probability {p} is out of range or out of order")
        highest = float(p)
        total += highest
        row = candidate if isinstance(candidate, int) else _own_row(candidate, audience)
        if row is not None:
            name, lat, lon = own_spots[row]
            shown.setdefault(name, Place(name, lat, lon, highest, False, label_of(name)))
        elif place := audience.other_place(candidate, highest):  # type: ignore[arg-type]
            label = label_of(place.place)
            shown.setdefault(place.place, replace(place, label=label) if label else place)
    if total > 1.0001:
        raise ValueError(f"the probabilities sum to {total:.4g}")
    return list(shown.values())[:limit]


def _own_row(spot: PlainSpot, audience: Audience) -> int | None:
    """Return the row of a spot among the user's places, though its position may have improved."""
    row = audience.own_rows.get(spot[0])
    if row is None or (own := audience.own_spots[row]) == spot:
        return row
    is_a_cell = spot[0].startswith(grid.CELL_PREFIX)
    return row if is_a_cell and place_key(*own) == place_key(*spot) else None
