"""This module reports a simulated life as real phones and vehicle trackers would."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from roamcast.models.geo.grid import EARTH_RADIUS_M
from roamcast.models.tables import Array
from roamcast.models.units import SECOND_MS
from roamcast.simulation.names import Device
from roamcast.simulation.roads import DAY_S, HOUR_S
from roamcast.simulation.simulate import Life, end_of, epoch_ms, fixes_at, fixes_of, positions_at

WARM_UP_S = 120  # A vehicle's tracker takes this long to find its position after starting.
NOISE_M = 80
LONG_TRIP_S, TUNNEL_CHANCE = 600, 1 / 3  # A trip that is longer has this chance of a tunnel.
SHORTEST_TUNNEL_S, LONGEST_TUNNEL_S = 5 * 60, 25 * 60
OPEN_ROAD_S = 60  # A tunnel lies at least this far from either end of its trip.


def reports_of(life: Life, device: Device, interval_s: float | None = None) -> pl.DataFrame:
    """Return the event table that a device reports of a life, in time order.

    `interval_s` is how often the device takes a fix, reported or not, and by default is the
    device's own. Each call advances the life's random generator, so it gives other fixes.
    """
    behaviour = DEVICES[device]
    rows = behaviour.fixes(life, interval_s or behaviour.interval_s)
    return _with_pings(rows, behaviour.ping_s, end_of(life)) if behaviour.ping_s else rows


def daily_rows(device: Device, interval_s: float | None = None) -> float:
    """Return a rough estimate of the rows that a device reports of one person in a day."""
    behaviour = DEVICES[device]
    pings = DAY_S / behaviour.ping_s if behaviour.ping_s else 0
    return behaviour.awake_s / (interval_s or behaviour.interval_s) + pings


def thinned(rows: pl.DataFrame, step_m: float) -> pl.DataFrame:
    """Keep each user's first event, and then each that is `step_m` from the last one kept.

    This shows a real trace, given in time order, as a phone that reports by distance would.
    """
    kept = np.zeros(len(rows), bool)
    for own in rows.select("user", "lat", "lon").with_row_index().partition_by("user"):
        lat, lon = np.radians(own["lat"].to_numpy()), np.radians(own["lon"].to_numpy())
        # Points in space need no care at the poles or the antimeridian.
        axes = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
        kept[own["index"].to_numpy()[_spaced([EARTH_RADIUS_M * a for a in axes], step_m)]] = True
    return rows.filter(kept)


def _spaced(axes_m: list[Array], step_m: float) -> list[int]:
    """Return the index of the first point, and of each that is `step_m` from the last returned."""
    kept, last = [], None
    for i, point in enumerate(zip(*(axis.tolist() for axis in axes_m), strict=True)):
        if last is None or math.dist(last, point) >= step_m:
            kept.append(i)
            last = point
    return kept


def _trips(life: Life) -> list[tuple[float, float]]:
    """Return the times at which each trip starts and ends."""
    _, stays, _ = life
    return [(left.until_s, reached.since_s) for left, reached in pairwise(stays)]


def _under_way(life: Life, interval_s: float, delay_s: float = 0) -> Array:
    """Return a time for every `interval_s` of each trip, from `delay_s` after its start."""
    each = (np.arange(start_s + delay_s, end_s, interval_s) for start_s, end_s in _trips(life))
    times_s = np.concatenate([np.empty(0), *each])
    return times_s[times_s < end_of(life)]


def _by_distance(step_m: float, life: Life, interval_s: float) -> pl.DataFrame:
    """Report once on being switched on, and then after each `step_m` as the crow flies."""
    _, stays, _ = life
    times_s = np.append(0, _under_way(life, interval_s))
    # The true positions decide, because a phone at rest stops looking and so sees no noise.
    return fixes_at(life, times_s[_spaced(positions_at(stays, times_s), step_m)])


def _while_driving(life: Life, interval_s: float) -> pl.DataFrame:
    return fixes_at(life, _under_way(life, interval_s, WARM_UP_S))


def _around_the_clock(life: Life, interval_s: float) -> Array:
    _, _, rng = life
    return np.arange(rng.uniform(0, interval_s), end_of(life), interval_s)


def _noisy(life: Life, interval_s: float) -> pl.DataFrame:
    return fixes_at(life, _around_the_clock(life, interval_s), NOISE_M)


def _through_tunnels(life: Life, interval_s: float) -> pl.DataFrame:
    """Report steadily, but for a stretch of some long trips in which the person travels on."""
    _, _, rng = life
    times_s, edges_s = _around_the_clock(life, interval_s), []
    for start_s, end_s in _trips(life):
        if end_s - start_s > LONG_TRIP_S and rng.random() < TUNNEL_CHANCE:
            room_s = end_s - start_s - 2 * OPEN_ROAD_S
            lost_s = rng.uniform(SHORTEST_TUNNEL_S, min(LONGEST_TUNNEL_S, room_s))
            enter_s = start_s + OPEN_ROAD_S + rng.uniform(0, room_s - lost_s)
            edges_s += [enter_s, enter_s + lost_s]
    return fixes_at(life, times_s[np.searchsorted(edges_s, times_s) % 2 == 0])


def _with_pings(rows: pl.DataFrame, ping_s: int, end_s: float) -> pl.DataFrame:
    """Repeat each row with a later time after every `ping_s`, until the next row or `end_s`."""
    following_ms = pl.col("time").shift(-1, fill_value=int(epoch_ms(np.array(end_s))))
    times_ms = pl.int_ranges("time", following_ms, ping_s * SECOND_MS)
    return rows.with_columns(time=times_ms).explode("time").drop_nulls("time")


class _Behaviour(NamedTuple):
    """How a device reports."""

    fixes: Callable[[Life, float], pl.DataFrame]
    interval_s: float
    awake_s: float = DAY_S  # Roughly how much of a day it takes fixes for.
    ping_s: int = 0  # It repeats its last position after this much silence, or never if 0.


DEVICES: dict[Device, _Behaviour] = {
    "steady": _Behaviour(fixes_of, 60),
    "owntracks-ios": _Behaviour(partial(_by_distance, 500), 3, HOUR_S),
    "owntracks-android": _Behaviour(partial(_by_distance, 500), 3, HOUR_S, ping_s=15 * 60),
    "traccar-client": _Behaviour(partial(_by_distance, 75), 3, HOUR_S),
    "ignition": _Behaviour(_while_driving, 30, HOUR_S),
    "ignition-heartbeat": _Behaviour(_while_driving, 30, HOUR_S, ping_s=5 * 60),
    "noisy": _Behaviour(_noisy, 300),
    "tunnels": _Behaviour(_through_tunnels, 60),
}
