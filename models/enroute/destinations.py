"""The options of the destinations network: the user's own places, as ends of the trip.

Two more options come last: any of their places that is not listed, and a new place. `trip.py`
explains the words that the definitions of the features use.
"""

import math

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    QUICKLY,
    SAME_HOUR,
    SAME_PART,
    SLOWLY,
    STEADILY,
    closeness,
    length_m,
    share,
)
from roamcast.models.enroute.trip import (
    TRIP_FEATURES,
    Trip,
    nearest_on,
    off_course,
    set_trip_features,
)
from roamcast.models.geo.localtime import SATURDAY, day_and_minute
from roamcast.models.jit import f32, i64, jit_inline, jit_inner
from roamcast.models.tables import Array, Row, top
from roamcast.models.units import HOUR_MS

OPTIONS = 16  # The most places that the network scores.
OTHER, NEW = -2, -1  # The indices of the two options that are no listed place.
# For the option of a new place, "trips to the place" are the user's explorations.
DESTINATION_FEATURES = feature_dtype(
    slowly="Per cent of the user's trips that went to the place.",
    steadily="The same percentage as `slowly`, with a half-life of 25 visits.",
    quickly="The same percentage as `slowly`, with a half-life of 5 visits.",
    origin="Per cent of the trips from the origin that went to the place.",
    near="Per cent of the trips from around the origin (700 m) that went to the place.",
    hour="Per cent of the trips that ended at about this hour that went to the place.",
    part="Per cent of the trips in this part of this kind of day that went to the place.",
    origin_part="Per cent of those trips from around the origin that went to the place.",
    street="Per cent of the trips that passed by this street that went to the place.",
    area="Per cent of the trips that passed through this area that went to the place.",
    route="Per cent of the trips that came by this street and from behind that went to the place.",
    area_part="Per cent of the trips through this area in this part of the day that went there.",
    area_lately="The same percentage as `area`, with a half-life of 25 visits.",
    other="255 for the option of an unlisted place.",
    new="255 for the option of a new place.",
    visits="All of the user's visits to the place, unweighted.",
    visits_ago="Number of visits since the latest one to the place.",
    hours_ago="Hours since the latest trip to the place ended, or else since the oldest one did.",
    is_origin="15 if the place is the origin.",
    is_previous="15 if the place is that of the visit before the origin.",
    distance="Distance from here, in units of 50 m.",
    from_origin="Distance from the origin, in units of 200 m.",
    detour="By how much the way from the origin is longer via here, in units of 50 m.",
    detour_share="That detour, in fiftieths of the distance from the origin.",
    off_heading="One minus the cosine of the angle between the heading and the place, times 16.",
    off_bearing="The same as `off_heading`, for the direction from the origin to here.",
    passed="How much nearer to the place the path has already come, in units of 50 m.",
    closing="The share of the last step by which the place came nearer, from 0 to 16.",
    reach="Time to the place at the speed since the last waypoint, in units of 30 s.",
    nearest="Distance from here to the nearest listed place, in units of 50 m.",
    street_known="Trips that passed by this street, times 4.",
    area_known="Trips that passed through this area, times 4.",
    origin_known="Trips from the origin.",
    experience="The user's visits, divided by 8.",
    from_new="7 if the visit at the origin was an exploration.",
    **TRIP_FEATURES,
)
# This many features, from `slowly` on, are percentages of trips.
SHARES = (DESTINATION_FEATURES.names or ()).index("area_lately")


@jit_inner
def options(places: Array, visits: Array, trip: Trip) -> tuple[Array, Array]:
    """Return the rows of the likeliest places, and `DESTINATION_FEATURES` for every option.

    A rough score, `promise`, chooses up to `OPTIONS` places. It favours those that the user often
    goes to, above all this way, and those that are near and no detour. The origin is always one.
    """
    n, origin = len(visits), visits[-1].place
    promise = np.zeros(len(places) + 1)  # Index -1 stands for the places that have been dropped.
    for earlier in trip.past:
        habit = STEADILY[earlier.age] + f32(0.3) * SLOWLY[earlier.age]
        promise[earlier.place] += habit * (1 + 8 * earlier.area)
    for row in range(len(places)):
        distance_m, from_origin_m, detour_m = _distances_m(trip, row)
        promise[row] = math.sqrt((promise[row] + 0.2) / (distance_m + 200))
        promise[row] /= 1 + 8 * detour_m / (from_origin_m + 500)
    promise[origin] = np.inf
    rows = top(promise[:-1], i64(OPTIONS))

    described = np.zeros(len(rows) + 2, DESTINATION_FEATURES)
    totals = _count_trips(places, visits, trip, rows, described)
    nearest_m = 1e7
    for i, row in enumerate(rows):
        option = described[i]
        nearest_m = min(nearest_m, _place_on_path(option, trip, row))
        option.visits, option.visits_ago = (
            places[row].visits,
            places[origin].last - places[row].last,
        )
        option.is_origin = 15 * (row == origin)
        option.is_previous = 15 * (row == visits[max(n - 2, 0)].place)
    described[OTHER].other = described[NEW].new = 255
    for option in described:
        option.nearest, option.from_new = nearest_m / 50, 7 * visits[-1].explored
        option.street_known, option.area_known = 4 * totals.street, 4 * totals.area
        option.origin_known, option.experience = totals.origin, totals.slowly / 8
        set_trip_features(option, trip)
    return rows, described


