"""The trip that is under way, and how much each of the user's earlier trips resembles it.

The features of the three networks are built from this. Their definitions use these words:

- "Here" and "now" are those of the waypoint at which the forecast is made.
- The "origin" is the place that the trip began at.
- An earlier trip "passed here" to the degree that its route came close in the same direction.
- Earlier trips and visits are weighted by their age, with a half-life of 120 visits.
"""

from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive.situation import closeness, length_m
from roamcast.models.geo import grid
from roamcast.models.history.route import MICRO
from roamcast.models.jit import f32, i64, jit_inline, jit_inner
from roamcast.models.tables import Array, Row
from roamcast.models.units import SECOND_MS

STILL_M = 120.0  # A user who keeps this near to a waypoint is standing still.
BEHIND_M = 900.0  # The path is compared with earlier trips this far back too.
# The scales at which `closeness` says that a route came by the same street, or the same area.
STREET_M, AREA_M = 200.0, 900.0

# How the trip that led to one visit resembles the one under way. Likenesses run from 0 to 1.
LIKENESS = np.dtype(
    [
        ("street", "f4"),  # It passed here, by the same street.
        ("area", "f4"),  # It passed here, through the same area.
        ("behind", "f4"),  # It came close to where the user was `BEHIND_M` ago.
        ("left_s", "f4"),  # The time that it had left where it was closest to here.
    ]
)
# The features that `set_trip_features` fills in.
TRIP_FEATURES = {
    "elapsed": "Minutes since the user left the origin.",
    "gone": "Distance from the origin, in units of 200 m.",
    "winding": "By how much the path is longer than that distance, in tenths of it.",
    "speed": "Speed since the last waypoint, in units of 0.5 m a second.",
    "mean_speed": "Speed along the path since the origin, in units of 0.5 m a second.",
    "still": "For how long the user has been standing still, in units of 20 s.",
    "step": "Time since the last waypoint, or since leaving, in units of 30 s.",
}


class Trip(NamedTuple):
    """Describes a trip at one of its waypoints, with offsets in metres east and north of that."""

    time_ms: int
    lat: float
    lon: float
    shrink: float  # The value of `grid.shrink_at` here.
    elapsed_s: float
    step_s: float  # The time since the last waypoint, or since leaving.
    still_s: float
    way_m: float  # The length of the path so far.
    speed_m_s: float  # The speed since the last waypoint.
    heading_east: float  # The direction of travel, as a vector whose length is 1 or else 0.
    heading_north: float
    path: Array  # The offsets of the origin and of each waypoint so far, in order.
    places: Array  # The offsets of the user's places.
    past: Array  # A `LIKENESS` row for each visit.


@jit_inline
def left_ms(visit: Row) -> int:
    """Return when a visit ended, or when it began if no end was seen."""
    return int(visit.since_ms + max(visit.stay_s, 0) * SECOND_MS)


@jit_inline
def offset_m(here: Trip | Row, lat: float, lon: float) -> tuple[float, float]:
    """Return how many metres east and north of here a point is."""
    east = grid.wrap(lon - here.lon) * here.shrink
    return f32(east * grid.M_PER_DEGREE), f32((lat - here.lat) * grid.M_PER_DEGREE)


@jit_inline
def set_trip_features(option: Row, trip: Trip) -> None:
    """Fill in an option's `TRIP_FEATURES`."""
    gone_m = length_m(trip.path[0, 0], trip.path[0, 1])
    option.elapsed, option.gone = trip.elapsed_s / 60, gone_m / 200
    option.winding = 10 * max(trip.way_m - gone_m, 0) / (gone_m + 100)
    option.speed, option.mean_speed = 2 * trip.speed_m_s, 2 * trip.way_m / (trip.elapsed_s + 30)
    option.still, option.step = trip.still_s / 20, trip.step_s / 30


class _Here(NamedTuple):
    lat: float
    lon: float
    shrink: float


