"""The privacy rule: a forecast shows a user only their own places and the crowd's public ones.

A place is public once three users have visited it. A place with fewer may be someone's home.
The engine applies the rule to every model's answer, so a model cannot break it by mistake.
"""

from collections.abc import Iterable
from typing import Protocol

from roamcast.models.base import Place, Zone
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.geo import grid
from roamcast.models.history.history import History, PlainSpot

ZONE_REACH = 1.5  # A zone's centre may be this many sides away from a place that may be shown.


class Audience(Protocol):
    """The user whom a forecast is for, as far as it matters to what they may be shown."""

    def place(self, spot: PlainSpot, p: float) -> Place | None:
        """Return a candidate as the user is shown it, or None if it must be hidden from them."""

    def zone(self, zone: Zone) -> Zone:
        """Return the zone, or another in its stead if it could give a private place away."""


class UserInCrowd:
    """An `Audience` that goes by a user's history and by the crowd."""

    __slots__ = ("_crowd", "_history", "_snaps_zones")

    def __init__(self, history: History, crowd: Crowd, snaps_zones: bool = False) -> None:
        """With `snaps_zones`, a zone is moved onto the grid, so that its centre tells nothing."""
        self._history, self._crowd, self._snaps_zones = history, crowd, snaps_zones

    def place(self, spot: PlainSpot, p: float) -> Place | None:
        """Allow the user's own places, and public ones whose name is not that of one of those."""
        history = self._history
        name, lat, lon = spot
        row = history.rows.get(name)
        if row is not None:
            own = history.spots[row]
            return Place(name, own[1], own[2], p, False) if own == spot else None
        if spot in self._crowd.public_spots:
            return Place(name, float(lat), float(lon), p, name not in history.dropped)
        return None

    def zone(self, zone: Zone) -> Zone:
        """Allow a zone near a place that may be shown, or where three users have been.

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


def visible_places(
    ranked: Iterable[tuple[PlainSpot, float]], audience: Audience, limit: int
) -> list[Place]:
    """Return the first `limit` candidates that the audience may see, each name once.

    Raises ValueError if the probabilities are out of range or out of order.
    """
    shown: dict[str, Place] = {}
    highest, show = 1.0, audience.place
    for spot, p in ranked:
        if not 0 <= p <= highest:
            raise ValueError("places must come likeliest first, with probabilities from 0 to 1")
        highest = p
        if place := show(spot, float(p)):
            shown.setdefault(place.place, place)
    return list(shown.values())[:limit]
