"""Two simple rules with nothing trained in them, which `evaluate` gives the models to beat."""

import numpy as np

from roamcast.models.adaptive.model import EXPLORE_FROM
from roamcast.models.base import Model, Prediction, Query, Zone, paired
from roamcast.models.context import Context, packed_tables
from roamcast.models.history.history import KEPT_VISITS, SPARE_VISITS, History
from roamcast.models.units import SECOND_MS

HALF_LIFE_VISITS = 30
_WEIGHTS = 0.5 ** (np.arange(KEPT_VISITS + SPARE_VISITS)[::-1] / HALF_LIFE_VISITS)  # Oldest first.


class Frequent(Model):
    """Goes by the user's own totals: their visits to each place, their explorations and stays."""

    name = "frequent"
    uses_crowd = shares_positions = False

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Rank places by their visits, and centre the zone on the current place."""
        history, _ = packed_tables(context)
        places, p_explore = history.places.rows, history.exploration_ratio
        order = np.lexsort((places["last"], places["visits"]))[::-1][: query.n_places]
        p = places["visits"] / places["visits"].sum() * (1 - p_explore)
        _, lat, lon = history.spots[history.here]
        return Prediction(
            paired(order, p[order]),
            p_explore >= EXPLORE_FROM,
            p_explore,
            Zone(lat, lon, context.zone_m, None),
            None if query.start_ms or history.left_ms else _own_quantiles(history),
        )


class Decayed(Model):
    """Ranks the user's places by their visits, each of which halves in weight in 30 visits."""

    name = "decayed"
    uses_crowd = shares_positions = False

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Rank places by their decayed counts, and expect a return."""
        history, _ = packed_tables(context)
        rows = history.visits.rows["place"]
        weights = _WEIGHTS[-len(rows) :]
        counts = np.bincount(rows + 1, weights, len(history.names) + 1)[1:]
        order = np.argsort(-counts, kind="stable")[: query.n_places]
        # Two sums of the same weights may differ in their last bit.
        return Prediction(paired(order, np.minimum(counts[order] / weights.sum(), 1)))


def _own_quantiles(history: History) -> tuple[int, int, int] | None:
    """Return when the visit would end if it were as long as the user's earlier ones.

    No percentile lies before the moment at which the visit became certain.
    """
    visits = history.visits.rows
    if len(visits) < 2:
        return None
    stays_s = visits["stay_s"][:-1].astype(np.int64)
    stays_ms = np.sort(np.where(stays_s >= 0, stays_s * SECOND_MS, np.diff(visits["since_ms"])))
    at = np.array([0.1, 0.5, 0.9]) * (len(stays_ms) - 1)
    ends_ms = history.since_ms + np.interp(at, np.arange(len(stays_ms)), stays_ms)
    p10, p50, p90 = np.maximum(ends_ms, history.known_ms).astype(np.int64).tolist()
    return p10, p50, p90
