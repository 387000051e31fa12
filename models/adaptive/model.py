"""`adaptive`, the default model: five small networks, and a logistic regression on top of them.

The networks rank places, choose a zone and time the departure. The regression, from river, turns
their odds of an exploration and two statistics of Amichi et al. into `p_explore`.
"""

import math
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import numpy as np
from river import stats

from roamcast.models.adaptive import inference
from roamcast.models.adaptive.inference import Networks, TrueMove
from roamcast.models.adaptive.situation import AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME
from roamcast.models.base import Candidate, Model, Prediction, Query, Zone, round_down
from roamcast.models.context import Context, packed_tables
from roamcast.models.history.history import Arrival, History
from roamcast.models.units import HOUR_MS

EXPLORE_FROM = 1 / 3  # Explorations are the rarer kind, so waiting for even odds would miss most.
PURPOSE_RATE = 0.001
FLOOD_VISITS, FLOOD_MS = 32, 2 * HOUR_MS  # A user who moves more often than this is not learned.
STARTING_WEIGHTS = "start.npz"

_decode_state = msgspec.msgpack.Decoder(tuple[list[bytearray], dict[str, float]]).decode


class Adaptive(Model):
    """Forecasts with weights that all users share, and takes a training step at every move."""

    name = "adaptive"
    # When a feature is added, removed or rescaled, raise this and convert old weights in `load`.
    state_version = 1
    shares_positions = False  # Its features are distances and counts, never coordinates.

    def __init__(self, networks: Networks | None = None) -> None:
        """Start from `networks`, which it trains in place, or else from the shipped weights."""
        self._networks = networks or Networks(*map(np.copy, _starting_networks()))
        self._purpose = _regression({"networks": 1.0})

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Forecast the places, the chance of exploring, the zone and the time of leaving."""
        history, crowd = packed_tables(context)
        moment = AT_DEPARTURE if history.left_ms else AT_ARRIVAL
        moment = AT_GIVEN_TIME if query.start_ms else moment
        log_odds, options, chances, (lat, lon, p_zone), remaining_ms = inference.forecast(
            self._networks,
            history.places.rows,
            history.visits.rows,
            crowd.tables_from(history.key),
            moment,
            query.start_ms,
            context.zone_m,
        )
        time_ms = query.start_ms or history.left_ms or history.since_ms
        features = _purpose_features(history, time_ms, log_odds)
        p_explore = self._purpose.predict_proba_one(features)[True]

        may_explore = history.exploration_ratio > context.explore_threshold
        if not may_explore:
            options, chances = options[options >= 0], chances[options >= 0]
        options, chances = inference.rank(options, chances, p_explore, query.n_places)
        candidates = [row if row >= 0 else crowd.spots[~row] for row in options.tolist()]

        leave_ms = None
        if moment == AT_ARRIVAL:
            p10, p50, p90 = remaining_ms
            leave_ms = history.known_ms + p10, history.known_ms + p50, history.known_ms + p90
        elif history.left_ms:
            leave_ms = (history.left_ms,) * 3
        return Prediction(
            list(zip(candidates, chances.tolist(), strict=True)),
            may_explore and (p_explore >= EXPLORE_FROM or _leads_with_new(candidates, history)),
            max(round_down(p_explore), 0.0001),
            Zone(lat, lon, context.zone_m, p_zone),
            leave_ms,
        )

    def learn_one(self, context: Context, arrival: Arrival) -> None:
        """Take a step of gradient descent in each network and in the regression."""
        history, crowd = packed_tables(context)
        if _is_flooding(history, arrival):
            return
        row = history.rows.get(arrival.place, -1)
        log_odds = inference.learn(
            self._networks,
            history.places.rows,
            history.visits.rows,
            crowd.tables_from(history.key),
            TrueMove(
                row, arrival.key, arrival.explored, arrival.lat, arrival.lon, arrival.since_ms
            ),
            context.zone_m,
        )
        features = _purpose_features(history, history.left_ms or history.since_ms, log_odds)
        self._purpose.learn_one(features, arrival.explored)

    def dump(self) -> bytes:
        """Return each network's weights as little-endian floats, and the regression's by name."""
        networks = [network.tobytes() for network in self._networks]
        return msgspec.msgpack.encode((networks, dict(self._purpose.weights)))

    def load(self, data: bytes, version: int) -> None:
        """Replace all weights with those that `dump` returned."""
        networks, purpose = _decode_state(data)
        # Compiled loops trust their indices, so weights for other features must not reach them.
        sizes = [network.nbytes for network in self._networks]
        if version != self.state_version or list(map(len, networks)) != sizes:
            raise ValueError(f"the stored weights of version {version} are for other features")
        self._networks = Networks(*(np.frombuffer(n, "<f4").reshape(2, -1) for n in networks))
        self._purpose = _regression(purpose)


@cache
def _starting_networks() -> Networks:
    with files(__package__).joinpath(STARTING_WEIGHTS).open("rb") as file:
        return Networks(**np.load(file))


def _regression(weights: dict[str, float]) -> Any:
    from river import linear_model, optim  # They take most of a second, so other models skip them.

    regression: Any = linear_model.LogisticRegression(optim.SGD(PURPOSE_RATE), intercept_lr=0)
    regression._weights.update(weights)  # river has no public way to set them, hence its pin.
    return regression


def _is_flooding(history: History, arrival: Arrival) -> bool:
    """Tell whether the user moves too often to be trusted with the weights that all share."""
    if history.n_visits <= FLOOD_VISITS:
        return False
    return bool(arrival.since_ms - history.visits.rows["since_ms"][-FLOOD_VISITS] < FLOOD_MS)


def _leads_with_new(candidates: list[Candidate], history: History) -> bool:
    """Tell whether the first place that the user will be shown is new to them."""
    for candidate in candidates:
        if isinstance(candidate, int):
            return False
        if candidate[0] not in history.rows:  # A namesake of one of their places is not shown.
            return candidate[0] not in history.dropped
    return False


def _purpose_features(history: History, time_ms: int, log_odds: float) -> dict[str, float]:
    """Return the regression's inputs. Their names are stored with their weights."""
    stmp, ieip = history.stmp, history.ieip
    run = _deviations(stmp.run, stmp.finished_runs)
    interval = _deviations(ieip.elapsed_s(time_ms), ieip.intervals_s)
    return {
        "constant": 1.0,
        "networks": log_odds,  # The networks' log-odds that the user explores.
        "explore_run": run if stmp.exploring else 0.0,  # How unusually long they have explored.
        "return_run": 0.0 if stmp.exploring else run,  # How unusually long they have returned.
        "interval": interval,  # How overdue their next exploration is.
        "odd_interval": abs(interval),  # How unusual that wait is, whether short or long.
    }


def _deviations(value: float, variance: stats.Var) -> float:
    """Return how many deviations a value is from the mean, squashed to between -1 and 1."""
    return math.tanh((value - variance.mean.get()) / (math.sqrt(variance.get()) + 1))
