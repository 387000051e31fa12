"""The options of the eta network: three quantiles of the time left to each of some places.

An option's score is the logarithm of that time's ratio to a first guess. It is trained by the
pinball loss, which makes each quantile hold as often as it says. `trip.py` explains the words that
the definitions of the features use.
"""

import math

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import SAME_PART, SLOWLY, closeness, length_m
from roamcast.models.enroute.trip import TRIP_FEATURES, Trip, off_course, set_trip_features
from roamcast.models.geo.localtime import day_and_minute
from roamcast.models.jit import f32, jit_inline, jit_inner
from roamcast.models.tables import Array, Row
from roamcast.models.units import SECOND_MS

QUANTILES = (0.1, 0.5, 0.9)
PAD_S = 60.0  # This is added to a time before its logarithm is taken, so that 0 is no special case.
LONGEST_S = 48 * 3600
MAX_SCORE = 8.0
# A trip that takes this many times the first guess is not learned. One user who circles for hours
# would otherwise put off everyone's arrival.
MAX_OVERRUN = 8.0
# A ratio is given as 16 if it is 1, and is a ratio to the first guess unless it says otherwise.
ETA_FEATURES = feature_dtype(
    low="15 for the lowest quantile.",
    high="15 for the highest quantile.",
    guess="The first guess, in units of 30 s.",
    distance="Distance from here, in units of 50 m.",
    at_speed="The ratio of the time to the place at the speed since the last waypoint.",
    at_mean_speed="The ratio of that time at the speed since the origin.",
    recalled="The ratio of the time that trips to the place had left when they passed here.",
    recalled_known="The weight of those trips, times 8.",
    recalled_spread="The standard deviation of the logarithms of their times, times 16.",
    usual="The ratio of the usual time from the origin to the place, less the time so far.",
    usual_known="Trips from the origin to the place, times 4.",
    off_heading="One minus the cosine of the angle between the heading and the place, times 16.",
    **TRIP_FEATURES,
)


@jit_inner
def options(origin: Row, trip: Trip, rows: Array) -> tuple[Array, Array]:
    """Return the padded first guess for each option in seconds, and its `ETA_FEATURES`.

    Each of the places in `rows` has an option for each of the `QUANTILES`. `origin` is the
    visit that the trip began with.
    """
    described = np.zeros(len(QUANTILES) * len(rows), ETA_FEATURES)
    guesses_s = np.zeros(len(described))
    for i, row in enumerate(rows):
        east, north = trip.places[row, 0], trip.places[row, 1]
        distance_m = length_m(east, north)
        at_speed_s = PAD_S + distance_m / (trip.speed_m_s + 0.7)
        at_mean_speed_s = PAD_S + distance_m / (trip.way_m / (trip.elapsed_s + 30) + 0.3)
        by_speed = 0.5 * math.log(at_speed_s * at_mean_speed_s)
        known, recalled, spread, usual_known, usual = _recall(origin, trip, row, by_speed)
        guess_s = math.exp(by_speed + (recalled - by_speed) * known / (known + 0.5))
        usual_s = max(math.exp(usual) - trip.elapsed_s, PAD_S) if usual_known else guess_s
        for j in range(len(QUANTILES)):
            at = i * len(QUANTILES) + j
            option, guesses_s[at] = described[at], guess_s
            option.low, option.high = 15 * (j == 0), 15 * (j == len(QUANTILES) - 1)
            option.guess, option.distance = guess_s / 30, distance_m / 50
            option.at_speed = 16 * at_speed_s / guess_s
            option.at_mean_speed = 16 * at_mean_speed_s / guess_s
            option.recalled = 16 * math.exp(recalled) / guess_s
            option.recalled_known, option.recalled_spread = 8 * known, 16 * spread
            option.usual, option.usual_known = 16 * usual_s / guess_s, 4 * usual_known
            option.off_heading = off_course(trip, row, trip.heading_east, trip.heading_north)
            set_trip_features(option, trip)
    return guesses_s, described


@jit_inline
def _recall(
    origin: Row, trip: Trip, row: int, by_speed: float
) -> tuple[float, float, float, float, float]:
    """Sum up the user's earlier trips to a place, with times as the logarithms of padded seconds.

    Return the weight, the mean and the deviation of the times that they had left from here, and
    then the weight and the mean of the durations of those from the origin.
    """
    known, total, squares = 0.02, 0.02 * by_speed, 0.02 * (by_speed**2 + 0.25)
    usual_known = usual = 0.0
    _, minute = day_and_minute(trip.time_ms, origin.utc_offset_min)
    for earlier in trip.past:
        if earlier.place != row:
            continue
        weight = SLOWLY[earlier.age] * (0.5 + SAME_PART[abs(earlier.minute - minute)])
        left = math.log(PAD_S + earlier.left_s)
        # A trip that took far longer than this one could is likely to hide a stop.
        is_plausible = closeness(f32(left - by_speed), f32(0), 1.5)
        same_route = 0.02 + earlier.street * (0.2 + earlier.behind)
        alike = 4 * weight * earlier.area * same_route * is_plausible
        known, total, squares = known + alike, total + alike * left, squares + alike * left**2
        if earlier.origin == origin.place:
            duration_s = max(earlier.end_ms - earlier.start_ms, 0) / SECOND_MS
            usual_known, usual = usual_known + weight, usual + weight * math.log(PAD_S + duration_s)
    spread = math.sqrt(max(squares / known - (total / known) ** 2, 0.0))
    return known, total / known, spread, usual_known, usual / max(usual_known, 1e-9)


@jit_inner
def quantiles_ms(guesses_s: Array, scores: Array) -> Array:
    """Return the time left for each option, in whole seconds and with no quantile below another."""
    times_ms = np.zeros(len(scores), np.int64)
    for i in range(len(scores)):
        time_s = guesses_s[i] * math.exp(min(scores[i], MAX_SCORE)) - PAD_S
        lowest_ms = times_ms[i - 1] if i % len(QUANTILES) else 0
        times_ms[i] = max(int(min(time_s, LONGEST_S)) * SECOND_MS, lowest_ms)
    return times_ms


@jit_inner
def errors(guesses_s: Array, scores: Array, left_s: float) -> Array:
    """Return the gradient of the pinball loss for the options of the place that was reached."""
    gradient = np.zeros(len(scores), np.float32)
    truth = math.log((PAD_S + left_s) / guesses_s[0])
    for i, quantile in enumerate(QUANTILES):
        gradient[i] = ((scores[i] > truth) - quantile) * (truth < math.log(MAX_OVERRUN))
    return gradient
