"""The two-step framework of Amichi et al. (their Figure 8), and the Markov chain it improves on.

The framework first decides whether the user will explore or return. It then names a zone for an
exploration, or a place for a return.
"""

from collections.abc import Callable

from roamcast.models.amichi import markov, zones
from roamcast.models.base import Model, Prediction, Query, paired
from roamcast.models.context import Context, packed_tables
from roamcast.models.history.history import History

FRAMEWORKS = ("stmp-psp", "stmp-jsp", "ieip-psp", "ieip-jsp")

_PURPOSES: dict[str, Callable[[History, int], bool]] = {
    "stmp": lambda history, time_ms: history.stmp.will_explore(),
    "ieip": lambda history, time_ms: history.ieip.will_explore(time_ms),
}
_ZONES = {"psp": zones.personal_zone, "jsp": zones.joint_zone}


class Markov(Model):
    """Ranks the user's places with a first-order Markov chain, and never expects a new one."""

    name = "markov"
    uses_crowd = shares_positions = False

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Rank the places that have followed the current one."""
        history, _ = packed_tables(context)
        return Prediction(_chain_places(history, query.n_places))


class Framework(Model):
    """Pairs a predictor of the move's purpose with a predictor of an exploration's zone."""

    shares_positions = False

    def __init__(self, name: str) -> None:
        """Create the pair that `name` gives, which is one of `FRAMEWORKS`."""
        self.name = name
        purpose, zone = name.split("-")
        self._will_explore, self._zone = _PURPOSES[purpose], _ZONES[zone]
        self.uses_crowd = zone == "jsp"

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Decide on the purpose, and give both the chain's places and a zone."""
        history, crowd = packed_tables(context)
        may_explore = history.exploration_ratio > context.explore_threshold
        return Prediction(
            _chain_places(history, query.n_places),
            explore=may_explore and self._will_explore(history, query.start_ms or query.time_ms),
            zone=self._zone(history, crowd, context.zone_m),
        )


def _chain_places(history: History, n_places: int) -> list[tuple[int, float]]:
    rows, p = markov.rank(history.places.rows, history.chain.rows, history.here, n_places)
    return paired(rows, p)
