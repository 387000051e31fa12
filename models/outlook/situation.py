"""A user's situation now, and the moments of their past that resemble it.

Each such moment is an *analogue*, and votes for what followed it. The features of both networks are
built from these votes. Their definitions use these words:

- The *routine* analogues are this time of day on each earlier day.
- The *similar* analogues are as far into an earlier stay here, or as long after leaving.
  On a trip they are instead the moments at which earlier trips passed here.
- "Here" is the user's latest waypoint on a trip, and otherwise their latest visit's place.
"""

from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive.situation import (
    SAME_PART,
    SLOWLY,
    STEADILY,
    Position,
    length_m,
    offset_m,
)
from roamcast.models.enroute.trip import trip_at
from roamcast.models.geo import grid
from roamcast.models.geo.localtime import SATURDAY, day_and_minute
from roamcast.models.jit import i64, jit_inline, jit_inner
from roamcast.models.outlook.timeline import (
    DAYS,
    MOVING,
    UNSEEN,
    Timeline,
    minutes,
    state_at,
    timeline_at,
)
from roamcast.models.tables import Array, Row, top
from roamcast.models.units import DAY_MIN, MINUTE_MS

LISTED = 12  # An outlook tells this many of the user's places apart.
SIMILAR = 48  # The most similar analogues.
DAYS_AHEAD = 3  # An outlook reaches into this many days of the calendar.
# The ways in which analogues are weighted. Each gives a feature, which is a percentage of votes.
VOTES = {
    "recent": "Votes of the routine, with a half-life of 3 days.",
    "routine": "Votes of the routine, with a half-life of 14 days.",
    "day_kind": "The same as `routine`, for the same kind of day (working or weekend).",
    "weekday": "Votes of the routine on the same day of the week, with a half-life of 28 days.",
    "same_state": "The same as `routine`, for the days on which the user was where they are now.",
    "same_both": "The same as `same_state`, for the same kind of day.",
    "like_today": "Votes of the routine, by how well the day before each matches the last day.",
    "similar": "Votes of the similar analogues, with a half-life of 120 visits.",
    "closest": "The same, for those in this part of the day, or on a trip by this very street.",
}
RECENT, ROUTINE, DAY_KIND, WEEKDAY, SAME_STATE, SAME_BOTH, LIKE_TODAY, ALIKE, CLOSEST = range(
    N_VOTES := len(VOTES)
)
# The features that `set_state_features` fills in.
STATE_FEATURES = {
    "moving": "15 if the user is on a trip now.",
    "lost": "15 if the user is neither at a place nor on a trip.",
    "checked_in": "15 if the latest visit is a check-in.",
    "elapsed": "Time since the stay or the trip began, in units of 10 minutes.",
    "halted": "On a trip, the time since the user came here, in units of 2 minutes.",
    "speed": "On a trip, the speed along the path so far, in metres a second.",
    "experience": "The number of earlier days on the timeline.",
}
# The features that `set_place_features` fills in.
PLACE_FEATURES = {
    "is_latest": "15 if the place is that of the latest visit.",
    "is_previous": "15 if the place is that of the visit before.",
    "distance": "Distance from here, in units of 100 m.",
    "ahead": "On a trip, one plus the cosine of the angle between heading and place, times 8.",
    "time_lately": "Hours spent at the place, with a half-life of a day.",
    "time_share": "Per cent of the time on the timeline that was spent there.",
    "visits": "Visits to the place, with a half-life of 25 visits, times 4.",
    "hours_ago": "Hours since the user left the place.",
    "stay": "The mean length of the visits there, in units of 10 minutes.",
    "remoteness": "Distance from where the user spends the most time, in units of 200 m.",
    "is_named": "255 if the place has a name, and is not just a cell of the grid.",
}
# What is known of each of the user's places, under the names of its features.
_PLACE = np.dtype([(name, "f4") for name in PLACE_FEATURES], align=True)


