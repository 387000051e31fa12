"""The part of `adaptive` that forecasts on the way: three small networks that all users share."""

from itertools import batched
from typing import NamedTuple

from roamcast.models.adaptive.network import GOLDEN_RATIO
from roamcast.models.adaptive.shared import SharedNetworks
from roamcast.models.base import Zone
from roamcast.models.context import Context, packed_tables
from roamcast.models.enroute import inference
from roamcast.models.enroute.eta import QUANTILES
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import History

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


class EnrouteModel(SharedNetworks):
    """Forecasts the end of a trip from the path so far, and learns from each trip that ends."""

    name = "adaptive/enroute"
    # When a feature is added, removed or rescaled, raise this and convert old weights in `load`.
    state_version = 1
    package, networks = __package__, inference.Networks

    def predict_end(self, history: History, side_m: int) -> TripEnd:
        """Forecast at the latest waypoint of a history that `is_on_the_way`."""
        tables = history.places.rows, history.visits.rows, history.route.rows
        p_explore, rows, chances, left_ms, (lat, lon, p_zone) = inference.forecast(
            self.weights, *tables, side_m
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
            inference.learn(self.weights, self.whitening, *tables, context.zone_m, end)


def _spread(rows: range, n: int, phase: float) -> list[int]:
    """Return up to `n` rows at even steps. `phase`, from 0 to 1, says where the first one lies."""
    return sorted({rows[int((i + phase) * len(rows) / n)] for i in range(n)}) if rows else []
