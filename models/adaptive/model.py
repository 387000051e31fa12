"""`adaptive`, the default model: five small networks, and a logistic regression on top of them.

The networks rank places, choose a zone and time the departure. The regression turns their odds of
an exploration into `p_explore`.
"""

import msgspec
import numpy as np

from roamcast.models.adaptive import inference, purpose
from roamcast.models.adaptive.inference import Networks, TrueMove
from roamcast.models.adaptive.network import (
    GOLDEN_RATIO,
    SETTLED_STEPS,
    restored,
    shipped,
    steps_of,
)
from roamcast.models.adaptive.shared import STARTING_WEIGHTS
from roamcast.models.adaptive.situation import AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME
from roamcast.models.base import Candidate, Model, Prediction, Query, Zone, round_down
from roamcast.models.context import Context, packed_tables
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import History
from roamcast.models.units import HOUR_MS, SECOND_MS

EXPLORE_FROM = 1 / 3  # Explorations are the rarer kind, so waiting for even odds would miss most.
FLOOD_VISITS, FLOOD_MS = 32, 2 * HOUR_MS  # A user who moves more often than this is not learned.
# Once the returns network has settled, all learn from a falling share of the moves, down to this.
LEAST_SHARE = 1 / 4
WHITENING = "whitening.npz"

_decode_state = msgspec.msgpack.Decoder(tuple[list[bytearray], dict[str, float]]).decode


class Adaptive(Model):
    """Forecasts with weights that all users share, and trains them on the moves as they come."""

    name = "adaptive"
    # When a feature is added, removed or rescaled, raise this and convert old weights in `load`.
    state_version = 1
    shares_positions = False  # Its features are distances and counts, never coordinates.

    def __init__(
        self,
        networks: Networks | None = None,
        whitening: Networks | None = None,
        least_share: float = LEAST_SHARE,
    ) -> None:
        """Start from `networks`, which it trains in place, or else from the shipped weights.

        The other arguments replace the shipped matrices and `LEAST_SHARE`, for pretraining.
        """
        networks = networks or Networks(*map(np.copy, _shipped(STARTING_WEIGHTS)))
        self._set_weights(networks, {"networks": 1.0})
        self._whitening, self._least_share = whitening or _shipped(WHITENING), least_share

    def predict_one(self, context: Context, query: Query) -> Prediction:
        """Forecast the places, the chance of exploring, the zone and the time of leaving."""
        history, crowd = packed_tables(context)
        start_ms, left_ms, side_m = query.start_ms, history.left_ms, context.zone_m
        moment = AT_GIVEN_TIME if start_ms else AT_DEPARTURE if left_ms else AT_ARRIVAL
        may_explore = history.exploration_ratio > context.explore_threshold
        p_explore, rows, chances, (lat, lon, p_zone), (p10, p50, p90) = inference.forecast(
            self._weights,
            history.places.rows,
            history.visits.rows,
            crowd.tables_from(history.key),
            purpose.rhythm_of(history, start_ms or left_ms or history.since_ms),
            (moment, start_ms, side_m, query.n_places, may_explore),
        )
        candidates = [row if row >= 0 else crowd.spots[~row] for row in rows.tolist()]
        leave_ms = None
        if moment == AT_ARRIVAL:
            leave_ms = history.known_ms + p10, history.known_ms + p50, history.known_ms + p90
        elif left_ms:
            leave_ms = left_ms, left_ms, left_ms
        return Prediction(
            list(zip(candidates, chances.tolist(), strict=True)),
            may_explore and (p_explore >= EXPLORE_FROM or _leads_with_new(candidates, history)),
            max(round_down(p_explore), 0.0001),
            Zone(lat, lon, side_m, p_zone),
            leave_ms,
        )

    def learn_one(self, context: Context, arrival: Arrival) -> None:
        """Take a step of gradient descent in each network and in the regression, if it is due."""
        history, crowd = packed_tables(context)
        is_sampled = self._is_sampled(history)
        is_discovery = arrival.explored and crowd.is_public(arrival.key)
        if not (is_sampled or is_discovery) or _is_flooding(history, arrival):
            return
        target = history.rows.get(arrival.place, -1), arrival.key, arrival.explored
        inference.learn(
            self._weights,
            self._whitening,
            history.places.rows,
            history.visits.rows,
            crowd.tables_from(history.key),
            purpose.rhythm_of(history, history.left_ms or history.since_ms),
            TrueMove(*target, arrival.lat, arrival.lon, arrival.since_ms, is_sampled, is_discovery),
            context.zone_m,
        )

    def dump(self) -> bytes:
        """Return each network's weights as little-endian floats, and the regression's by name."""
        *networks, regression = self._weights
        named = dict(zip(purpose.INPUTS, regression.tolist(), strict=True))
        return msgspec.msgpack.encode(([network.data for network in networks], named))

    def load(self, data: bytes, version: int) -> None:
        """Replace all weights with those that `dump` returned."""
        networks, regression = _decode_state(data)
        if version != self.state_version:
            raise ValueError(f"the stored weights of version {version} are for other features")
        self._set_weights(Networks(*restored(networks, _shipped(STARTING_WEIGHTS))), regression)

    def _set_weights(self, networks: Networks, regression: dict[str, float]) -> None:
        self._weights = (
            *networks,
            np.array([regression.get(name, 0.0) for name in purpose.INPUTS]),
        )

    def _is_sampled(self, history: History) -> bool:
        """Tell whether to learn from a user's next move, by the count of their visits."""
        share = max(SETTLED_STEPS / (steps_of(self._weights[0]) + 1), self._least_share)
        # Each user starts counting elsewhere, or nobody's first move would ever be learned.
        start: int = history.visits.rows["since_ms"].item(0) // SECOND_MS
        return (start + history.n_visits) * GOLDEN_RATIO % 1 < share


def _shipped(name: str) -> Networks:
    return Networks(**shipped(__package__, name))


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
