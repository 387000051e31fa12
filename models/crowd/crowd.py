"""The crowd as models read it: the sum of all partitions' counts, in bounded memory.

To find public places near a point, the globe is cut into grid cells of several sizes, called
tiles. Each tile lists its most visited public places, and those that were explored most recently.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from roamcast.models.crowd.counts import (
    ARRIVALS,
    NOWHERE,
    RETURNS,
    VISITORS,
    ZONE_VISITORS,
    CountKey,
    CrowdCounts,
    CrowdPlace,
    negated_counts,
    of_move,
)
from roamcast.models.geo import grid
from roamcast.models.geo.localtime import DAYPARTS
from roamcast.models.history.history import Arrival, History, PlainSpot, category_key
from roamcast.models.jit import jit, jit_inline
from roamcast.models.tables import Array, Index, Table, bucket, find

# A place is public once this many users have visited it. A place with fewer may be a home, and is
# never named to other users.
MIN_VISITORS = 3
# Past any of these three limits, the crowd is thinned: the less visited half or so is dropped.
MAX_PLACES = 200_000
MAX_ZONES = 200_000
MAX_MOVES = 2_000_000

# A public place keeps the times of up to this many recent explorations, one in each "lane". An
# exploration's lane follows from the user's number of visits, and a lane keeps its latest time.
LANES = 4
TILE_SIDES_M = (500, 2000, 8000, 64_000)
TILE_PLACES = 12  # The length of each of a tile's lists.
MOST_VISITED, NEWEST = 0, 1  # The indices of a tile's two lists of public places.

# How a place or a category is used: its distinct visitors, its visits, and its visits in each part
# of the day. A category's counts are the sums of those of its places.
_USE = [("visitors", "i4"), ("visits", "i4"), ("arrivals", "i4", DAYPARTS)]
CROWD_PLACE = np.dtype(
    [
        ("key", "i8"),  # The `place_key`, which identifies the place across users.
        ("lat", "f8"),  # The position at which the place is shown to other users.
        ("lon", "f8"),
        ("latest_ms", "i8", LANES),  # The time of the latest exploration in each lane.
        ("category", "i4"),  # The `category_key` of the place.
        *_USE,
    ],
    align=True,
)
# The numbers of returns and explorations from one place to the place in row `target`.
MOVE = np.dtype([("target", "i4"), ("returns", "i4"), ("explorations", "i4")])
_NO_MOVES = np.empty(0, MOVE)


class CrowdTables(NamedTuple):
    """Holds the crowd's arrays for compiled code, with the moves from one place only."""

    places: Array  # A `CROWD_PLACE` row for each place.
    place_slots: Array  # The index in which `find` looks up a place's row by its key.
    moves: Array  # A `MOVE` row for each place that has followed the one place.
    tiles: Array  # Each tile's two lists of rows of `places`, padded with -1.
    tile_slots: Array  # The index in which `find` looks up a tile's row by its `tile_key`.
    # The next two are indexed by a hash. Two categories may share a row, which only blurs them.
    categories: Array  # The visitors, visits and arrivals of each category, indexed by `bucket`.
    sequels: Array  # The number of moves from one category to another, indexed by `sequel`.
    min_visitors: int  # The number of visitors that makes a place public.


