"""Rules with nothing learned in them, for the models to beat."""

import numpy as np

from roamcast.models.adaptive.model import EXPLORE_FROM
from roamcast.models.base import Model, Prediction, Query, Zone, own_places
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.units import SECOND_MS

HALF_LIFE_VISITS = 30


class Frequent(Model):
    """The user's own totals: places by visits, their share of explorations, and their stays."""

    name = "frequent"

    def __init__(self, side_m: int) -> None:
        self._side_m = side_m

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        places, p_explore = history.places.rows, history.exploration_ratio
        order = np.lexsort((places["last"], places["visits"]))[::-1][: query.places]
        p = places["visits"] / places["visits"].sum() * (1 - p_explore)
        _, lat, lon = history.spots[history.here]
        zone: Zone = {"lat": lat, "lon": lon, "side_m": self._side_m, "p": None}
        candidates = own_places(history, order, p[order])
        return Prediction(
            p_explore >= EXPLORE_FROM, candidates, zone, p_explore, _own_quantiles(history)
        )


class Decayed(Model):
    """Places by their visits, each of which counts half as much 30 visits later."""

    name = "decayed"

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        rows = history.visits.rows["place"]
        weights = 0.5 ** (np.arange(len(rows))[::-1] / HALF_LIFE_VISITS)
        counts = np.bincount(rows + 1, weights, len(history.names) + 1)[1:]
        order = np.argsort(-counts, kind="stable")[: query.places]
        return Prediction(False, own_places(history, order, counts[order] / weights.sum()))


def _own_quantiles(history: History) -> tuple[int, int, int] | None:
    """Of the user's earlier stays, but never before the moment at which this one is known."""
    visits = history.visits.rows
    if len(visits) < 2:
        return None
    stays_s = visits["stay_s"][:-1].astype(np.int64)
    stays_ms = np.sort(np.where(stays_s >= 0, stays_s * SECOND_MS, np.diff(visits["since_ms"])))
    at = np.array([0.1, 0.5, 0.9]) * (len(stays_ms) - 1)
    ends_ms = history.since_ms + np.interp(at, np.arange(len(stays_ms)), stays_ms)
    p10, p50, p90 = np.maximum(ends_ms, history.known_ms).astype(np.int64).tolist()
    return p10, p50, p90
