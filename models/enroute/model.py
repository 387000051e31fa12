"""The part of `adaptive` that forecasts on the way: three small networks that all users share."""

from itertools import batched
from typing import NamedTuple

import msgspec
import numpy as np

from roamcast.models.adaptive.network import GOLDEN_RATIO, restored, shipped
from roamcast.models.base import Model, Zone
from roamcast.models.context import Context, packed_tables
from roamcast.models.enroute import inference
from roamcast.models.enroute.eta import QUANTILES
from roamcast.models.enroute.inference import Networks
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import History

STARTING_WEIGHTS = "start.npz"
# A trip is learned at this many of its waypoints, so that a long one counts for no more.
LEARNED_WAYPOINTS = 4
# The waypoints of the dwell at a trip's end are many and easy, and would crowd the others out. So
# only this share of trips are learned at one of them.
DWELL_SHARE = 1 / 4


class TripEnd(NamedTuple):
    """Says where a trip will end, and when."""

    p_explore: float
    # The row of each likely place, its probability, and the `QUANTILES` of the time left in ms.
    places: list[tuple[int, float, tuple[int, ...]]]
    zone: Zone


class EnrouteModel(Model):
    """Forecasts the end of a trip from the path so far, and learns from each trip that ends.

    It reads only the user's own history, and its features are distances, times and counts. So
    neither a forecast nor the shared weights can show one user's places or routes to another.
    """

    name = "adaptive/enroute"  # No class has such a name, so no other model's state has either.
    # When a feature is added, removed or rescaled, raise this and convert old weights in `load`.
    state_version = 1
    uses_crowd = False

    def __init__(self, networks: Networks | None = None) -> None:
        """Start from `networks`, which it trains in place, or else from the shipped weights."""
        self._weights = tuple(networks or map(np.copy, _starting_weights()))
        # These matrices leave the gradients as they are, also once the networks have settled.
        self._whitening = Networks(
            *(np.eye(kind.itemsize // 4, dtype=np.float32) for kind in inference.OPTIONS)
        )

    def predict_end(self, history: History, side_m: int) -> TripEnd:
        """Forecast at the latest waypoint of a history that `is_on_the_way`."""
        tables = history.places.rows, history.visits.rows, history.route.rows
        p_explore, rows, chances, left_ms, (lat, lon, p_zone) = inference.forecast(
            self._weights, *tables, side_m
        )
        times_ms = batched(left_ms.tolist(), len(QUANTILES), strict=True)
        places = list(zip(rows.tolist(), chances.tolist(), times_ms, strict=True))
        return TripEnd(p_explore, places, Zone(lat, lon, side_m, p_zone))

    def learn_one(self, context: Context, arrival: Arrival) -> None:
        """Learn from the trip that ends with this arrival. The history must show one."""
        history, _ = packed_tables(context)
        route = history.route.rows
        first, arrived = (
            route["time_ms"].searchsorted([history.trip_start_ms, arrival.since_ms]).tolist()
        )
        phase = history.n_visits * GOLDEN_RATIO % 1
        chosen = _spread(range(first, arrived), LEARNED_WAYPOINTS, phase)
        if phase < DWELL_SHARE:
            chosen += _spread(range(max(first, arrived), len(route)), 1, phase / DWELL_SHARE)
        row = history.rows.get(arrival.place, -1)
        end = row, arrival.explored, arrival.lat, arrival.lon, arrival.since_ms
        for at in chosen:
            tables = history.places.rows, history.visits.rows, route[: at + 1]
            inference.learn(self._weights, self._whitening, *tables, context.zone_m, end)

    def dump(self) -> bytes:
        """Return each network's weights as little-endian floats."""
        return msgspec.msgpack.encode([network.data for network in self._weights])

    def load(self, data: bytes, version: int) -> None:
        """Replace all weights with those that `dump` returned."""
        self._weights = restored(
            msgspec.msgpack.decode(data, type=list[bytearray]), _starting_weights()
        )


def _spread(rows: range, n: int, phase: float) -> list[int]:
    """Return up to `n` rows at even steps. `phase`, from 0 to 1, says where the first one lies."""
    return sorted({rows[int((i + phase) * len(rows) / n)] for i in range(n)}) if rows else []


def _starting_weights() -> Networks:
    return Networks(**shipped(__package__, STARTING_WEIGHTS))
