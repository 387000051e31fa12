"""Squares that might hold an exploration: each starts at a likely point, and slides uphill."""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    QUICKLY,
    STEADILY,
    Situation,
    offset_m,
    set_moment_features,
    share,
)
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.jit import f32, i64, jit_fastmath, jit_inline
from roamcast.models.tables import Array

STARTS = 4
# The weights that points carry, one row each.
_EAST, _NORTH, _PULL, _EXPLORED, _FRESH, _NEARBY, _VISITED, _RECENT, _CROWD, _PLACES = range(10)
ZONE_FEATURES = feature_dtype("""
    explored fresh nearby visited recent crowd places off_centre holds_here short_steps
    like_steps side here_known just_explored explorations departed given waited
""")


@jit_inline
def holds(east_m: float, north_m: float, side_m: int) -> bool:
    """Whether a point so far from the centre of a square is in it."""
    return max(abs(east_m), abs(north_m)) <= f32(0.5 * side_m)


@jit_fastmath
def options(
    visits: Array, crowd: CrowdTables, now: Situation, discoveries: Array, p: Array, side_m: int
) -> tuple[Array, Array]:
    """Centres, east and north of here, and a ZONE for each."""
    n, n_own = len(visits), len(now.east_m)
    points = np.zeros((10, n_own + len(discoveries)), np.float32)
    east_m, north_m, pull = points[_EAST], points[_NORTH], points[_PULL]
    for i in range(n_own):
        east_m[i], north_m[i], points[_PLACES, i] = now.east_m[i], now.north_m[i], 1
    for i, row in enumerate(discoveries):
        place = crowd.places[row]
        east_m[n_own + i], north_m[n_own + i] = offset_m(now, place.lat, place.lon)
        points[_CROWD, n_own + i] = p[i]
    steps = short = like_steps = like_short = f32(0)
    for i in range(n):
        like = now.past[i]
        if like.place < 0:
            continue
        points[_VISITED, like.place] += STEADILY[n - 1 - i]
        points[_RECENT, like.place] += QUICKLY[n - 1 - i]
        if visits[i].explored and like.origin >= 0:
            points[_EXPLORED, like.place] += like.weight
            points[_FRESH, like.place] += STEADILY[n - 1 - i]
            points[_NEARBY, like.place] += like.near
            east, north = east_m[like.place], north_m[like.place]
            is_short = holds(east - east_m[like.origin], north - north_m[like.origin], side_m)
            steps, like_steps = steps + like.wait, like_steps + like.near
            short, like_short = short + like.wait * is_short, like_short + like.near * is_short
    totals = np.empty(10, np.float32)
    for weight in range(_EXPLORED, _PLACES):
        totals[weight] = points[weight].sum()
    for j in range(len(pull)):
        pull[j] = (
            0.3 * points[_EXPLORED, j] / (totals[_EXPLORED] + 1)
            + 0.3 * points[_NEARBY, j] / (totals[_NEARBY] + 1)
            + 0.2 * points[_VISITED, j] / totals[_VISITED]
            + points[_CROWD, j]
        )
    pull[now.here] += 0.3 * (short + 0.5) / (steps + 1)

    centres = _centres(east_m, north_m, pull, now.here, side_m)
    described = np.zeros(len(centres), ZONE_FEATURES)
    inside = np.empty(len(pull), np.float32)
    for i in range(len(centres)):
        option, east, north = described[i], centres[i, 0], centres[i, 1]
        for j in range(len(pull)):
            inside[j] = holds(east_m[j] - east, north_m[j] - north, side_m)
        option.explored = share(_sum(inside, points[_EXPLORED]), totals[_EXPLORED])
        option.fresh = share(_sum(inside, points[_FRESH]), totals[_FRESH])
        option.nearby = share(_sum(inside, points[_NEARBY]), totals[_NEARBY])
        option.visited = share(_sum(inside, points[_VISITED]), totals[_VISITED])
        option.recent = share(_sum(inside, points[_RECENT]), totals[_RECENT])
        option.crowd = 300 * _sum(inside, points[_CROWD])
        option.places = _sum(inside, points[_PLACES])
        option.off_centre = 8 * max(abs(east), abs(north)) / side_m
        option.holds_here = 15 * inside[now.here]
        option.short_steps, option.like_steps = share(short, steps), share(like_short, like_steps)
        option.side, option.here_known = side_m / 500, now.totals[0].here
        option.just_explored, option.explorations = 7 * visits[-1].explored, totals[_EXPLORED]
        set_moment_features(option, now)
    return centres, described


@jit_fastmath
def _centres(east_m: Array, north_m: Array, pull: Array, here: int, side_m: int) -> Array:
    """Here; here after a mean shift; and the same from the heaviest points not yet covered."""
    centres = np.zeros((1 + STARTS, 2), np.float32)
    uncovered = pull.copy()
    start = here
    for i in range(1, len(centres)):
        east, north = east_m[start], north_m[start]
        for reach in (1.5, 1.0):
            total = to_east = to_north = f32(0)
            window_m = int(reach * side_m)
            for j in range(len(pull)):
                weight = pull[j] * f32(holds(east_m[j] - east, north_m[j] - north, window_m))
                total += weight
                to_east += weight * (east_m[j] - east)
                to_north += weight * (north_m[j] - north)
            if total:
                east, north = east + to_east / total, north + to_north / total
        centres[i, 0], centres[i, 1] = east, north
        for j in range(len(pull)):
            uncovered[j] *= f32(not holds(east_m[j] - east, north_m[j] - north, side_m))
        start = i64(uncovered.argmax())
        if not uncovered[start]:
            return centres[: i + 1]
    return centres


@jit_inline
def _sum(inside: Array, weights: Array) -> float:
    total = f32(0)
    for j in range(len(inside)):
        total += inside[j] * weights[j]
    return total
