"""Named places, such as depots and shops, which `--places` gives precedence over grid cells."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from roamcast.models.geo import grid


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
        self.file, self.names = file, frozenset(by_name)
        self._places = [by_name[area.name] for area in by_size]
        self._tree = shapely.STRtree([area.shape for area in by_size])

    def at(self, lat: float, lon: float) -> NamedPlace | None:
        """Return the place of the smallest area that holds a point, or None if no area does."""
        # An area may reach across the antimeridian.
        points = shapely.points([lon, lon - 360, lon + 360], lat)
        _, found = self._tree.query(points, "intersects")
        return self._places[found.min()] if len(found) else None


def circle(lat: float, lon: float, radius_m: float) -> Any:
    """Return a Shapely polygon, in degrees, that approximates a circle around a point."""
    turns = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    radius = radius_m / grid.M_PER_DEGREE
    east = min(radius / grid.shrink_at(lat), 180)
    return shapely.Polygon(np.c_[lon + east * np.cos(turns), lat + radius * np.sin(turns)])
