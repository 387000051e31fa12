"""Distances, and a grid whose cells are square in metres at every latitude.

The globe is cut into rows one side high. Each row is cut into as many equal columns as fit
around it, so no cell straddles the antimeridian and none is a sliver.
"""

import math
import re

from roamcast.models.jit import jit, jit_inline

EARTH_RADIUS_M = 6_371_000.0
M_PER_DEGREE = math.radians(EARTH_RADIUS_M)
PLACE_M = 200  # The side of the cell that serves as a place where a stay has no named one.
CELL_PREFIX = "cell-"
_CELL_NAME = re.compile(CELL_PREFIX + r"(\d{1,6})-(\d{1,6})", re.ASCII)
_MAX_DRIFT_M = 5000.0  # A place further than this from a cell only happens to bear its name.
_COLUMN_BITS = 20  # A cell's id holds its column in this many low bits, and its row above them.
_DIAMETER_DEGREES = math.degrees(2.0)  # A circle's diameter, in degrees of its own arc.


@jit_inline
def wrap(lon: float) -> float:
    """Bring a longitude, or a difference of two, back within ±180."""
    if lon > 180.0:
        return lon - 360.0
    return lon + 360.0 if lon < -180.0 else lon


@jit_inline
def shrink_at(lat: float) -> float:
    """Return the length of a degree of longitude at a latitude, relative to the equator."""
    return math.cos(math.radians(lat))


@jit_inline
def distance_m(lat: float, lon: float, to_lat: float, to_lon: float, shrink: float) -> float:
    """Return the distance between two points, treating the Earth as flat around them.

    The result is accurate across a city, and rough across an ocean. `shrink` is `shrink_at` for a
    latitude near the points. The caller passes it because one cosine can serve many distances.
    """
    north = to_lat - lat
    # Near a pole the way across a parallel is shorter than the way around it.
    east = min(abs(wrap(to_lon - lon)), _DIAMETER_DEGREES) * shrink
    return M_PER_DEGREE * math.sqrt(north * north + east * east)


@jit
def apart_m(lat: float, lon: float, to_lat: float, to_lon: float) -> float:
    """Return `distance_m` for a caller that has no `shrink` at hand."""
    return distance_m(lat, lon, to_lat, to_lon, shrink_at(lat))


@jit_inline
def _row_lat(row: int, side_m: int) -> float:
    """Return the latitude of the middle of a row."""
    return min((row + 0.5) * side_m / M_PER_DEGREE - 90.0, 90.0)


@jit_inline
def _columns(row: int, side_m: int) -> int:
    """Return the number of cells in a row."""
    return max(1, int(360.0 * M_PER_DEGREE * shrink_at(_row_lat(row, side_m)) / side_m + 0.5))


@jit
def cell_of(lat: float, lon: float, side_m: int) -> int:
    """Return the id of the cell that holds a point, in the grid whose cells have this side."""
    row = int((lat + 90.0) * M_PER_DEGREE / side_m)
    columns = _columns(row, side_m)
    return row << _COLUMN_BITS | int((lon + 180.0) / 360.0 * columns) % columns


@jit
def centre_of(cell: int, side_m: int) -> tuple[float, float]:
    """Return the latitude and longitude of a cell's centre."""
    row, column = divmod(cell, 1 << _COLUMN_BITS)
    lon = (column + 0.5) / _columns(row, side_m) * 360.0 - 180.0
    return round(_row_lat(row, side_m), 6), round(lon, 6)


def cell_of_place(name: str, lat: float, lon: float) -> int:
    """Return the 200 m cell that a place belongs to.

    A place that is named after a cell keeps that cell when its position improves.
    """
    if found := _CELL_NAME.fullmatch(name):
        cell = int(found[1]) << _COLUMN_BITS | int(found[2])
        if apart_m(lat, lon, *centre_of(cell, PLACE_M)) < _MAX_DRIFT_M:
            return cell
    return cell_of(lat, lon, PLACE_M)


def centre_of_place(name: str, lat: float, lon: float) -> tuple[float, float]:
    """Return the centre of a place's 200 m cell, which gives no one visitor's position away."""
    return centre_of(cell_of_place(name, lat, lon), PLACE_M)


def name_of(cell: int) -> str:
    """Return the place id of a 200 m cell, such as `cell-75480-71739`."""
    row, column = divmod(cell, 1 << _COLUMN_BITS)
    return f"{CELL_PREFIX}{row}-{column}"
