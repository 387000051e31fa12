"""This module generates reproducible traces of the simulated city, as phones would record them."""

import math
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate, pairwise

import numpy as np
import polars as pl

from roamcast.models.geo import grid
from roamcast.models.tables import Array
from roamcast.models.units import SECOND_MS
from roamcast.simulation import roads
from roamcast.simulation.city import City, Person, Stay
from roamcast.simulation.roads import DAY_S

LAT, LON, UTC_OFFSET_MIN = 45.764, 4.8357, 60
START_MS = int(datetime.fromisoformat("2024-01-01T00:00:00+01:00").timestamp()) * SECOND_MS
VENUES = 2000
POOR_FIXES, SPIKES = 0.003, 0.0002  # The fractions of fixes that are inaccurate, or far off.

# A life is a user's name, their stays, and the random generator for the noise in their fixes.
Life = tuple[str, list[Stay], np.random.Generator]


def lives(users: int, days: int, seed: int) -> Iterator[Life]:
    """Yield the simulated life of each of `users` people, over `days` days.

    With the same seed, adding users or days does not change the earlier ones.
    """
    city = City(np.random.default_rng([seed, 0]), VENUES)
    for i in range(1, users + 1):
        name = f"user-{i}"
        stays = Person(name, city, np.random.default_rng([seed, i])).live(days)
        yield name, stays, np.random.default_rng([seed, i, 1])


def stays_of(life: Life) -> pl.DataFrame:
    """Return a person's true stays as an event table, each with its place, category and end."""
    name, stays, _ = life
    spots, since_s, until_s = zip(*stays, strict=True)
    place, category, east_m, north_m = zip(*spots, strict=True)
    return _events(name, np.array(since_s), np.array(east_m), np.array(north_m)).with_columns(
        place=pl.Series(place), category=pl.Series(category), until=epoch_ms(np.array(until_s))
    )


def fixes_of(life: Life, interval_s: float, start_s: float = 0, end_s: float = 0) -> pl.DataFrame:
    """Return an event table of noisy fixes, one every `interval_s`, at and between the stays.

    `start_s` and `end_s` count from the start of the simulation. An `end_s` of 0 means the end of
    the last whole day. Each call advances the life's random generator, so it gives other fixes.
    """
    _, stays, rng = life
    times_s = np.arange(start_s + rng.uniform(0, interval_s), end_s or end_of(life), interval_s)
    edges_s = np.array([(stay.since_s, stay.until_s) for stay in stays]).ravel()
    categories = pl.Series([c for stay in stays for c in (None, stay.spot.category)] + [None])
    return fixes_at(life, times_s).with_columns(
        category=categories.gather(edges_s.searchsorted(times_s))
    )


def fixes_at(life: Life, times_s: Array, noise_m: float | None = None) -> pl.DataFrame:
    """Return an event table of noisy fixes at the given times in the simulation.

    They are a phone's, which state their accuracy and are now and then far off. With `noise_m`
    they state none, and err by that standard deviation both to the east and to the north.
    """
    name, stays, rng = life
    n, true_m = len(times_s), positions_at(stays, times_s)
    if noise_m is not None:
        return _events(name, times_s, *(m + rng.normal(0, noise_m, n) for m in true_m))
    accuracy_m = np.where(rng.random(n) < POOR_FIXES, 600, 14) * rng.lognormal(0, 0.4, n)
    error_m = np.where(rng.random(n) < SPIKES, 2000, accuracy_m / 1.5)
    east, north = (m + rng.normal(0, error_m) for m in true_m)
    return _events(name, times_s, east, north).with_columns(accuracy_m=accuracy_m.round())


def positions_at(stays: list[Stay], times_s: Array) -> list[Array]:
    """Return how far east and how far north of the city's centre a person is at each time."""
    route = []
    for (spot, since_s, until_s), following in zip(stays, [*stays[1:], stays[-1]], strict=True):
        route += [(since_s, spot.east_m, spot.north_m), (until_s, spot.east_m, spot.north_m)]
        corners = roads.route(spot, following.spot, until_s)
        *along_m, way_m = accumulate(math.dist(*leg) for leg in pairwise(corners))
        for gone_m, corner in zip(along_m, corners[1:], strict=False) if way_m else ():
            route.append((until_s + (following.since_s - until_s) * gone_m / way_m, *corner))
    route_s, *route_m = np.array(route).T
    return [np.interp(times_s, route_s, m) for m in route_m]


def end_of(life: Life) -> float:
    """Return the end of a life's last whole day, in seconds from the start of the simulation."""
    _, stays, _ = life
    return stays[-1].until_s // DAY_S * DAY_S


def epoch_ms(times_s: Array) -> Array:
    """Convert times in the simulation to epoch milliseconds, dropping fractions of a second."""
    return START_MS + times_s.astype(np.int64) * SECOND_MS


def _events(name: str, times_s: Array, east_m: Array, north_m: Array) -> pl.DataFrame:
    """Return one user's event table, given positions in metres from the centre of the city."""
    lat = LAT + north_m / grid.M_PER_DEGREE
    lon = LON + east_m / grid.M_PER_DEGREE / grid.shrink_at(LAT)
    return pl.DataFrame(
        {
            "user": pl.repeat(name, len(times_s), eager=True),
            "time": epoch_ms(times_s),
            "lat": lat.round(6),
            "lon": lon.round(6),
            "utc_offset_min": np.full(len(times_s), UTC_OFFSET_MIN),
        }
    )
