"""What is learned across users. It is sums and maxima, so that the shares of partitions add up."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from roamcast.models import grid, localtime
from roamcast.models.arrays import Array, Index, Table, compiled, find, inlined, spread
from roamcast.models.history import History, Visit, category_key
from roamcast.models.localtime import DAYPARTS

MIN_VISITORS = 3  # what fewer have visited may be a home, and is never named to others

RETURNS, EXPLORATIONS = 0, 1  # moves, from the key of one place to that of another
ZONE_VISITORS = 2  # distinct users, by the side and cell of a zone
ARRIVALS = 3  # by the key of a place and the part of the day
NOWHERE = 0  # the origin of a first visit
Counted: TypeAlias = tuple[int, int, int]  # one of the kinds above, and its two numbers

LANES = 4  # a public place keeps the latest time in each, and a visit falls in one of them
TILE_SIDES_M = (500, 2000, 8000, 64_000)
TILE_PLACES = 12
MOST_VISITED, NEWEST = 0, 1  # a tile's two lists of public places

_USE = [("visitors", "i4"), ("visits", "i4"), ("arrivals", "i4", DAYPARTS)]
PLACE = np.dtype(
    [
        ("key", "i8"),
        ("lat", "f8"),
        ("lon", "f8"),
        ("latest_ms", "i8", LANES),
        ("category", "i4"),
        *_USE,
    ],
    align=True,
)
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
    latest_ms: dict[tuple[int, int], int] = field(default_factory=dict)  # by place and lane

    def add(self, other: "Tally") -> None:
        self.landmarks = other.landmarks | self.landmarks
        for counted, n in other.counts.items():
            self.counts[counted] = self.counts.get(counted, 0) + n
        for lane, time_ms in other.latest_ms.items():
            self.latest_ms[lane] = max(self.latest_ms.get(lane, 0), time_ms)


class View(NamedTuple):
    """The crowd as compiled code sees it from one place."""

    places: Array
    place_slots: Array
    moves: Array  # from that place
    tiles: Array
    tile_slots: Array
    categories: Array  # by `spread`, like `sequels`: two may share a row, which only blurs them
    sequels: Array  # moves from one category to another
    min_visitors: int


class Crowd:
    """The sum of all tallies, in whatever order they were counted.

    Only where two describe one place differently does order matter: the first is believed.
    """

    def __init__(self, min_visitors: int = MIN_VISITORS) -> None:
        self.min_visitors = min_visitors
        self.spots: list[tuple[str, float, float]] = []  # name, latitude and longitude, by row
        self.places = Table(np.empty(0, PLACE))
        self._rows: dict[int, int] = {}
        self._place_index, self._tile_index = Index(), Index()
        self._moves: dict[int, Table] = {}
        self._zone_visitors: Counter[tuple[int, int]] = Counter()
        self._tiles = Table(np.empty((0, 2, TILE_PLACES), np.int32))
        self._tiles_of: dict[int, Array] = {}  # for each public place
        self._categories = np.zeros(1 << 13, _USE)
        self._sequels = np.zeros(1 << 18, np.int32)

    def absorb(self, tally: Tally) -> None:
        """Add what was counted elsewhere, or before a restart."""
        for key, landmark in tally.landmarks.items():
            self._describe(key, landmark)
        for counted, n in tally.counts.items():
            self._count(counted, n)
        for (key, lane), time_ms in tally.latest_ms.items():
            self._note_visit(key, lane, time_ms)

    def learn(self, history: History, visit: Visit, tally: Tally) -> None:
        """Count the move that a history is about to learn, here and in `tally`."""
        key, origin = visit.key, history.key if history.n_visits else NOWHERE
        counts = [
            (EXPLORATIONS if visit.explored else RETURNS, origin, key),
            (ARRIVALS, key, localtime.daypart(visit.since_ms, visit.utc_offset_min)),
        ]
        if visit.place not in history.rows or key not in self._rows:
            counts += [(ZONE_VISITORS, *zone) for zone in history.new_zones(visit.lat, visit.lon)]
            self._describe(key, tally.landmarks.setdefault(key, _landmark(visit)))
        for counted in counts:
            tally.counts[counted] = tally.counts.get(counted, 0) + 1
            self._count(counted, 1)
        if visit.explored and self._rows[key] in self._tiles_of:
            lane = history.n_visits % LANES
            tally.latest_ms[key, lane] = max(tally.latest_ms.get((key, lane), 0), visit.since_ms)
            self._note_visit(key, lane, visit.since_ms)

    def moves_from(self, key: int) -> Array:
        """Where anyone went next from a place: a row of the paper's EOD matrix, and returns."""
        moves = self._moves.get(key)
        return _NO_MOVES if moves is None else moves.rows

    def view_from(self, key: int) -> View:
        return View(
            self.places.rows,
            self._place_index.slots,
            self.moves_from(key),
            self._tiles.rows,
            self._tile_index.slots,
            self._categories,
            self._sequels,
            self.min_visitors,
        )

    def may_name_zone(self, side_m: int, cell: int) -> bool:
        return self._zone_visitors[side_m, cell] >= self.min_visitors

    def _describe(self, key: int, landmark: Landmark) -> None:
        if key not in self._rows:
            name, lat, lon, category = landmark
            row = self._rows[key] = self.places.append((key, lat, lon, 0, category, 0, 0, 0))
            self._place_index.add(key, row)
            self.spots.append((name, lat, lon))

    def _count(self, counted: Counted, n: int) -> None:
        kind, a, b = counted
        places = self.places.rows
        if kind == ZONE_VISITORS:
            self._zone_visitors[a, b] += n
        elif kind == ARRIVALS:
            _count_arrivals(places, self._categories, self._rows[a], b, n)
        else:
            moves = self._moves.get(a)
            if moves is None:
                moves = self._moves[a] = Table(_NO_MOVES)
            row = self._rows[b]
            move = (row, n, 0) if kind == RETURNS else (row, 0, n)
            if not _recount(moves.rows, *move):
                moves.append(move)
            origin = self._rows.get(a, -1)
            visitors = _count_move(places, self._categories, self._sequels, origin, *move)
            if kind == EXPLORATIONS and visitors >= self.min_visitors:
                self._list(row)

    def _note_visit(self, key: int, lane: int, time_ms: int) -> None:
        row = self._rows[key]
        if _raise_latest(self.places.rows, row, lane, time_ms) >= self.min_visitors:
            self._list(row)

    def _list(self, row: int) -> None:
        """Give a public place its rank in each tile that holds it."""
        tiles = self._tiles_of.get(row)
        if tiles is None:
            _, lat, lon = self.spots[row]
            keys = [tile_key(lat, lon, side_m) for side_m in TILE_SIDES_M]
            for key in keys:
                if find(self._tile_index.slots, key) < 0:
                    self._tile_index.add(key, self._tiles.append(-1))
            tiles = self._tiles_of[row] = np.array([find(self._tile_index.slots, k) for k in keys])
        _promote(self.places.rows, self._tiles.rows, tiles, row)


