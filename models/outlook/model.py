"""The part of `adaptive` that makes outlooks: two small networks that all users share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roamcast.models.adaptive.network import GOLDEN_RATIO, steps_of
from roamcast.models.adaptive.shared import SharedNetworks
from roamcast.models.context import Context, packed_tables
from roamcast.models.geo.grid import CELL_PREFIX
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import GIVEN_UP_MS, History
from roamcast.models.jit import jit
from roamcast.models.outlook import inference
from roamcast.models.outlook.hazards import EDGES_MIN, SPANS, span_of
from roamcast.models.outlook.timeline import reopen
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking.stays import MAX_SILENCE_MS
from roamcast.models.units import MINUTE_MS, SECOND_MS

FURTHEST_MIN = int(EDGES_MIN[-1])
# Moments are learned once their outcome is known. Each pair is a range of spans, with the minutes
# between the moments at which it is learned. The near spans do not wait for the far ones, since the
# waypoints that they depend on would be gone by then.
LEARNED = ((0, span_of(120)), 30), ((span_of(120), SPANS), 120)
LEARNED_TIMES = 4  # The presence network learns this many of a moment's later times.
MAX_MOMENTS = 200  # Of a very long stay or trip, only the first moments are learned.
# From this many steps on, the networks learn from a quickly falling share of the moments.
THINNED_STEPS = 30_000
# The moments after a check-in say little about where the user was, so few are worth their cost.
CHECK_IN_SHARE = 0.002


class Prospects(NamedTuple):
    """Holds an outlook's numbers, as `inference.predict` describes them."""

    state: int
    rows: Array
    chances: Array
    happened: Array
    quantiles_s: Array


class OutlookModel(SharedNetworks):
    """Says where a user will be and when they will arrive, and learns from what came true."""

    name = "adaptive/outlook"
    # When a feature is added, removed or rescaled, raise this and convert old weights in `load`.
    state_version = 1
    package, networks = __package__, inference.Networks
    thinned_steps: float = THINNED_STEPS
    check_in_share = CHECK_IN_SHARE

    def __init__(self, settings: Settings, weights: tuple[Array, ...] | None = None) -> None:
        super().__init__(weights)
        self._visits_are_cells = settings.visits == "cells"

    @property
    def steps(self) -> float:
        """How many steps the networks have learned."""
        return steps_of(self.weights[0])

    def is_staying(self, history: History, now_ms: int) -> bool:
        """Tell whether a stay is under way. A check-in is none, nor is one that was given up."""
        is_heard = now_ms - history.heard_ms <= GIVEN_UP_MS
        return history.left_ms > now_ms or (is_heard and self._is_open_stay(history))

    def prospects(
        self, history: History, now_ms: int, ahead_min: Sequence[float] = (), wanted: int = -1
    ) -> Prospects:
        """Make an outlook from a history that holds a visit, and none that begins after now."""
        places, is_named, visits, route = self._tables(history)
        if history.left_ms > now_ms:
            reopen(visits)
        elif self._is_open_stay(history) and not self.is_staying(history, now_ms):
            visits["stay_s"][-1] = (history.heard_ms - history.since_ms) // SECOND_MS
        asked = now_ms, np.array(ahead_min, float), wanted
        return Prospects(*inference.predict(self.weights, places, is_named, visits, route, *asked))

    def learn_one(self, context: Context, arrival: Arrival) -> None:
        """Learn the past moments whose outcome has become known with this arrival."""
        history, _ = packed_tables(context)
        share = min((self.thinned_steps / (self.steps + 1)) ** 4, 1.0)
        if not (history.left_ms or self._is_open_stay(history)):
            share *= self.check_in_share
        # Each user's moments fall elsewhere, or some hours would be learned for everyone at once.
        seed = history.places.rows["key"].item(0) % 1000
        for spans, every_min in LEARNED:
            start_min, end_min = map(EDGES_MIN.item, spans)
            for asked in _settled(history, arrival, end_min * MINUTE_MS):
                for asked_ms in _moments(*asked, every_min * MINUTE_MS, share, seed).tolist():
                    shares = np.arange(LEARNED_TIMES) + asked_ms // SECOND_MS * GOLDEN_RATIO % 1
                    # Near times are asked for most, so they are learned most.
                    ahead_min = start_min + (end_min - start_min) * (shares / LEARNED_TIMES) ** 1.5
                    moment = *self._tables(history), asked_ms, spans, ahead_min
                    inference.learn(self.weights, self.whitening, *moment)

    def _is_open_stay(self, history: History) -> bool:
        """Tell whether the latest visit is no check-in, and no end of it has been reported."""
        return history.is_staying or (self._visits_are_cells and not history.left_ms)

    def _tables(self, history: History) -> tuple[Array, Array, Array, Array]:
        """Return a user's places, whether each has a name, a copy of their visits and the route."""
        is_named = np.array([not name.startswith(CELL_PREFIX) for name in history.names])
        visits = history.visits.copy().rows
        if self._visits_are_cells:
            visits["unknown_s"] = 1  # This tells them from check-ins, so they last until the next.
        return history.places.rows, is_named, visits, history.route.rows


def _settled(history: History, arrival: Arrival, horizon_ms: int) -> list[tuple[int, int]]:
    """Return the ranges of moments whose outcome over a horizon is known with an arrival."""
    start_ms, end_ms = history.since_ms - horizon_ms, arrival.since_ms - horizon_ms
    if not 0 < history.left_ms < arrival.since_ms - MAX_SILENCE_MS:
        return [(start_ms, end_ms)]
    # Nobody knows where the user was in so long a silence, until their stay had been given up.
    return [(start_ms, history.left_ms - horizon_ms), (history.left_ms + GIVEN_UP_MS, end_ms)]


@jit
def _moments(start_ms: int, end_ms: int, every_ms: int, share: float, seed: int) -> Array:
    """Return a share of the moments between two times. There is one in each period.

    Where they lie does not depend on those times, or they would keep step with the user's visits.
    """
    times_ms, n, first = np.zeros(MAX_MOMENTS, np.int64), 0, start_ms // every_ms
    for period in range(first, min(end_ms // every_ms + 1, first + MAX_MOMENTS)):
        times_ms[n] = (period + (period + seed) * GOLDEN_RATIO % 1) * every_ms
        n += (period + seed) * 2**0.5 % 1 < share and start_ms <= times_ms[n] < end_ms
    return times_ms[:n]
