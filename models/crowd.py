"""What is learned across users. It is all counts, so that the shares of partitions add up."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from roamcast.models import grid
from roamcast.models.arrays import Array, Table, compiled
from roamcast.models.history import History, Visit, category_key, key_of

MIN_VISITORS = 3  # what fewer have visited may be a home, and is never named to others

RETURNS, EXPLORATIONS = 0, 1  # moves, from the key of one place to that of another
ZONE_VISITORS = 2  # distinct users, by the side and cell of a zone
NOWHERE = 0  # the origin of a first visit
Counted: TypeAlias = tuple[int, int, int]  # one of the kinds above, and its two numbers

PLACE = np.dtype([("key", "i8"), ("lat", "f8"), ("lon", "f8"), ("category", "i4")])
MOVE = np.dtype([("target", "i4"), ("returns", "i4"), ("explorations", "i4")])
_NO_MOVES = np.empty(0, MOVE)


class Landmark(NamedTuple):
    """A place as everyone knows it."""

    name: str
    lat: float
    lon: float
    category: int


@dataclass(slots=True)
class Tally:
    """Part of the crowd's tables: a partition's share, or what one batch adds to it."""

    landmarks: dict[int, Landmark] = field(default_factory=dict)
    counts: dict[Counted, int] = field(default_factory=dict)


class Crowd:
    """The sum of all tallies. No answer depends on the order in which they were counted."""

    def __init__(self, min_visitors: int = MIN_VISITORS) -> None:
        self.min_visitors = min_visitors
        self.names: list[str] = []
        self.places = Table(np.empty(0, PLACE))
        self._rows: dict[int, int] = {}
        self._moves: dict[int, Table] = {}
        self._zone_visitors: Counter[tuple[int, int]] = Counter()

    def absorb(self, tally: Tally) -> None:
        """Add what was counted elsewhere, or before a restart."""
        for key, landmark in tally.landmarks.items():
            self._describe(key, landmark)
        for counted, n in tally.counts.items():
            self._count(counted, n)

    def learn(self, history: History, visit: Visit, tally: Tally) -> None:
        """Count the move that a history is about to learn, here and in `tally`."""
        key = key_of(visit.place)
        origin = key_of(history.names[history.here]) if history.n_visits else NOWHERE
        counts = [(EXPLORATIONS if visit.explored else RETURNS, origin, key)]
        if visit.place not in history.rows or key not in self._rows:
            counts += [(ZONE_VISITORS, *zone) for zone in history.new_zones(visit.lat, visit.lon)]
            self._describe(key, tally.landmarks.setdefault(key, _landmark(visit)))
        for counted in counts:
            tally.counts[counted] = tally.counts.get(counted, 0) + 1
            self._count(counted, 1)

    def moves_from(self, key: int) -> Array:
        """Where anyone went next from a place: a row of the paper's EOD matrix, and returns."""
        moves = self._moves.get(key)
        return _NO_MOVES if moves is None else moves.rows

    def may_name_zone(self, side_m: int, cell: int) -> bool:
        return self._zone_visitors[side_m, cell] >= self.min_visitors

    def _describe(self, key: int, landmark: Landmark) -> None:
        if key not in self._rows:
            self._rows[key] = self.places.append((key, *landmark[1:]))
            self.names.append(landmark.name)

    def _count(self, counted: Counted, n: int) -> None:
        kind, a, b = counted
        if kind == ZONE_VISITORS:
            self._zone_visitors[a, b] += n
            return
        moves = self._moves.get(a)
        if moves is None:
            moves = self._moves[a] = Table(_NO_MOVES)
        move = (self._rows[b], n, 0) if kind == RETURNS else (self._rows[b], 0, n)
        if not _recount(moves.rows, *move):
            moves.append(move)


def _landmark(visit: Visit) -> Landmark:
    lat, lon = visit.lat, visit.lon
    if visit.place.startswith(grid.CELL_PREFIX):
        # Others are shown the centre of a cell, not the door that its first visitor used.
        lat, lon = grid.centre_of(grid.cell_of(lat, lon, grid.PLACE_M), grid.PLACE_M)
    return Landmark(visit.place, lat, lon, category_key(visit.category))


@compiled
def _recount(moves: Array, target: int, returns: int, explorations: int) -> bool:
    for move in moves:
        if move.target == target:
            move.returns += returns
            move.explorations += explorations
            return True
    return False