@inlined
def tile_key(lat: float, lon: float, side_m: int) -> int:
    return grid.cell_of(lat, lon, side_m) << 16 | side_m


@inlined
def sequel(sequels: Array, category: int, next_category: int) -> int:
    """Where `sequels` counts the moves from one category to another."""
    return spread(category * 0x1000003 + next_category, len(sequels))


def shown_at(place: str, lat: float, lon: float) -> tuple[float, float]:
    """Others are shown the centre of a cell, not the door that its first visitor used."""
    if place.startswith(grid.CELL_PREFIX):
        return grid.centre_of(grid.cell_of(lat, lon, grid.PLACE_M), grid.PLACE_M)
    return lat, lon


def _landmark(visit: Visit) -> Landmark:
    lat, lon = shown_at(visit.place, visit.lat, visit.lon)
    return Landmark(visit.place, lat, lon, category_key(visit.category))


@compiled
def _recount(moves: Array, target: int, returns: int, explorations: int) -> bool:
    for move in moves:
        if move.target == target:
            move.returns += returns
            move.explorations += explorations
            return True
    return False


@compiled
def _count_arrivals(places: Array, categories: Array, row: int, daypart: int, n: int) -> None:
    places[row].arrivals[daypart] += n
    categories[spread(places[row].category, len(categories))].arrivals[daypart] += n


@compiled
def _count_move(
    places: Array,
    categories: Array,
    sequels: Array,
    origin: int,
    target: int,
    returns: int,
    explorations: int,
) -> int:
    """Returns how many users have been to the target: each explored it exactly once."""
    place = places[target]
    category = categories[spread(place.category, len(categories))]
    place.visitors += explorations
    category.visitors += explorations
    place.visits += returns + explorations
    category.visits += returns + explorations
    if origin >= 0:
        sequels[sequel(sequels, places[origin].category, place.category)] += returns + explorations
    return int(place.visitors)


@compiled
def _raise_latest(places: Array, row: int, lane: int, time_ms: int) -> int:
    places[row].latest_ms[lane] = max(places[row].latest_ms[lane], time_ms)
    return int(places[row].visitors)


@inlined
def _standing(places: Array, row: int, by: int) -> tuple[int, int]:
    place = places[row]
    return (place.visitors if by == MOST_VISITED else place.latest_ms.max()), place.key


@compiled
def _promote(places: Array, tiles: Array, holding: Array, row: int) -> None:
    """A standing only ever rises, so each list is the true top whatever came first."""
    for by in (MOST_VISITED, NEWEST):
        standing = _standing(places, row, by)
        for tile in holding:
            listed = tiles[tile, by]
            at = 0
            while at < TILE_PLACES - 1 and listed[at] not in (row, -1):
                at += 1
            if listed[at] not in (row, -1) and _standing(places, listed[at], by) > standing:
                continue
            while at and _standing(places, listed[at - 1], by) < standing:
                listed[at] = listed[at - 1]
                at -= 1
            listed[at] = row
