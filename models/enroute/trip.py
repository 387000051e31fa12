"""The trip that is under way, and how much each of the user's earlier trips resembles it.

The features of the three networks are built from this. Their definitions use these words:

- "Here" and "now" are those of the waypoint at which the forecast is made.
- The "origin" is the place that the trip began at.
- An earlier trip "passed here" to the degree that its route came close in the same direction.
- Earlier trips and visits are weighted by their age, with a half-life of 120 visits.
"""

from typing import Any, NamedTuple

import numpy as np

from roamcast.models.adaptive.situation import Position, closeness, length_m, offset_m
from roamcast.models.geo import grid
from roamcast.models.geo.localtime import day_and_minute
from roamcast.models.history.route import MICRO
from roamcast.models.jit import f32, jit_inline, jit_inner
from roamcast.models.tables import Array, Row
from roamcast.models.tracking.stays import LEAVE_MS
from roamcast.models.units import SECOND_MS

STILL_M = 120.0  # A user who keeps this near to a waypoint is standing still.
BEHIND_M = 900.0  # The path is compared with earlier trips this far back too.
# The scales at which `closeness` says that a route came by the same street, or the same area.
STREET_M, AREA_M = 200.0, 900.0

# One earlier trip, and how much it resembles the one under way. Likenesses run from 0 to 1.
EARLIER_TRIP = np.dtype(
    [
        ("origin", "i4"),  # The row of the place where it began, or -1 if that is not known.
        ("place", "i4"),  # The row of the place where it ended, or -1 if that was dropped.
        ("explored", "i4"),  # 1 if that place was new to the user.
        ("age", "i4"),  # How many visits have begun since.
        ("start_ms", "i8"),
        ("end_ms", "i8"),
        ("day", "i4"),  # The local day on which it ended.
        ("minute", "i4"),  # The minute of that day.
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
    past: Array  # An `EARLIER_TRIP` row for each trip that is remembered, latest first.


@jit_inline
def off_course(trip: Trip, row: int, east: float, north: float) -> float:
    """Return 16 times one minus the cosine of the angle between a unit vector and a place."""
    east_m, north_m = trip.places[row, 0], trip.places[row, 1]
    distance_m = length_m(east_m, north_m)
    return 16 * max(distance_m - east_m * east - north_m * north, 0) / (distance_m + 100)


@jit_inline
def set_trip_features(option: Row, trip: Trip) -> None:
    """Fill in an option's `TRIP_FEATURES`."""
    gone_m = length_m(trip.path[0, 0], trip.path[0, 1])
    option.elapsed, option.gone = trip.elapsed_s / 60, gone_m / 200
    option.winding = 10 * max(trip.way_m - gone_m, 0) / (gone_m + 100)
    option.speed, option.mean_speed = 2 * trip.speed_m_s, 2 * trip.way_m / (trip.elapsed_s + 30)
    option.still, option.step = trip.still_s / 20, trip.step_s / 30


@jit_inner
def trip_at(places: Array, visits: Array, route: Array) -> Trip:
    """Work out the `Trip` from a user's latest visit to the last waypoint of `route`."""
    now_ms, lat = route[-1].time_ms, route[-1].lat / MICRO
    here = Position(lat, route[-1].lon / MICRO, grid.shrink_at(lat))
    offsets = np.zeros((len(places), 2), np.float32)
    for i in range(len(places)):
        offsets[i, 0], offsets[i, 1] = offset_m(here, places[i].lat, places[i].lon)
    start_ms, first = _start_ms(visits[-1]), len(route) - 1
    while first and route[first - 1].time_ms >= start_ms:
        first -= 1
    n = len(route) - first
    path = np.zeros((n + 1, 2), np.float32)
    path[0, 0], path[0, 1] = offsets[visits[-1].place, 0], offsets[visits[-1].place, 1]
    way_m = 0.0
    for i in range(n):
        path[i + 1, 0], path[i + 1, 1] = _offset_m(here, route[first + i])
        way_m += length_m(path[i + 1, 0] - path[i, 0], path[i + 1, 1] - path[i, 1])

    step_s = (now_ms - (route[-2].time_ms if n > 1 else start_ms)) / SECOND_MS
    moved = _last_beyond(path, STILL_M)
    from_m = max(length_m(path[moved, 0], path[moved, 1]), 1.0)
    past, waypoints = _earlier_trips(visits, route[:first])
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
        past,
    )
    for i in range(len(past)):
        if min(past[i].origin, past[i].place) >= 0:
            _compare(trip, past[i], route[waypoints[i, 0] : waypoints[i, 1]])
    return trip


@jit_inner
def _earlier_trips(visits: Array, route: Array) -> tuple[Array, Array]:
    """Return the trip to each visit and the round trips during it, with their ranges of `route`.

    The likenesses are left at 0.
    """
    most = len(visits)
    for i in range(len(route)):
        most += route[i].ends_round_trip
    past, waypoints = np.zeros(most, EARLIER_TRIP), np.zeros((most, 2), np.int64)
    n, end = 0, len(route)
    for i in range(len(visits) - 1, -1, -1):
        visit, is_round = visits[i], True
        while is_round:
            while end and route[end - 1].time_ms >= visit.since_ms:
                if route[end - 1].ends_round_trip:
                    break
                end -= 1
            is_round = end > 0 and route[end - 1].time_ms >= visit.since_ms
            earlier, before = past[n], visits[max(i - 1, 0)]
            earlier.place, earlier.age = visit.place, len(visits) - 1 - i
            if is_round:
                end -= 1
                earlier.origin = visit.place
                earlier.start_ms = visit.since_ms + visit.unknown_s * SECOND_MS
                earlier.end_ms = route[end].time_ms
            else:
                earlier.origin, earlier.start_ms = before.place if i else -1, _start_ms(before)
                earlier.end_ms, earlier.explored = visit.since_ms, visit.explored
            earlier.day, earlier.minute = day_and_minute(earlier.end_ms, visit.utc_offset_min)
            waypoints[n, 1] = end
            while end and route[end - 1].time_ms > earlier.start_ms:
                if route[end - 1].ends_round_trip:
                    break
                end -= 1
            waypoints[n, 0] = end
            if is_round:  # Its departure was taken back, so only its first waypoint tells the time.
                earlier.start_ms = max(route[end].time_ms - LEAVE_MS, earlier.start_ms)
            n += 1
    return past[:n], waypoints


@jit_inline
def _start_ms(visit: Row) -> int:
    """Return when the trip from a visit began, which for a check-in is the visit's own time."""
    return int(visit.since_ms + max(visit.stay_s, 0) * SECOND_MS)


@jit_inline
def _last_beyond(path: Array, distance_m: float) -> int:
    """Return the index of the path's last point that is this far from here, or else 0."""
    at = len(path) - 1
    while at and length_m(path[at, 0], path[at, 1]) < distance_m:
        at -= 1
    return at


@jit_inline
def _compare(trip: Trip, earlier: Row, waypoints: Array) -> None:
    """Fill in an earlier trip's likenesses. It is taken to go straight between waypoints."""
    behind = _last_beyond(trip.path, BEHIND_M)
    behind_east, behind_north = trip.path[behind, 0], trip.path[behind, 1]
    east, north = trip.places[earlier.origin, 0], trip.places[earlier.origin, 1]
    from_ms = earlier.start_ms
    for i in range(len(waypoints) + 1):
        to_east, to_north = trip.places[earlier.place, 0], trip.places[earlier.place, 1]
        to_ms = earlier.end_ms
        if i < len(waypoints):
            to_east, to_north = _offset_m(trip, waypoints[i])
            to_ms = waypoints[i].time_ms
        leg_east, leg_north = to_east - east, to_north - north
        along, off_east, off_north = nearest_on(east, north, leg_east, leg_north)
        onward_m = leg_east * trip.heading_east + leg_north * trip.heading_north
        agrees = f32(0.25 * (1 + onward_m / (length_m(leg_east, leg_north) + 1)) ** 2)
        earlier.street = max(earlier.street, agrees * closeness(off_east, off_north, STREET_M))
        area = agrees * closeness(off_east, off_north, AREA_M)
        if area > earlier.area:
            earlier.area = area
            earlier.left_s = (
                max(earlier.end_ms - from_ms - along * (to_ms - from_ms), 0) / SECOND_MS
            )
        _, off_east, off_north = nearest_on(
            east - behind_east, north - behind_north, leg_east, leg_north
        )
        earlier.behind = max(earlier.behind, closeness(off_east, off_north, 2 * STREET_M))
        east, north, from_ms = to_east, to_north, to_ms


@jit_inline
def _offset_m(here: Any, waypoint: Row) -> tuple[float, float]:
    east_m, north_m = offset_m(here, waypoint.lat / MICRO, waypoint.lon / MICRO)
    return f32(east_m), f32(north_m)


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