@jit_inner
def _count_trips(places: Array, visits: Array, trip: Trip, rows: Array, described: Array) -> Row:
    """Fill in the percentages of earlier trips and `hours_ago`, and return the sums behind them."""
    option_of = np.zeros(len(places) + 1, np.int32)
    for row in range(len(option_of)):
        option_of[row] = len(described) + OTHER
    for i, row in enumerate(rows):
        option_of[row] = i
    scratch = np.zeros(2, DESTINATION_FEATURES)
    one, origin = scratch[0], visits[-1].place
    # Viewed as plain numbers, all the percentages are summed by one loop.
    width = len(scratch.view(np.float32)) // 2
    sums, weights = described.view(np.float32), scratch.view(np.float32)
    day, minute = day_and_minute(trip.time_ms, visits[-1].utc_offset_min)
    for option in described:
        option.hours_ago = max(trip.time_ms - visits[0].since_ms, 0) / HOUR_MS
    for earlier in trip.past:
        age, before, apart_min = earlier.age, earlier.origin, abs(earlier.minute - minute)
        east, north = trip.places[before, 0], trip.places[before, 1]
        near = closeness(east - trip.path[0, 0], north - trip.path[0, 1], 700.0) * f32(before >= 0)
        is_alike = (earlier.day % 7 >= SATURDAY) == (day % 7 >= SATURDAY)
        weight = SLOWLY[age]
        one.slowly, one.steadily, one.quickly = weight, STEADILY[age], QUICKLY[age]
        one.origin, one.near = weight * f32(before == origin), weight * near
        one.hour = weight * SAME_HOUR[apart_min]
        one.part = weight * SAME_PART[apart_min] * f32(1.0 if is_alike else 0.25)
        one.origin_part, one.area_part = one.part * near, one.part * earlier.area
        one.street, one.area = weight * earlier.street, weight * earlier.area
        one.route, one.area_lately = one.street * earlier.behind, one.steadily * earlier.area
        at, hours_ago = option_of[earlier.place], max(trip.time_ms - earlier.end_ms, 0) / HOUR_MS
        described[at].hours_ago = min(described[at].hours_ago, hours_ago)
        if earlier.explored:
            described[NEW].hours_ago = min(described[NEW].hours_ago, hours_ago)
        for j in range(1, SHARES + 1):
            sums[at * width + j] += weights[j]
            sums[len(sums) - width + j] += weights[j] * f32(earlier.explored)
            weights[width + j] += weights[j]
    for at in range(len(described)):
        for j in range(1, SHARES + 1):
            sums[at * width + j] = share(sums[at * width + j], weights[width + j])
    return scratch[1]


@jit_inline
def _distances_m(trip: Trip, row: int) -> tuple[float, float, float]:
    """Return a place's distances from here and from the origin, and the detour that here is."""
    east, north = trip.places[row, 0], trip.places[row, 1]
    distance_m = length_m(east, north)
    from_origin_m = length_m(east - trip.path[0, 0], north - trip.path[0, 1])
    return (
        distance_m,
        from_origin_m,
        max(length_m(trip.path[0, 0], trip.path[0, 1]) + distance_m - from_origin_m, 0),
    )


@jit_inline
def _place_on_path(option: Row, trip: Trip, row: int) -> float:
    """Fill in how a place lies to the path so far, and return its distance from here."""
    path, east, north = trip.path, trip.places[row, 0], trip.places[row, 1]
    distance_m, from_origin_m, detour_m = _distances_m(trip, row)
    option.distance, option.from_origin = distance_m / 50, from_origin_m / 200
    option.detour, option.detour_share = detour_m / 50, 50 * detour_m / (from_origin_m + 200)
    gone_m = length_m(path[0, 0], path[0, 1]) + 1
    option.off_heading = off_course(trip, row, trip.heading_east, trip.heading_north)
    option.off_bearing = off_course(trip, row, -path[0, 0] / gone_m, -path[0, 1] / gone_m)
    closest_m = distance_m
    for i in range(len(path) - 1):
        leg = path[i + 1, 0] - path[i, 0], path[i + 1, 1] - path[i, 1]
        _, off_east, off_north = nearest_on(path[i, 0] - east, path[i, 1] - north, *leg)
        closest_m = min(closest_m, length_m(off_east, off_north))
    option.passed = (distance_m - closest_m) / 50
    nearer_m = length_m(east - path[-2, 0], north - path[-2, 1]) - distance_m
    option.closing = max(8 + 8 * nearer_m / (length_m(path[-2, 0], path[-2, 1]) + 50), 0)
    option.reach = distance_m / (trip.speed_m_s + 0.5) / 30
    return distance_m
