"""The options of the zone network: squares that might hold the user's next exploration.

One square is centred on the current place. Each of the others starts at a likely point, and is
shifted towards where the likely points around it are densest. `situation.py` explains the words
that the definitions of the features use. An "origin's square" is a square of the same size that
is centred on the place where a move began.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype, sigmoid
from roamcast.models.adaptive.situation import (
    MOMENT_FEATURES,
    QUICKLY,
    STEADILY,
    Situation,
    offset_m,
    set_moment_features,
    share,
)
from roamcast.models.base import round_down
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.geo import grid
from roamcast.models.jit import f32, jit_inline, jit_inner
from roamcast.models.tables import Array, argmax

STARTS = 4  # The most squares that are shifted, besides the one that stays centred here.
# The rows of the array `points`, which has a column for each of the user's places and each of the
# crowd's candidates. They hold its offset from here, how strongly it draws a square towards it,
# and what it adds to each of the first seven features of a square that holds it.
_EAST, _NORTH, _PULL, _EXPLORED, _FRESH, _NEARBY, _VISITED, _RECENT, _CROWD, _PLACES = range(10)
ZONE_FEATURES = feature_dtype(
    explored="Per cent of the user's explorations that ended in the square.",
    fresh="The same percentage as `explored`, with a half-life of 25 visits.",
    nearby="Per cent of the explorations from near here that ended in the square.",
    visited="Per cent of the visits that were in the square, with a half-life of 25 visits.",
    recent="The same percentage as `visited`, with a half-life of 5 visits.",
    crowd="Probability that the discoveries network gives to places in the square, times 300.",
    places="Number of the user's own places in the square.",
    off_centre="The centre's larger offset from here, east or north, in eighths of a side.",
    holds_here="15 if the current place is in the square.",
    short_steps="Per cent of explorations after a similar wait that kept to their origin's square.",
    like_steps="Per cent of explorations from near here that kept to their origin's square.",
    side="Side of the square, in units of 500 m.",
    here_known="The user's moves from here, as a weighted count.",
    just_explored="7 if the current visit is an exploration.",
    explorations="The user's explorations, as a weighted count.",
    **MOMENT_FEATURES,
)


@jit_inline
def holds(east_m: float, north_m: float, side_m: int) -> bool:
    """Tell whether a square holds the point at this offset from its centre."""
    return max(abs(east_m), abs(north_m)) <= f32(0.5 * side_m)


@jit_inner
def best_square(
    centres: Array, scores: Array, lat: float, lon: float
) -> tuple[float, float, float]:
    """Return the best square's position and probability. `centres` are offsets from a point."""
    at, shrink = argmax(scores), grid.shrink_at(lat)
    lat = min(max(lat + centres[at, 1] / grid.M_PER_DEGREE, -90.0), 90.0)
    lon = (lon + centres[at, 0] / grid.M_PER_DEGREE / shrink + 180) % 360 - 180
    return round(lat, 6), round(lon, 6), round_down(sigmoid(scores[at]))


@jit_inner
def square_errors(
    centres: Array, scores: Array, east_m: float, north_m: float, side_m: int
) -> Array:
    """Return the gradient of the loss for each square, given where the exploration ended."""
    errors = np.zeros(len(centres), np.float32)
    for i in range(len(centres)):
        hit = holds(east_m - centres[i, 0], north_m - centres[i, 1], side_m)
        errors[i] = sigmoid(scores[i]) - hit
    return errors


@jit_inner
def options(
    visits: Array, crowd: CrowdTables, now: Situation, discoveries: Array, p: Array, side_m: int
) -> tuple[Array, Array]:
    """Return each square's centre, in metres east and north of here, and its `ZONE_FEATURES`.

    `discoveries` holds the crowd's rows of the candidates for an exploration, and `p` holds the
    probability of each.
    """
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
    totals = points @ np.ones(len(pull), np.float32)
    per_explored, per_nearby = f32(0.3 / (totals[_EXPLORED] + 1)), f32(0.3 / (totals[_NEARBY] + 1))
    per_visited = f32(0.2 / totals[_VISITED])
    for j in range(len(pull)):
        pull[j] = (
            per_explored * points[_EXPLORED, j]
            + per_nearby * points[_NEARBY, j]
            + per_visited * points[_VISITED, j]
            + points[_CROWD, j]
        )
    pull[now.here] += 0.3 * (short + 0.5) / (steps + 1)

    centres = _centres(east_m, north_m, pull, now.here, side_m)
    described = np.zeros(len(centres), ZONE_FEATURES)
    inside = np.zeros((len(centres), len(pull)), np.float32)
    for i in range(len(centres)):
        east, north = centres[i, 0], centres[i, 1]
        for j in range(len(pull)):
            inside[i, j] = holds(east_m[j] - east, north_m[j] - north, side_m)
    held = inside @ points.T
    for i in range(len(centres)):
        option, east, north = described[i], centres[i, 0], centres[i, 1]
        option.explored = share(held[i, _EXPLORED], totals[_EXPLORED])
        option.fresh = share(held[i, _FRESH], totals[_FRESH])
        option.nearby = share(held[i, _NEARBY], totals[_NEARBY])
        option.visited = share(held[i, _VISITED], totals[_VISITED])
        option.recent = share(held[i, _RECENT], totals[_RECENT])
        option.crowd, option.places = 300 * held[i, _CROWD], held[i, _PLACES]
        option.off_centre = 8 * max(abs(east), abs(north)) / side_m
        option.holds_here = 15 * inside[i, now.here]
        option.short_steps, option.like_steps = share(short, steps), share(like_short, like_steps)
        option.side, option.here_known = side_m / 500, now.totals[0].here
        option.just_explored, option.explorations = 7 * visits[-1].explored, totals[_EXPLORED]
        set_moment_features(option, now)
    return centres, described


@jit_inner
def _centres(east_m: Array, north_m: Array, pull: Array, here: int, side_m: int) -> Array:
    """Return the centres of the squares, in metres east and north of here.

    The first is here, and the second is here after a mean shift towards the points' `pull`. Each
    further one is shifted in the same way from the strongest point that no shifted square holds.
    """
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
        start = argmax(uncovered)
        if not uncovered[start]:
            return centres[: i + 1]
    return centres
