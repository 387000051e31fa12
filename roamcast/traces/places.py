"""This module reads files of places: named areas in GeoJSON, and tables of points of interest."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import polars as pl
import shapely

from roamcast.models.errors import RoamcastError
from roamcast.models.geo.places import Area, NamedPlaces, circle
from roamcast.stream.messages.device_formats import at
from roamcast.stream.messages.events import MAX_ID_LENGTH
from roamcast.traces import columns, positions
from roamcast.traces.formats import documents, format_of
from roamcast.traces.formats.raw import LINE
from roamcast.traces.hints import Hints
from roamcast.traces.sources import reading, sources_in

MAX_RADIUS_M = 100_000


def read_places(path: Path) -> NamedPlaces:
    """Read named places from GeoJSON features, which are polygons or points with a radius.

    Raises `RoamcastError` if there is no feature, or if one lacks a name or a usable shape.
    """
    with ExitStack() as stack, reading(path):
        areas = [
            _area(feature, f"{source}, feature {n}")
            for source in sources_in([path], stack)
            for n, feature in enumerate(_features(documents.items(source, "")), 1)
        ]
    if not areas:
        raise RoamcastError(f"{path} holds no GeoJSON feature")
    return NamedPlaces(areas, path)


def read_points(path: Path) -> pl.DataFrame:
    """Read a table of points of interest, and return its `lat`, `lon` and `category` columns.

    Rows without a category are dropped. Raises `RoamcastError` if a column is missing, if a
    position is not in degrees, or if no row is left.
    """
    fields, tables = ("lat", "lon", "category"), []
    with ExitStack() as stack, reading(path):
        for source in sources_in([path], stack):
            form = format_of(source)
            for raw in form.read(source, Hints()) if form else ():
                found = columns.match(raw.columns, {}, source)
                if not found.keys() >= set(fields):
                    raise RoamcastError(
                        f"{source}: expected the columns {', '.join(fields)}, "
                        f"but found {columns.listed(raw.columns)}"
                    )
                given = raw.select(LINE, **{field: found[field] for field in fields})
                given = given.filter(pl.any_horizontal(pl.col(fields).cast(pl.String) != ""))
                lat, lon = positions.degrees(given["lat"]), positions.degrees(given["lon"])
                bad = ~((lat.abs() <= 90) & (lon.abs() <= 180)).fill_null(False)
                if bad.any():
                    where = f"{source}, {form and form.unit} {given[LINE].filter(bad)[0]}"
                    raise RoamcastError(f"{where}: lat and lon must be degrees")
                category = given["category"].cast(pl.String).replace("", None).str.normalize("NFC")
                tables.append(pl.DataFrame({"lat": lat, "lon": lon, "category": category}))
    if not any(len(points.drop_nulls()) for points in tables):
        raise RoamcastError(f"{path} has no point with a category")
    return pl.concat(tables).drop_nulls()


def _features(documents: Iterator[tuple[int, Any]]) -> Iterator[Any]:
    for _, document in documents:
        features = at(document, "features")
        yield from features if type(features) is list else [document]


def _area(feature: Any, where: str) -> Area:
    """Convert a GeoJSON feature to an `Area`. `where` names the feature in error messages."""
    given = at(feature, "properties")
    known = {columns.tidy(k): v for k, v in given.items()} if type(given) is dict else {}
    known["featureid"] = at(feature, "id")

    def first(*keys: str) -> str | None:
        values = (known.get(key) for key in keys)
        return next((str(v) for v in values if type(v) in (str, int, float) and v != ""), None)

    name, category = first("id", "placeid", "name", "place", "featureid"), first("category")
    if name is None:
        raise RoamcastError(f"{where} has no name: give it the property `id` or `name`")
    if max(len(name), len(category or "")) > MAX_ID_LENGTH:
        raise RoamcastError(f"{where}: an id or a category has {MAX_ID_LENGTH} characters at most")
    try:
        shape = shapely.geometry.shape(at(feature, "geometry"))
    except AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError:
        raise RoamcastError(f"{where} has no geometry that can be read") from None
    west, south, east, north = shape.bounds
    if not (-360 <= west <= east <= 360 and -90 <= south <= north <= 90):
        raise RoamcastError(f"{where} is not in degrees, longitude first: export it as EPSG:4326")
    if shape.geom_type == "Point":
        radius_m = pl.Series([first("radiusm", "radius")]).cast(pl.Float64, strict=False)[0]
        if not 0 < (radius_m or 0) <= MAX_RADIUS_M:
            raise RoamcastError(
                f"{where} is a point: give it a `radius_m` of up to {MAX_RADIUS_M:,}"
            )
        shape = circle(south, west, radius_m)
    shape = shapely.make_valid(shape)
    if not shape.area:
        raise RoamcastError(f"{where} has no area: use a polygon, or a point with a `radius_m`")
    return Area(name, category, shape)
