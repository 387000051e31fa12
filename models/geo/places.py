"""Named places, such as depots and shops, which `--places` gives precedence over grid cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import shapely

from roamcast.models.geo import grid
from roamcast.models.tables import Array


class NamedPlace(NamedTuple):
    """A named place as it appears in a visit, with a single position."""

    name: str
    category: str | None
    lat: float  # Every visitor gets this same position, so that the crowd sees one place.
    lon: float


class Area(NamedTuple):
    """The outline of a named place, or of one part of it."""

    name: str
    category: str | None
    shape: Any  # A Shapely polygon or multipolygon, in degrees.


class NamedPlaces:
    """Finds the named place that holds a point."""

    def __init__(self, areas: Sequence[Area], file: Path) -> None:
        """Index the areas that were read from `file`.

        Areas with the same name are one place, with the position and category of the first.
        """
        by_name: dict[str, NamedPlace] = {}
        for name, category, shape in areas:
            point = shape.centroid if shape.covers(shape.centroid) else shape.point_on_surface()
            lat, lon = round(point.y, 6), round(grid.wrap(point.x), 6)
            by_name.setdefault(name, NamedPlace(name, category, lat, lon))
        by_size = sorted(areas, key=lambda area: area.shape.area)
        self.file, self.by_name = file, by_name
        self._places = [by_name[area.name] for area in by_size]
        self._keys = np.array([crc32(area.name.encode()) >> 1 or 1 for area in by_size], np.int32)
        outlines = (area.name.encode() + area.shape.wkb for area in by_size)
        self.checksum = crc32(b"".join(outlines)) or 1  # It changes with any name or outline.
        self._tree = shapely.STRtree([area.shape for area in by_size])
        # An area may reach across the antimeridian, and a point then has two longitudes.
        west, _, east, _ = shapely.total_bounds(self._tree.geometries)
        self._turns = np.array([0, *[-360] * int(west < -180), *[360] * int(east > 180)])

    def at(self, lat: float, lon: float) -> NamedPlace | None:
        """Return the place of the smallest area that holds a point, or None if no area does."""
        _, found = self._tree.query(shapely.points(lon + self._turns, lat), "intersects")
        return self._places[found.min()] if len(found) else None

    def near(self, lat: float, lon: float, radius_m: float) -> list[NamedPlace]:
        """Return the places whose areas come within a distance of a point, the smallest first."""
        circles = [circle(lat, turned, radius_m) for turned in lon + self._turns]
        _, found = self._tree.query(circles, "intersects")
        return [self._places[area] for area in np.sort(found).tolist()]

    def keys_at(self, lats: Array, lons: Array) -> Array:
        """Return for each point a number for the place that `at` would give, or 0 for none."""
        smallest = np.full(len(lats), len(self._keys))
        for turn in self._turns:
            points, areas = self._tree.query(shapely.points(lons + turn, lats), "intersects")
            np.minimum.at(smallest, points, areas)
        return np.append(self._keys, np.int32(0)).take(smallest)


def circle(lat: float, lon: float, radius_m: float) -> Any:
    """Return a Shapely polygon, in degrees, that approximates a circle around a point."""
    turns = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    radius = radius_m / grid.M_PER_DEGREE
    east = min(radius / grid.shrink_at(lat), 180)
    return shapely.Polygon(np.c_[lon + east * np.cos(turns), lat + radius * np.sin(turns)])