class Crowd:
    """Sums the counts of all users, in whatever order they arrive.

    The order matters in only two cases. If two sets of counts describe one place differently, the
    first description is kept. And once the crowd has been thinned to fit its limits, a count may be
    too low, though never too high.
    """

    def __init__(self, min_visitors: int = MIN_VISITORS) -> None:
        self.min_visitors = min_visitors
        self._zone_visitors: Counter[tuple[int, int]] = Counter()
        self._categories = np.zeros(1 << 13, _USE)
        self._sequels = np.zeros(1 << 18, np.int32)
        self._hold([], np.empty(0, CROWD_PLACE), {})

    def absorb(self, added: CrowdCounts) -> None:
        """Add counts that were made elsewhere, or before a restart."""
        for key, place in added.places.items():
            self._describe(key, place)
        for count_key, n in added.totals.items():
            self._count(count_key, n)
        for (key, lane), time_ms in added.latest_ms.items():
            if key in self._rows:
                self._note_visit(key, lane, time_ms)
        self._thin()

    def learn(self, history: History, visit: Arrival, added: CrowdCounts) -> None:
        """Count a user's move to `visit`, both in this crowd and in `added`, for storing.

        Call this before the visit is added to `history`.
        """
        self._thin()
        key, origin = visit.key, history.key if history.n_visits else NOWHERE
        counts = of_move(origin, key, visit.explored, visit.since_ms, visit.utc_offset_min)
        if visit.explored:
            counts.append((VISITORS, key, 0))
        if visit.place not in history.rows or key not in self._rows:
            counts += [(ZONE_VISITORS, *zone) for zone in history.new_zones(visit.lat, visit.lon)]
            self._describe(key, added.places.setdefault(key, _crowd_place(visit)))
        for count_key in counts:
            added.totals[count_key] = added.totals.get(count_key, 0) + 1
            self._count(count_key, 1)
        if visit.explored and self._rows[key] in self._tiles_of:
            lane = history.n_visits % LANES
            added.latest_ms[key, lane] = max(added.latest_ms.get((key, lane), 0), visit.since_ms)
            self._note_visit(key, lane, visit.since_ms)

    @contextmanager
    def recounting(self, history: History, added: CrowdCounts) -> Iterator[None]:
        """Follow what the block takes out of a history or moves in it, here and in `added`."""
        counts = Counter(negated_counts(history).totals)
        yield
        counts.subtract(negated_counts(history).totals)
        difference = CrowdCounts(totals={count_key: n for count_key, n in counts.items() if n})
        self.absorb(difference)
        added.add(difference)

    def moves_from(self, key: int) -> Array:
        """Return a `MOVE` row for each place that anyone has gone to next from a place.

        The explorations in them form a row of the EOD matrix of Amichi et al. (2021).
        """
        moves = self._moves.get(key)
        return _NO_MOVES if moves is None else moves.rows

    def tables_from(self, key: int) -> CrowdTables:
        """Return the crowd's arrays for compiled code, with the moves from the place `key`."""
        return CrowdTables(
            self.places.rows,
            self._place_index.slots,
            self.moves_from(key),
            self._tiles.rows,
            self._tile_index.slots,
            self._categories,
            self._sequels,
            self.min_visitors,
        )

    def public_rows_near(self, lat: float, lon: float, radius_m: float) -> Array:
        """Return the rows of the public places within a distance of a point, by scanning all."""
        return _public_rows_near(self.places.rows, self.min_visitors, lat, lon, float(radius_m))

    def may_name_zone(self, side_m: int, cell: int) -> bool:
        """Tell whether enough users have visited a zone for it to be shown to anyone."""
        return self._zone_visitors[side_m, cell] >= self.min_visitors

    def _describe(self, key: int, place: CrowdPlace) -> None:
        """Add a row for a place, unless it has one already."""
        if key not in self._rows:
            name, lat, lon, category = place
            row = self._rows[key] = self.places.append((key, lat, lon, 0, category, 0, 0, 0))
            self._place_index.add(key, row)
            self.spots.append((name, lat, lon))

    def _count(self, count_key: CountKey, n: int) -> None:
        """Add `n`, which may be negative, to one count and to all that is derived from it."""
        kind, a, b = count_key
        places = self.places.rows
        if kind == ZONE_VISITORS:
            self._zone_visitors[a, b] += n
        elif (row := self._rows.get(a if kind in (ARRIVALS, VISITORS) else b)) is None:
            return  # The place has been thinned out or erased.
        elif kind == ARRIVALS:
            _count_arrivals(places, self._categories, row, b, n)
        elif kind == VISITORS:
            if _count_visitors(places, self._categories, row, n) >= self.min_visitors:
                self._list(row)
            elif n < 0:
                self.public_spots.discard(self.spots[row])
        elif (origin := self._rows.get(a)) is not None:
            moves = self._moves.get(a)
            if moves is None:
                moves = self._moves[a] = Table(_NO_MOVES)
            move = (row, n, 0) if kind == RETURNS else (row, 0, n)
            if not _recount(moves.rows, *move) and n > 0:
                moves.append(move)
                self._n_moves += 1
            _count_sequel(places, self._sequels, origin, row, n)

    def _thin(self) -> None:
        """Drop the least visited zones, places and moves, if they have passed their limits."""
        if len(self._zone_visitors) > MAX_ZONES:
            self._zone_visitors = Counter(dict(self._zone_visitors.most_common(MAX_ZONES // 2)))
        if len(self.spots) <= MAX_PLACES and self._n_moves <= MAX_MOVES:
            return
        places = self.places.rows
        order = np.lexsort((places["key"], places["visits"], places["visitors"]))
        kept = order[-MAX_PLACES // 2 :]
        moved_to = np.full(len(places), -1)
        moved_to[kept] = np.arange(len(kept))
        every = np.concatenate([_NO_MOVES, *(table.rows for table in self._moves.values())])
        rare = np.median(_times(every)) if len(every) > MAX_MOVES // 2 else 0
        moves = {}
        for key in places["key"][kept].tolist():
            rows = self.moves_from(key)
            if len(rows := rows[(moved_to[rows["target"]] >= 0) & (_times(rows) > rare)]):
                rows["target"] = moved_to[rows["target"]]
                moves[key] = Table(rows)
        self._hold([self.spots[row] for row in kept.tolist()], places[kept], moves)

    def _hold(self, spots: list[PlainSpot], places: Array, moves: dict[int, Table]) -> None:
        """Replace the places and moves, and rebuild the indexes and tiles from them."""
        self.spots = spots  # The name, latitude and longitude of the place in each row.
        self.public_spots: set[PlainSpot] = set()
        self.places = Table(places)
        self._moves, self._n_moves = moves, sum(map(len, moves.values()))
        self._rows: dict[int, int] = {key: row for row, key in enumerate(places["key"].tolist())}
        self._place_index, self._tile_index = Index(), Index()
        self._tiles = Table(np.empty((0, 2, TILE_PLACES), np.int32))
        self._tiles_of: dict[int, Array] = {}  # The rows of the tiles that hold each public place.
        for key, row in self._rows.items():
            self._place_index.add(key, row)
        for row in np.flatnonzero(places["visitors"] >= self.min_visitors).tolist():
            self._list(row)

    def _note_visit(self, key: int, lane: int, time_ms: int) -> None:
        """Record the time of an exploration, and rank the place again if it is public."""
        row = self._rows[key]
        if _raise_latest(self.places.rows, row, lane, time_ms) >= self.min_visitors:
            self._list(row)

    def _list(self, row: int) -> None:
        """Mark a place as public, and give it its rank in each tile that holds it."""
        self.public_spots.add(self.spots[row])
        tiles = self._tiles_of.get(row)
        if tiles is None:
            _, lat, lon = self.spots[row]
            keys = [tile_key(lat, lon, side_m) for side_m in TILE_SIDES_M]
            for key in keys:
                if find(self._tile_index.slots, key) < 0:
                    self._tile_index.add(key, self._tiles.append(-1))
            tiles = self._tiles_of[row] = np.array([find(self._tile_index.slots, k) for k in keys])
        _promote(self.places.rows, self._tiles.rows, tiles, row)


@jit_inline
def tile_key(lat: float, lon: float, side_m: int) -> int:
    """Return the key of the tile with this side that holds a point."""
    return grid.cell_of(lat, lon, side_m) << 16 | side_m


@jit_inline
def sequel(sequels: Array, category: int, next_category: int) -> int:
    """Return the index at which `sequels` counts the moves from one category to another."""
    return bucket(category * 0x1000003 + next_category, len(sequels))


def shown_at(place: str, lat: float, lon: float) -> tuple[float, float]:
    """Return the position at which a place is shown to other users.

    A grid cell is shown at its centre, which hides the door that its first visitor used.
    """
    if place.startswith(grid.CELL_PREFIX):
        return grid.centre_of(grid.cell_of_place(place, lat, lon), grid.PLACE_M)
    return lat, lon


def _crowd_place(visit: Arrival) -> CrowdPlace:
    lat, lon = shown_at(visit.place, visit.lat, visit.lon)
    return CrowdPlace(visit.place, lat, lon, category_key(visit.category))


def _times(moves: Array) -> Array:
    """Return how many times each move was made, as a return or as an exploration."""
    return np.asarray(moves["returns"] + moves["explorations"])


@jit_inline
def _plus(count: int, n: int) -> int:
    """Add `n` to a count, but stop at 0: erasing a user may subtract what thinning has dropped."""
    return max(count + n, 0)


@jit
def _public_rows_near(
    places: Array, min_visitors: int, lat: float, lon: float, radius_m: float
) -> Array:
    rows, n, shrink = np.empty(len(places), np.int64), 0, grid.shrink_at(lat)
    for row in range(len(places)):
        place = places[row]
        if (
            place.visitors >= min_visitors
            and grid.distance_m(lat, lon, place.lat, place.lon, shrink) <= radius_m
        ):
            rows[n] = row
            n += 1
    return rows[:n]


@jit
def _recount(moves: Array, target: int, returns: int, explorations: int) -> bool:
    """Add to the counts of the move to `target`, or return False if `moves` has no such move."""
    for move in moves:
        if move.target == target:
            move.returns = _plus(move.returns, returns)
            move.explorations = _plus(move.explorations, explorations)
            return True
    return False


@jit
def _count_arrivals(places: Array, categories: Array, row: int, daypart: int, n: int) -> None:
    place = places[row]
    category = categories[bucket(place.category, len(categories))]
    place.arrivals[daypart] = _plus(place.arrivals[daypart], n)
    category.arrivals[daypart] = _plus(category.arrivals[daypart], n)
    place.visits, category.visits = _plus(place.visits, n), _plus(category.visits, n)


@jit
def _count_visitors(places: Array, categories: Array, row: int, n: int) -> int:
    """Add `n` visitors to a place and to its category, and return the place's new number."""
    place = places[row]
    category = categories[bucket(place.category, len(categories))]
    place.visitors, category.visitors = _plus(place.visitors, n), _plus(category.visitors, n)
    return int(place.visitors)


@jit
def _count_sequel(places: Array, sequels: Array, origin: int, target: int, n: int) -> None:
    at = sequel(sequels, places[origin].category, places[target].category)
    sequels[at] = _plus(sequels[at], n)


@jit
def _raise_latest(places: Array, row: int, lane: int, time_ms: int) -> int:
    """Keep the later time in one of a place's lanes, and return its number of visitors."""
    places[row].latest_ms[lane] = max(places[row].latest_ms[lane], time_ms)
    return int(places[row].visitors)


@jit_inline
def _standing(places: Array, row: int, by: int) -> tuple[int, int]:
    """Return the value by which a place is ranked in the list `by`, with its key to break ties."""
    place = places[row]
    return (place.visitors if by == MOST_VISITED else place.latest_ms.max()), place.key


@jit
def _promote(places: Array, tiles: Array, holding: Array, row: int) -> None:
    """Move a place up to its rank in both lists of each of the tiles in `holding`.

    Unless a user is erased, a place's standing only ever rises. So each list holds the true top
    places, in whatever order the counts arrived.
    """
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
