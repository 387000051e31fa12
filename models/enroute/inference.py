"""Runs the three networks together, either to forecast at a waypoint or to learn from one."""

from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive.network import (
    AVERAGE,
    LATEST,
    position_of,
    score,
    softmax,
    train_on_choice,
    train_step,
)
from roamcast.models.adaptive.situation import offset_m
from roamcast.models.adaptive.zone import best_square, square_errors
from roamcast.models.base import round_down
from roamcast.models.enroute import destinations, eta, zone
from roamcast.models.enroute.trip import trip_at
from roamcast.models.jit import i64, jit
from roamcast.models.tables import Array, top
from roamcast.models.units import SECOND_MS

# The dtype of each network's options, in the order of the fields of `Networks`.
OPTIONS = destinations.DESTINATION_FEATURES, eta.ETA_FEATURES, zone.ZONE_FEATURES
LISTED = 5  # The most places that a forecast lists.


class Networks(NamedTuple):
    """Holds an array for each of the three networks, which are named after their modules."""

    destinations: Array
    eta: Array
    zone: Array


@jit
def forecast(
    weights: tuple[Array, ...], places: Array, visits: Array, route: Array, side_m: int
) -> tuple[float, Array, Array, Array, tuple[float, float, float]]:
    """Forecast the end of a trip at the last waypoint of `route`, with the averaged weights.

    Returns:
        A tuple of five values.

        1. The probability that the trip ends at a new place.
        2. The rows of the likeliest of the user's places, best first.
        3. Their probabilities, rounded down.
        4. For each of them in turn, the `eta.QUANTILES` of the time left in milliseconds.
        5. The best zone's latitude and longitude, and its probability given a new place.
    """
    networks, trip = Networks(*weights), trip_at(places, visits, route)
    rows, options = destinations.options(places, visits, trip)
    p = softmax(score(networks.destinations[AVERAGE], options.view(np.float32)).scores)
    chances = np.zeros(len(rows))
    for i in range(len(rows)):
        chances[i] = p[i]
    best = top(chances, i64(LISTED))
    for i, at in enumerate(best):
        best[i], chances[i] = rows[at], round_down(p[at] * (1 - 1e-6))
    guesses_s, times = eta.options(visits[-1], trip, best)
    left_ms = eta.quantiles_ms(
        guesses_s, score(networks.eta[AVERAGE], times.view(np.float32)).scores
    )
    centres, squares = zone.options(trip, side_m)
    scored = score(networks.zone[AVERAGE], squares.view(np.float32))
    square = best_square(centres, scored.scores, trip.lat, trip.lon)
    return round_down(p[destinations.NEW] * (1 - 1e-6)), best, chances[: len(best)], left_ms, square


@jit
def learn(
    weights: tuple[Array, ...],
    whitening: Networks,
    places: Array,
    visits: Array,
    route: Array,
    side_m: int,
    end: tuple[int, bool, float, float, int],
) -> None:
    """Train the weights in place, by forecasting again at the last waypoint of `route`.

    `end` holds the row of the place that was reached or -1, whether it was new, its latitude and
    longitude, and when the visit to it began.
    """
    networks, trip = Networks(*weights), trip_at(places, visits, route)
    row, explored, lat, lon, since_ms = end
    rows, options = destinations.options(places, visits, trip)
    scored = score(networks.destinations[LATEST], options.view(np.float32))
    chosen = len(options) + destinations.NEW if explored else position_of(rows, row)
    train_on_choice(networks.destinations, whitening.destinations, scored, chosen)
    if chosen < len(rows):
        guesses_s, times = eta.options(visits[-1], trip, rows[chosen : chosen + 1])
        scored = score(networks.eta[LATEST], times.view(np.float32))
        errors = eta.errors(guesses_s, scored.scores, max(since_ms - trip.time_ms, 0) / SECOND_MS)
        train_step(networks.eta, whitening.eta, scored, errors)
    elif explored:
        centres, squares = zone.options(trip, side_m)
        scored = score(networks.zone[LATEST], squares.view(np.float32))
        errors = square_errors(centres, scored.scores, *offset_m(trip, lat, lon), side_m)
        train_step(networks.zone, whitening.zone, scored, errors)
