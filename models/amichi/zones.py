"""The two predictors of an exploration's zone, from section 4.2.1 of Amichi et al. (2021).

The count of moves between two zones is the sum of the counts between the places in them. So one
table of moves serves every zone size, and the size can change without touching what is stored.
"""

from functools import lru_cache

import numpy as np

from roamcast.models.amichi.markov import by_count_then_recency
from roamcast.models.base import Zone, round_down
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.geo import grid
from roamcast.models.history.history import History
from roamcast.models.jit import jit, jit_inline
from roamcast.models.tables import Array, Row

_centre_of = lru_cache(maxsize=1 << 14)(grid.centre_of)


def personal_zone(history: History, crowd: Crowd, side_m: int) -> Zone:
    """Return the zone that the user has most often moved to from their current zone.

    If they have made no move from it, return the current zone with no probability.
    """
    cell, p = _personal(history.places.rows, history.chain.rows, history.here, side_m)
    return _zone(cell, side_m, p if p >= 0 else None)


def joint_zone(history: History, crowd: Crowd, side_m: int) -> Zone:
    """Return the zone that all users have most often explored from the current place.

    A zone is passed over unless it holds a public place or one of the user's own. If no zone is
    left, return the `personal_zone`.
    """
    moves = crowd.moves_from(history.key)
    cells, counts = _explored_zones(crowd.places.rows, moves, side_m)
    for count, cell in sorted(zip((-counts).tolist(), cells.tolist(), strict=True)):
        if crowd.may_name_zone(side_m, cell) or _holds_any(history.places.rows, side_m, cell):
            return _zone(cell, side_m, round_down(-count / int(counts.sum())))
    return personal_zone(history, crowd, side_m)


def _zone(cell: int, side_m: int, p: float | None) -> Zone:
    lat, lon = _centre_of(cell, side_m)
    return Zone(lat, lon, side_m, p)


@jit_inline
def _zone_of(place: Row, side_m: int) -> int:
    return grid.cell_of(place.lat, place.lon, side_m)


@jit
def _holds_any(places: Array, side_m: int, cell: int) -> bool:
    """Tell whether any of the places lies in a cell."""
    for place in places:  # noqa: SIM110 (Numba has no generators)
        if _zone_of(place, side_m) == cell:
            return True
    return False


@jit
def _slot(cells: Array, n: int, cell: int) -> int:
    """Return the index of `cell` among the first `n` cells, or else add it at index `n`."""
    cells[n] = cell
    slot = 0
    while cells[slot] != cell:
        slot += 1
    return slot


@jit
def _personal(places: Array, chain: Array, here: int, side_m: int) -> tuple[int, float]:
    """Return the cell that most often followed the current one, and its share or else -1."""
    current, is_in_current = _zone_of(places[here], side_m), np.empty(len(places), np.bool_)
    for i in range(len(places)):
        same_row = abs(places[i].lat - places[here].lat) * grid.M_PER_DEGREE <= 1.01 * side_m
        is_in_current[i] = same_row and _zone_of(places[i], side_m) == current
    cells = np.empty(len(places) + 1, np.int64)
    counts = np.zeros(len(places), np.int64)
    lasts = np.zeros(len(places), np.int64)
    n = total = 0
    best, best_count, best_score = current, 0, 0.0
    for transition in chain:
        if is_in_current[transition.origin]:
            slot = _slot(cells, n, _zone_of(places[transition.target], side_m))
            n = max(n, slot + 1)
            total += transition.count
            counts[slot] += transition.count
            lasts[slot] = max(lasts[slot], transition.last)
            score = by_count_then_recency(counts[slot], lasts[slot])
            if score > best_score:
                best, best_count, best_score = cells[slot], counts[slot], score
    return best, round_down(best_count / total) if total else -1.0


@jit
def _explored_zones(places: Array, moves: Array, side_m: int) -> tuple[Array, Array]:
    """Return the cells in which these moves explored, and the number of explorations in each."""
    cells = np.empty(len(moves) + 1, np.int64)
    counts = np.zeros(len(moves), np.int64)
    n = 0
    for move in moves:
        if move.explorations:
            place = places[move.target]
            slot = _slot(cells, n, _zone_of(place, side_m))
            n = max(n, slot + 1)
            counts[slot] += move.explorations
    return cells[:n], counts[:n]