@jit_inner
def trace(places: Array, visits: Array, route: Array) -> Trip:
    """Work out the `Trip` from a user's latest visit to the last waypoint of `route`."""
    now_ms, lat = route[-1].time_ms, route[-1].lat / MICRO
    here = _Here(lat, route[-1].lon / MICRO, grid.shrink_at(lat))
    offsets = np.zeros((len(places), 2), np.float32)
    for i in range(len(places)):
        offsets[i, 0], offsets[i, 1] = offset_m(here, places[i].lat, places[i].lon)
    start_ms, first = left_ms(visits[-1]), len(route) - 1
    while first and route[first - 1].time_ms >= start_ms:
        first -= 1
    n = len(route) - first
    path = np.zeros((n + 1, 2), np.float32)
    path[0, 0], path[0, 1] = offsets[visits[-1].place, 0], offsets[visits[-1].place, 1]
    way_m = 0.0
    for i in range(n):
        point = route[first + i]
        path[i + 1, 0], path[i + 1, 1] = offset_m(here, point.lat / MICRO, point.lon / MICRO)
        way_m += length_m(path[i + 1, 0] - path[i, 0], path[i + 1, 1] - path[i, 1])

    step_s = (now_ms - (route[-2].time_ms if n > 1 else start_ms)) / SECOND_MS
    moved = _last_beyond(path, STILL_M)
    from_m = max(length_m(path[moved, 0], path[moved, 1]), 1.0)
    trip = Trip(
        now_ms,
        here.lat,
        here.lon,
        here.shrink,
        (now_ms - start_ms) / SECOND_MS,
        step_s,
        (now_ms - route[first + moved].time_ms) / SECOND_MS,
        way_m,
        length_m(path[n - 1, 0], path[n - 1, 1]) / (step_s + 1),
        -path[moved, 0] / from_m,
        -path[moved, 1] / from_m,
        path,
        offsets,
        np.zeros(len(visits), LIKENESS),
    )
    _compare(trip, visits, route[:first])
    return trip


@jit_inline
def _last_beyond(path: Array, distance_m: float) -> int:
    """Return the index of the path's last point that is this far from here, or else 0."""
    at = len(path) - 1
    while at and length_m(path[at, 0], path[at, 1]) < distance_m:
        at -= 1
    return at


@jit_inline
def _compare(trip: Trip, visits: Array, route: Array) -> None:
    """Fill in `trip.past`, by following each earlier trip from its end back to its origin."""
    behind, at = _last_beyond(trip.path, BEHIND_M), len(route) - 1
    behind_east, behind_north = trip.path[behind, 0], trip.path[behind, 1]
    for i in range(len(visits) - 1, 0, -1):
        visit, before, like = visits[i], visits[i - 1], trip.past[i]
        while at >= 0 and route[at].time_ms >= visit.since_ms:
            at -= 1
        if min(visit.place, before.place) < 0:
            continue
        to_east, to_north = trip.places[visit.place, 0], trip.places[visit.place, 1]
        to_ms, start_ms = i64(visit.since_ms), left_ms(before)
        while to_ms > start_ms:
            # A trip whose waypoints are gone, or that had none, is taken to have gone straight.
            if at >= 0 and route[at].time_ms > start_ms:
                from_ms = i64(route[at].time_ms)
                east, north = offset_m(trip, route[at].lat / MICRO, route[at].lon / MICRO)
                at -= 1
            else:
                from_ms = start_ms
                east, north = trip.places[before.place, 0], trip.places[before.place, 1]
            leg_east, leg_north = to_east - east, to_north - north
            along, off_east, off_north = nearest_on(east, north, leg_east, leg_north)
            onward_m = leg_east * trip.heading_east + leg_north * trip.heading_north
            agrees = f32(0.25 * (1 + onward_m / (length_m(leg_east, leg_north) + 1)) ** 2)
            like.street = max(like.street, agrees * closeness(off_east, off_north, STREET_M))
            area = agrees * closeness(off_east, off_north, AREA_M)
            if area > like.area:
                like.area = area
                like.left_s = (visit.since_ms - from_ms - along * (to_ms - from_ms)) / SECOND_MS
            from_behind = east - behind_east, north - behind_north
            _, off_east, off_north = nearest_on(*from_behind, leg_east, leg_north)
            like.behind = max(like.behind, closeness(off_east, off_north, 2 * STREET_M))
            to_east, to_north, to_ms = east, north, from_ms


@jit_inline
def nearest_on(
    east_m: float, north_m: float, leg_east_m: float, leg_north_m: float
) -> tuple[float, float, float]:
    """Return how far along a straight leg it comes nearest to a point, and its offset there.

    `east_m` and `north_m` are the offset of the leg's start from the point.
    """
    squared = leg_east_m * leg_east_m + leg_north_m * leg_north_m + f32(1)
    along = min(max(-(east_m * leg_east_m + north_m * leg_north_m) / squared, f32(0)), f32(1))
    return along, east_m + along * leg_east_m, north_m + along * leg_north_m
