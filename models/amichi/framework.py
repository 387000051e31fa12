"""The paper's two-step framework (Figure 8): first the purpose of the move, then its place."""

from collections.abc import Callable

from roamcast.models.amichi import markov, zones
from roamcast.models.base import Candidate, Model, Prediction, Query, own_places
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.settings import Settings

_PURPOSES: dict[str, Callable[[History, int], bool]] = {
    "stmp": lambda history, time_ms: history.stmp.will_explore(),
    "ieip": lambda history, time_ms: history.ieip.will_explore(time_ms),
}
_ZONES = {"psp": zones.personal_zone, "jsp": zones.joint_zone}


class Markov(Model):
    """The conventional predictor, for which every move is a return."""

    name = "markov"

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        return Prediction(explore=False, places=_chain_places(history, query.places))


class Framework(Model):
    """STMP or IEIP, feeding the personal or the joint spatial predictor."""

    def __init__(self, settings: Settings) -> None:
        self.name: str = settings.model
        self._settings = settings
        purpose, zone = settings.model.split("-")
        self._will_explore, self._zone = _PURPOSES[purpose], _ZONES[zone]
        self.uses_crowd = zone == "jsp"

    def predict(self, history: History, crowd: Crowd, query: Query) -> Prediction:
        time_ms = query.start_ms or query.time_ms
        hard_to_predict = history.exploration_ratio > self._settings.explore_threshold
        return Prediction(
            explore=hard_to_predict and self._will_explore(history, time_ms),
            places=_chain_places(history, query.places),
            zone=self._zone(history, crowd, self._settings.zone_m),
        )


def _chain_places(history: History, k: int) -> list[Candidate]:
    rows, p = markov.rank(history.places.rows, history.chain.rows, history.here, k)
    return own_places(history, rows, p)
