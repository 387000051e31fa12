"""An index of the crowd's public places by where they are.

The globe is cut into grid cells of several sizes, called tiles. Each tile lists its most visited
public places, and those that were explored most recently. The lists always hold the true top
places, in whatever order the counts arrived, so that a restart changes no forecast.
"""

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.jit import jit, jit_inline, jit_inner
from roamcast.models.tables import Array, Index, Table, argmax, find

TILE_SIDES_M = (500, 2000, 8000, 64_000)
TILE_PLACES = 12  # The length of each of a tile's lists.
MOST_VISITED, NEWEST = 0, 1  # The indices of a tile's two lists.


class Tiles:
    """Holds the tiles' lists of rows in the crowd's table of places.

    Attributes:
        lists: Each tile's two lists, padded with -1.
        index: The row of each tile in `lists`, by its `tile_key`.
    """

    def __init__(self) -> None:
        self.lists, self.index = Table(np.empty((0, 2, TILE_PLACES), np.int32)), Index()

    def add(self, places: Array, row: int, lat: float, lon: float) -> None:
        """List a place that has become public, and note its tiles in its row."""
        for i, side_m in enumerate(TILE_SIDES_M):
            key = tile_key(lat, lon, side_m)
            if find(self.index.slots, key) < 0:
                self.index.add(key, self.lists.append(-1))
            places["tiles"][row, i] = find(self.index.slots, key)
        self.promote(places, row)

    def promote(self, places: Array, row: int) -> None:
        """Rank a public place again after it has gained a visitor or an exploration."""
        _promote(places, self.lists.rows, row)

    def demote(self, places: Array, row: int) -> None:
        """Rank a listed place again after it has lost a visitor, or is no longer public."""
        _demote(places, self.lists.rows, row)


@jit_inline
def tile_key(lat: float, lon: float, side_m: int) -> int:
    """Return the key of the tile with this side that holds a point."""
    return grid.cell_of(lat, lon, side_m) << 16 | side_m


@jit
def _promote(places: Array, lists: Array, row: int) -> None:
    for tile in places[row].tiles:
        _insert(places, lists[tile], row)


@jit
def _demote(places: Array, lists: Array, row: int) -> None:
    """Fill each tile that lists a place afresh, since an unlisted one may now rank above it."""
    for size, tile in enumerate(places[row].tiles):
        if (lists[tile] == row).any():
            lists[tile] = -1
            for other in range(len(places)):
                if places[other].is_public and places[other].tiles[size] == tile:
                    _insert(places, lists[tile], other)


@jit_inner
def _insert(places: Array, tile: Array, row: int) -> None:
    """Move a place up to its rank in both lists of a tile."""
    for by in (MOST_VISITED, NEWEST):
        standing, listed, at = _standing(places, row, by), tile[by], 0
        while at < TILE_PLACES - 1 and listed[at] not in (row, -1):
            at += 1
        if listed[at] not in (row, -1) and _standing(places, listed[at], by) > standing:
            continue
        while at and _standing(places, listed[at - 1], by) < standing:
            listed[at] = listed[at - 1]
            at -= 1
        listed[at] = row


@jit_inline
def _standing(places: Array, row: int, by: int) -> tuple[int, int]:
    """Return the value by which a place is ranked in the list `by`, with its key to break ties."""
    place = places[row]
    return (
        place.visitors if by == MOST_VISITED else place.latest_ms[argmax(place.latest_ms)]
    ), place.key