class Situation(NamedTuple):
    """Describes a user now, in the terms that both networks share."""

    timeline: Timeline
    day: int  # The local day, counted from a Monday.
    minute: int  # The minute of that day.
    is_check_in: bool
    elapsed_min: float
    halted_min: float
    speed_m_s: float
    seen_days: float  # How much of the timeline follows the user's first visit.
    places: Array  # A row of `PLACE_FEATURES` for each of the user's places.
    # Each analogue's time, and the time after which an arrival had not been announced by then.
    analogues: Array
    # The weights of the analogues, by the day ahead that is asked about, the analogue and `VOTES`.
    weights: Array


@jit_inner
def situate(places: Array, is_named: Array, visits: Array, route: Array, now_ms: int) -> Situation:
    """Work out a user's `Situation` from tables that hold nothing after now."""
    timeline, last = timeline_at(visits, route, now_ms), visits[-1]
    spans, is_staying = timeline.spans, timeline.state >= 0
    day, minute = day_and_minute(now_ms, last.utc_offset_min)
    analogues = np.zeros((DAYS + SIMILAR, 2))
    weights = np.zeros((DAYS_AHEAD, DAYS + SIMILAR, N_VOTES), np.float32)
    seen_days = min(max(-spans[0].since / DAY_MIN, 0.0), DAYS)
    n = _add_routine(timeline, day, analogues, weights)

    elapsed_min = max(-(spans[-1].since if is_staying else spans[-1].left), 0.0)
    lat, lon = places[last.place].lat, places[last.place].lon
    east = north = halted_min = speed_m_s = 0.0
    left_ms = now_ms - int(elapsed_min * MINUTE_MS) - 1
    if timeline.state == MOVING and len(route) and route[-1].time_ms >= left_ms:
        trip = trip_at(places, visits, route)
        lat, lon, east, north = trip.lat, trip.lon, trip.heading_east, trip.heading_north
        late_min = (now_ms - trip.time_ms) / MINUTE_MS
        halted_min = late_min + trip.still_s / 60
        speed_m_s = trip.way_m / (trip.elapsed_s - trip.still_s + 30)
        for earlier in trip.past:
            if earlier.area > 0.05 and n < len(analogues):
                end = minutes(earlier.end_ms, visits[-1 - earlier.age], last, now_ms)
                passed = end - earlier.left_s / 60 + late_min
                analogues[n, 0], analogues[n, 1] = passed, min(passed, end - 1)
                weight = SLOWLY[earlier.age] * earlier.area
                _weigh(weights, n, weight, weight * earlier.street)
                n += 1
    else:
        for i in range(len(visits) - 2, -1, -1):
            then = (spans[i].since if is_staying else spans[i].left) + elapsed_min
            is_alike = then < (spans[i].left if is_staying else spans[i + 1].since)
            if visits[i].place == last.place and is_alike and n < len(analogues):
                analogues[n, 0] = analogues[n, 1] = then
                weight = SLOWLY[len(visits) - 1 - i]
                _weigh(weights, n, weight, weight * SAME_PART[int(then) % DAY_MIN])
                n += 1
    here = Position(lat, lon, grid.shrink_at(lat))
    described = _describe(places, visits, spans, here, east, north)
    for row in range(len(places)):
        described[row].is_named = 255 * is_named[row]
    return Situation(
        timeline,
        day,
        minute,
        last.stay_s < 0 and last.unknown_s == 0,
        elapsed_min,
        halted_min,
        speed_m_s,
        seen_days,
        described,
        analogues[:n],
        weights,
    )


@jit_inline
def _add_routine(timeline: Timeline, day: int, analogues: Array, weights: Array) -> int:
    """Fill in the routine's analogues, and return their number."""
    for n in range(DAYS):
        ago, then = n + 1, -float((n + 1) * DAY_MIN)
        state = state_at(timeline, then)
        if state == UNSEEN and state_at(timeline, then + DAY_MIN - 1) == UNSEEN:
            return n
        analogues[n, 0] = analogues[n, 1] = then
        routine, recent = 0.5 ** (ago / 14), 0.5 ** (ago / 3)
        matching = 0
        for minute in range(-DAY_MIN, 0, 45):
            matching += state_at(timeline, minute) == state_at(timeline, then + minute)
        like_today = routine**0.5 * 1.3 ** (matching - DAY_MIN / 45)
        for ahead in range(DAYS_AHEAD):
            is_alike = ((day + ahead) % 7 >= SATURDAY) == ((day + ahead - ago) % 7 >= SATURDAY)
            weights[ahead, n, RECENT], weights[ahead, n, ROUTINE] = recent, routine
            weights[ahead, n, LIKE_TODAY] = 100 * like_today
            weights[ahead, n, DAY_KIND] = routine * is_alike
            weights[ahead, n, WEEKDAY] = routine**0.5 * (ago % 7 == 0)
            weights[ahead, n, SAME_STATE] = routine * (state == timeline.state)
            weights[ahead, n, SAME_BOTH] = routine * (is_alike and state == timeline.state)
    return DAYS


