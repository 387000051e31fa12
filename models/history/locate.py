"""Deciding which place a stay is at, and improving the place's position with the stay."""

import math
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from roamcast.models.geo import grid
from roamcast.models.history.arrival import Step
from roamcast.models.history.history import History
from roamcast.models.jit import jit
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking.device import MIN_ERROR_M
from roamcast.models.units import MINUTE_MS

if TYPE_CHECKING:
    from roamcast.models.geo.places import NamedPlace, NamedPlaces

# A stay goes on if the user is back at its place this soon after they were first seen away.
EXCURSION_MS = 30 * MINUTE_MS
# A stay this near the edge of a named place, beyond its error, may be on either side.
EDGE_M = 25.0
# Of a dropped place only the cell is known, so a stay this near that cell is taken to be there.
DROPPED_M = 40.0
SNAP_ERRORS = 1.3  # A stay may be at a place that is this many times their errors away.


def located(history: History, step: Step, settings: Settings) -> Step:
    """Return a step with the id of its place.

    A check-in keeps the place that it names. A stay is at the named place that holds it. Failing
    that, it is at the place that it names, at the likeliest of the user's places that are near
    enough, or else at its grid cell.
    """
    named = settings.places
    if step.place is not None:
        inside = named.at(step.lat, step.lon) if named and step.until_ms else None
        return _at(inside, step) if inside else step
    lat, lon = round(step.lat, 6), round(step.lon, 6)
    radius_m = 0.0 if settings.visits == "cells" else float(settings.radius_m)
    known = history.places.rows
    if named:  # A named place is known by its outline, and not by a position.
        known = known.copy()
        known["lat"][[name in named.by_name for name in history.names]] = np.nan
    row = _likeliest(known, lat, lon, radius_m, step.error_m)
    if named and (place := _named_place(history, step, row, named)):
        return _at(place, step)
    name = (
        history.names[row] if row >= 0 else _cell_name(history, lat, lon, min(radius_m, DROPPED_M))
    )
    return replace(step, place=name)


def resumes(history: History, step: Step) -> bool:
    """Tell whether a located stay continues the current visit, after a short excursion."""
    return bool(
        step.error_m
        and history.left_ms
        and history.known_ms > history.since_ms  # The end that an event gave is not taken back.
        and step.place == history.names[history.here]
        and step.since_ms - max(history.departed_ms, history.left_ms) <= EXCURSION_MS
    )


def better_position(
    history: History, step: Step, named: NamedPlaces | None
) -> tuple[float, float, float] | None:
    """Return the position and error that a stay gives its known place, or None to leave them.

    The position is the mean of the place's stays, in which the more certain ones count for more.
    """
    row = history.rows.get(step.place or "")
    if row is None or not step.error_m or not history.names[row].startswith(grid.CELL_PREFIX):
        return None
    _, lat, lon = history.spots[row]
    error_m = max(int(history.places.rows["error_m"][row]), MIN_ERROR_M / 3)
    share = error_m**2 / (error_m**2 + step.error_m**2)
    lat = round(lat + share * (step.lat - lat), 6)
    lon = round(grid.wrap(lon + share * grid.wrap(step.lon - lon)), 6)
    if named and named.at(lat, lon):
        return None  # Its later stays would go to that named place.
    return lat, lon, error_m * math.sqrt(1 - share)


def _at(place: NamedPlace, step: Step) -> Step:
    category = place.category or step.category
    return replace(step, place=place.name, lat=place.lat, lon=place.lon, category=category)


def _cell_name(history: History, lat: float, lon: float, reach_m: float) -> str:
    """Return the id of a stay that is at none of the places in a history's table.

    That is its grid cell, unless a cell within `reach_m` holds a place that has been dropped.
    """
    name = grid.name_of(grid.cell_of(lat, lon, grid.PLACE_M))
    if not history.dropped or name in history.rows or name in history.dropped:
        return name
    north = reach_m / grid.M_PER_DEGREE
    east = min(north / grid.shrink_at(lat), 180.0)
    for to_lat, to_lon in product((lat - north, lat + north), (lon - east, lon + east)):
        cell = grid.cell_of(min(max(to_lat, -90.0), 90.0), grid.wrap(to_lon), grid.PLACE_M)
        if (other := grid.name_of(cell)) in history.dropped and other not in history.rows:
            return other
    return name


def _named_place(history: History, step: Step, row: int, named: NamedPlaces) -> NamedPlace | None:
    """Return the named place of a stay, if any. `row` is its likeliest other place, or -1.

    Near an edge, a place that the user knows wins, so that one spot does not get two ids.
    """
    margin_m, inside = EDGE_M + step.error_m, named.at(step.lat, step.lon)
    if inside and inside.name in history.rows:
        return inside
    if row >= 0:
        _, lat, lon = history.spots[row]
        is_there = grid.apart_m(lat, lon, step.lat, step.lon) <= margin_m
        if is_there and not named.at(lat, lon):
            return None
    if inside or not step.error_m:
        return inside
    for place in named.near(step.lat, step.lon, margin_m):
        if place.name in history.rows:
            return place
    # A device whose fixes are far apart may have fallen silent well before the gate.
    beyond_m = step.error_m - 2 * EDGE_M
    return (
        next(iter(named.near(step.lat, step.lon, beyond_m)), None) if beyond_m > 0 > row else None
    )


@jit
def _likeliest(places: Array, lat: float, lon: float, radius_m: float, error_m: float) -> int:
    """Return the row of the place that a stay is likeliest to be at, or -1 if none is near.

    Of precise stays that is the nearest place. The less certain the positions are, the further a
    place may be, and the more it counts how often the user goes there.
    """
    shrink, best, best_score = grid.shrink_at(lat), -1, -np.inf
    for row in range(len(places)):
        place = places[row]
        variance = error_m**2 + float(place.error_m) ** 2
        squared = grid.distance_m(place.lat, place.lon, lat, lon, shrink) ** 2
        if squared < radius_m**2 + SNAP_ERRORS**2 * variance:
            score = math.log(max(place.visits, 1)) - squared / max(variance, 1.0)
            if score > best_score:
                best, best_score = row, score
    return best
