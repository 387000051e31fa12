"""The crowd as models read it: the sum of all partitions' counts, in bounded memory.

The crowd also decides which places are public, and at which position each is shown.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from roamcast.models.crowd.counts import (
    ARRIVALS,
    GUESTS,
    OF_MOVES,
    OF_USERS,
    RESIDENTS,
    RETURNS,
    SURE_GUESTS,
    VISITORS,
    CountKey,
    CrowdCounts,
    CrowdPlace,
    of_arrival,
    of_move,
    position_in,
)
from roamcast.models.crowd.tiles import TILE_SIDES_M, Tiles
from roamcast.models.geo import grid
from roamcast.models.geo.localtime import DAYPARTS
from roamcast.models.history.arrival import Arrival
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.jit import jit, jit_inline
from roamcast.models.settings import ZONE_SIDES_M
from roamcast.models.tables import Array, Index, Row, Table, bucket

# These numbers of guests make a place public, as `_is_no_home` says. The larger is more than a
# family of six and four visitors would reach, even if all the family were taken for guests.
MIN_SURE_GUESTS, MIN_GUESTS, GUESTS_PER_RESIDENT = 5, 11, 5
# A place is shown at the centre of its grid cell, unless this many guests gave it one position.
AGREEING_GUESTS = 5
# Past either of these limits, the crowd is thinned: the less visited half or so is dropped.
MAX_PLACES = 200_000
MAX_MOVES = 2_000_000

# A place keeps the times of up to this many recent explorations, one in each "lane". An
# exploration's lane follows from the user's number of visits, and a lane keeps its latest time.
LANES = 4
TIMED_VISITORS = 3  # The times are kept only once the place has this many visitors.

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
        ("guests", "i4"),
        ("sure_guests", "i4"),
        ("residents", "i4"),
        ("tiles", "i4", len(TILE_SIDES_M)),  # The rows of its tiles, once it has been public.
        ("is_public", "?"),
    ],
    align=True,
)
# The numbers of returns and explorations from one place to the place in row `target`.
MOVE = np.dtype([("target", "i4"), ("returns", "i4"), ("explorations", "i4")])
_NO_MOVES = np.empty(0, MOVE)
_DESERTED: PlainSpot = "", 0.0, 0.0  # Stands for a place whose visitors have all gone.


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


class Crowd:
    """Sums the counts of all users, in whatever order they arrive.

    The order matters in only two cases. If two sets of counts describe one place differently, the
    first description is kept in memory. And once the crowd has been thinned to fit its limits, a
    count may be too low, though never too high.
    """

    def __init__(self, hides_homes: bool = True) -> None:
        """Without `hides_homes`, every place is public. That is only for reproducing a paper."""
        self.hides_homes = hides_homes
        self._categories = np.zeros(1 << 13, _USE)
        self._sequels = np.zeros(1 << 18, np.int32)
        # By a place's key, how many of its guests gave it each packed position.
        self._positions: dict[int, Counter[int]] = {}
        self._hold([], np.empty(0, CROWD_PLACE), {})

    def absorb(self, added: CrowdCounts) -> None:
        """Add counts, which may be negative."""
        for key, place in added.places.items():
            self._describe(key, place)
        for count_key, n in added.totals.items():
            self._count(count_key, n)
        for (key, lane), time_ms in added.latest_ms.items():
            if key in self._rows:
                self._note_exploration(self._rows[key], lane, time_ms)
        self._thin()

    def learn(self, history: History, visit: Arrival, category: int, added: CrowdCounts) -> None:
        """Count a user's move to `visit`, both in this crowd and in `added`, for storing.

        Call this before the visit is added to `history`. `category` is its `category_key`.
        """
        self._thin()
        key, is_first = visit.key, visit.place not in history.rows
        counts = [of_arrival(key, visit.since_ms, visit.utc_offset_min)]
        if history.here >= 0:
            counts.append(of_move(history.key, key, visit.explored))
        if is_first:
            counts.append((VISITORS, key, 0))
        if is_first or key not in self._rows:
            self.introduce(key, CrowdPlace.of(visit.place, visit.lat, visit.lon, category), added)
        self.recount(dict.fromkeys(counts, 1), added)
        if visit.explored and self.places.rows["visitors"][self._rows[key]] >= TIMED_VISITORS:
            lane = history.n_visits % LANES
            added.latest_ms[key, lane] = max(added.latest_ms.get((key, lane), 0), visit.since_ms)
            self._note_exploration(self._rows[key], lane, visit.since_ms)

    def introduce(self, key: int, place: CrowdPlace, added: CrowdCounts) -> None:
        """Make a place known, both in this crowd and in `added`, before anything counts it."""
        self._describe(key, place)
        category = self.places.rows["category"].item(self._rows[key])  # Its first visitor's.
        added.places[key] = CrowdPlace(*place[:3], category)

    def recount(self, changes: dict[CountKey, int], added: CrowdCounts) -> None:
        """Change some counts of known places, both in this crowd and in `added`, for storing."""
        totals = added.totals
        for count_key, n in changes.items():
            totals[count_key] = totals.get(count_key, 0) + n
            self._count(count_key, n)

    def moves_from(self, key: int) -> Array:
        """Return a `MOVE` row for each place that anyone has gone to next from a place.

        The explorations in them form a row of the EOD matrix of Amichi et al. (2021).
        """
        moves = self._moves.get(key)
        return _NO_MOVES if moves is None else moves.rows

    def tables_from(self, key: int) -> tuple[Array, ...]:
        """Return the fields of a `CrowdTables`, with the moves from the place `key`."""
        return (
            self.places.rows,
            self._place_index.slots,
            self.moves_from(key),
            self._tiles.lists.rows,
            self._tiles.index.slots,
            self._categories,
            self._sequels,
        )

    def public_rows_near(self, lat: float, lon: float, radius_m: float) -> Array:
        """Return the rows of the public places within a distance of a point, by scanning all."""
        return _public_rows_near(self.places.rows, lat, lon, float(radius_m))

    def is_public(self, key: int) -> bool:
        """Tell whether a place may be shown to users who have not been there."""
        return key in self._rows and bool(self.places.rows["is_public"][self._rows[key]])

    def may_name_zone(self, side_m: int, cell: int) -> bool:
        """Tell whether a zone of the grid holds a public place, and so may be shown to anyone."""
        return self._public_zones[side_m, cell] > 0

    def _describe(self, key: int, place: CrowdPlace) -> None:
        """Give a place a row, or describe it afresh if all its visitors had gone."""
        if key not in self._rows:
            self._rows[key] = len(self.places)
            self.places.extend(1)
            self._place_index.add(key, self._rows[key])
            self.spots.append(_DESERTED)
        if self.spots[row := self._rows[key]] is _DESERTED:
            self.spots[row] = place[:3]
            _start_row(self.places.rows, row, key, place.lat, place.lon, place.category)

    def _count(self, count_key: CountKey, n: int) -> None:
        """Add `n`, which may be negative, to one count and to all that is derived from it."""
        kind, a, b = count_key
        places = self.places.rows
        if (row := self._rows.get(b if kind in OF_MOVES else a)) is None:
            return  # The place has been thinned out.
        if kind == ARRIVALS:
            _count_arrivals(places, self._categories, row, b, n)
        elif kind in OF_USERS:
            self._count_users(row, count_key, n)
        elif kind in OF_MOVES and (origin := self._rows.get(a)) is not None:
            moves = self._moves.get(a)
            if moves is None:
                moves = self._moves[a] = Table(_NO_MOVES)
            move, before = (row, n, 0) if kind == RETURNS else (row, 0, n), len(moves.rows)
            if (left := _add_move(places, self._sequels, moves.rows, origin, *move)) > before:
                moves.append(move)
            elif left < before:
                moves.rows = moves.rows[:left]
            self._n_moves += left - before

    def _count_users(self, row: int, count_key: CountKey, n: int) -> None:
        """Add to a place's visitors, guests or residents, and decide again how it is shown."""
        kind, key, position = count_key
        places = self.places.rows
        visitors, is_public = _add_users(places, self._categories, row, kind, n, self.hides_homes)
        if kind == GUESTS and position:
            self._count_position(row, key, position, n)
        if is_public != places["is_public"][row]:
            self._show(row, is_public)
        elif is_public and kind == VISITORS:
            (self._tiles.promote if n > 0 else self._tiles.demote)(places, row)
        if kind == VISITORS and not visitors:
            self.spots[row] = _DESERTED

    def _count_position(self, row: int, key: int, position: int, n: int) -> None:
        """Count the guests who gave a place a position, and move it to where most agree."""
        guests = self._positions.setdefault(key, Counter())
        before, guests[position] = guests[position], guests[position] + n
        if guests[position] <= 0:
            del guests[position]
        if not guests:
            del self._positions[key]
        if max(before, before + n) >= AGREEING_GUESTS and self.spots[row] is not _DESERTED:
            most, agreed = max(zip(guests.values(), guests, strict=True), default=(0, 0))
            name, *_ = spot = self.spots[row]
            lat, lon = (
                position_in(agreed) if most >= AGREEING_GUESTS else grid.centre_of_place(*spot)
            )
            if (name, lat, lon) != spot:
                if self.places.rows["is_public"][row]:
                    self._show(row, False)  # The caller shows it again, at its new position.
                self.spots[row] = name, lat, lon
                self.places.rows["lat"][row], self.places.rows["lon"][row] = lat, lon

    def _show(self, row: int, is_public: bool) -> None:
        """Make a place public, or private again."""
        places, spot = self.places.rows, self.spots[row]
        places["is_public"][row], (_, lat, lon) = is_public, spot
        for side_m in ZONE_SIDES_M:
            self._public_zones[side_m, grid.cell_of(lat, lon, side_m)] += 1 if is_public else -1
        if is_public:
            self.public_spots.add(spot)
            self._tiles.add(places, row, lat, lon)
        else:
            self.public_spots.discard(spot)
            self._tiles.demote(places, row)

    def _note_exploration(self, row: int, lane: int, time_ms: int) -> None:
        """Record the time of an exploration, and rank the place again if it is public."""
        if _raise_latest(self.places.rows, row, lane, time_ms):
            self._tiles.promote(self.places.rows, row)

    def _thin(self) -> None:
        """Drop the least visited places and moves, if they have passed their limits."""
        if len(self.spots) <= MAX_PLACES and self._n_moves <= MAX_MOVES:
            return
        places = self.places.rows
        order = np.lexsort((places["key"], places["visits"], places["visitors"]))
        order = order[places["visitors"][order] + places["visits"][order] > 0]
        # Dropping the deserted places may be enough.
        kept = order if 4 * len(order) < 3 * MAX_PLACES else order[-MAX_PLACES // 2 :]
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
        self._positions = {key: n for key, n in self._positions.items() if key in self._rows}
        self._place_index, self._tiles = Index(), Tiles()
        self._public_zones: Counter[tuple[int, int]] = Counter()  # By their side and grid cell.
        for key, row in self._rows.items():
            self._place_index.add(key, row)
        for row in np.flatnonzero(places["is_public"]).tolist():
            self._show(row, True)


@jit_inline
def sequel(sequels: Array, category: int, next_category: int) -> int:
    """Return the index at which `sequels` counts the moves from one category to another."""
    return bucket(category * 0x1000003 + next_category, len(sequels))


@jit_inline
def _is_no_home(place: Row) -> bool:
    """Tell whether a place has many guests, or a few sure ones who are most of its visitors."""
    offset = GUESTS_PER_RESIDENT * place.residents
    are_most = 3 * place.sure_guests >= 2 * place.visitors
    has_sure_guests = are_most and place.sure_guests >= MIN_SURE_GUESTS + offset
    return bool(has_sure_guests or place.guests >= MIN_GUESTS + offset)


def _times(moves: Array) -> Array:
    """Return how many times each move was made, as a return or as an exploration."""
    return np.asarray(moves["returns"] + moves["explorations"])


@jit_inline
def _plus(count: int, n: int) -> int:
    """Add `n` to a count, but stop at 0: erasing a user may subtract what thinning has dropped."""
    return max(count + n, 0)


@jit
def _start_row(places: Array, row: int, key: int, lat: float, lon: float, category: int) -> None:
    place = places[row]
    place.key, place.lat, place.lon, place.category = key, lat, lon, category
    place.latest_ms[:] = 0


@jit
def _public_rows_near(places: Array, lat: float, lon: float, radius_m: float) -> Array:
    rows, n, shrink = np.empty(len(places), np.int64), 0, grid.shrink_at(lat)
    for row in range(len(places)):
        place = places[row]
        if place.is_public and grid.distance_m(lat, lon, place.lat, place.lon, shrink) <= radius_m:
            rows[n] = row
            n += 1
    return rows[:n]


@jit
def _add_move(
    places: Array,
    sequels: Array,
    moves: Array,
    origin: int,
    target: int,
    returns: int,
    explorations: int,
) -> int:
    """Add to the counts of a move, and return how many rows `moves` should have.

    That is one more if the move has to be appended, and one fewer if nobody makes it any longer.
    """
    at = sequel(sequels, places[origin].category, places[target].category)
    sequels[at] = _plus(sequels[at], returns + explorations)
    for i in range(len(moves)):
        move = moves[i]
        if move.target == target:
            move.returns = _plus(move.returns, returns)
            move.explorations = _plus(move.explorations, explorations)
            if move.returns or move.explorations:
                return len(moves)
            moves[i] = moves[-1]
            return len(moves) - 1
    return len(moves) + (returns + explorations > 0)


@jit
def _count_arrivals(places: Array, categories: Array, row: int, daypart: int, n: int) -> None:
    place = places[row]
    category = categories[bucket(place.category, len(categories))]
    place.arrivals[daypart] = _plus(place.arrivals[daypart], n)
    category.arrivals[daypart] = _plus(category.arrivals[daypart], n)
    place.visits, category.visits = _plus(place.visits, n), _plus(category.visits, n)


@jit
def _add_users(
    places: Array, categories: Array, row: int, kind: int, n: int, hides_homes: bool
) -> tuple[int, bool]:
    """Add `n` users of a kind to a place, and return its visitors and whether it may be public."""
    place = places[row]
    if kind == VISITORS:
        category = categories[bucket(place.category, len(categories))]
        place.visitors, category.visitors = _plus(place.visitors, n), _plus(category.visitors, n)
    elif kind == GUESTS:
        place.guests = _plus(place.guests, n)
    elif kind == RESIDENTS:
        place.residents = _plus(place.residents, n)
    elif kind == SURE_GUESTS:
        place.sure_guests = _plus(place.sure_guests, n)
    return int(place.visitors), bool(place.visitors and (_is_no_home(place) or not hides_homes))


@jit
def _raise_latest(places: Array, row: int, lane: int, time_ms: int) -> bool:
    """Keep the later time in one of a place's lanes, and return whether the place is public."""
    places[row].latest_ms[lane] = max(places[row].latest_ms[lane], time_ms)
    return bool(places[row].is_public)