@jit_inline
def _weigh(weights: Array, analogue: int, alike: float, closest: float) -> None:
    for ahead in range(DAYS_AHEAD):
        weights[ahead, analogue, ALIKE], weights[ahead, analogue, CLOSEST] = alike, closest


@jit_inner
def _describe(
    places: Array, visits: Array, spans: Array, here: Position, east: float, north: float
) -> Array:
    """Return `PLACE_FEATURES` for each place. `east` and `north` give the heading, if any."""
    described, n = np.zeros(len(places) + 1, _PLACE), len(visits)  # Index -1 is for dropped places.
    start = max(spans[0].since, -DAYS * DAY_MIN)
    for i in range(n):
        place, since, left = described[visits[i].place], spans[i].since, min(spans[i].left, 0.0)
        place.visits += 4 * STEADILY[n - 1 - i]
        place.time_share += 100 * max(left - max(since, start), 0) / (max(-start, 0) + 60)
        place.hours_ago = -left / 60
        place.stay += 0.4 * STEADILY[n - 1 - i] * max(left - since, 0)
        if left > -7 * DAY_MIN:
            place.time_lately += 35 * max(2 ** (left / DAY_MIN) - 2 ** (since / DAY_MIN), 0)
    most = 0
    for row in range(len(places)):
        most = row if described[row].time_share > described[most].time_share else most
    base = Position(places[most].lat, places[most].lon, here.shrink)
    for row in range(len(places)):
        east_m, north_m = offset_m(base, places[row].lat, places[row].lon)
        described[row].remoteness = length_m(east_m, north_m) / 200
        described[row].stay /= described[row].visits + 1e-6
        east_m, north_m = offset_m(here, places[row].lat, places[row].lon)
        distance_m = length_m(east_m, north_m)
        described[row].distance = distance_m / 100
        if east or north:
            described[row].ahead = 8 + 8 * (east * east_m + north * north_m) / (distance_m + 100)
    described[visits[-1].place].is_latest = described[visits[max(n - 2, 0)].place].is_previous = 15
    return described[:-1]


@jit_inner
def likeliest(now: Situation) -> Array:
    """Return the rows of the `LISTED` places where the user is most often, or is near to."""
    promise = np.zeros(len(now.places))
    for row, place in enumerate(now.places):
        nearness = 1 + 30 * (now.timeline.state == MOVING) / (1 + place.distance)
        promise[row] = (place.time_share + place.time_lately + place.visits) * nearness
        promise[row] = promise[row] + 1e6 * place.is_latest if place.visits else -np.inf
    return top(promise, i64(LISTED))


@jit_inline
def set_state_features(option: Row, now: Situation) -> None:
    """Fill in an option's `STATE_FEATURES`."""
    state = now.timeline.state
    option.moving, option.lost = 15 * (state == MOVING), 15 * (MOVING < state < 0)
    option.checked_in, option.elapsed = 15 * now.is_check_in, now.elapsed_min / 10
    option.halted, option.speed, option.experience = (
        now.halted_min / 2,
        now.speed_m_s,
        now.seen_days,
    )


@jit_inline
def set_place_features(option: Row, place: Row) -> None:
    """Fill in an option's `PLACE_FEATURES`."""
    option.is_latest, option.is_previous = place.is_latest, place.is_previous
    option.distance, option.ahead = place.distance, place.ahead
    option.time_lately, option.time_share = place.time_lately, place.time_share
    option.visits, option.hours_ago = place.visits, place.hours_ago
    option.stay, option.remoteness, option.is_named = place.stay, place.remoteness, place.is_named
