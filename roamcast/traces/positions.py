"""This module parses positions, and detects columns that are not latitudes and longitudes."""

import numpy as np
import polars as pl
import tzfpy

from roamcast.models.errors import RoamcastError

SAMPLE = 50  # At most this many points are looked up to see whether they are on land.
_POINT = r"^(?:SRID=\d+;)?\s*(?:MULTI)?POINT\s*Z?M?[\s(]+([^\s,]+)\s+([^\s,)]+)[^,]*$"
_SEXAGESIMAL = (
    r"^([NSEW+-]?)\s*(\d+(?:\.\d+)?)\s*[°º]?"
    r"(?:\s*(\d+(?:\.\d+)?)\s*['\u2032\u2019](?:\s*(\d+(?:\.\d+)?)\s*(?:\"|''|\u2033))?)?\s*([NSEW]?)$"
)


def degrees(column: pl.Series) -> pl.Series:
    """Parse degrees from numbers, or from text such as `45,75`, `45.75° S` or `45°45'0"N`.

    A value that cannot be parsed becomes null.
    """
    numbers = column.cast(pl.Float64, strict=False)
    if numbers.null_count() > column.null_count():
        text = column.cast(pl.String).str.strip_chars().str.replace_many({",": ".", "\u2212": "-"})
        numbers = text.cast(pl.Float64, strict=False)
        odd = (numbers.is_null() & text.is_not_null()).arg_true()
        before, *parts, after = text[odd].str.extract_groups(_SEXAGESIMAL).struct.unnest()
        whole, minutes, seconds = (part.cast(pl.Float64, strict=False) for part in parts)
        sign = 1 - 2 * (before + after).str.contains("[SW-]").cast(pl.Int8)
        numbers.scatter(
            odd, sign * (whole + minutes.fill_null(0) / 60 + seconds.fill_null(0) / 3600)
        )
    return numbers


def from_e7(column: pl.Series) -> pl.Series:
    """Return degrees from degrees times 10^7, undoing any 32-bit overflow."""
    numbers = degrees(column)
    return pl.Series((numbers - 2.0**32 * (numbers > 1.8e9)).to_numpy() / 1e7)


def of_points(geometry: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the y and x of points given as WKT, WKB or structs. Other shapes give nulls."""
    if isinstance(geometry.dtype, pl.Struct) and {"x", "y"} <= set(geometry.struct.fields):
        return geometry.struct["y"], geometry.struct["x"]
    if geometry.dtype.is_nested():
        geometry = pl.Series(dtype=pl.String).clear(len(geometry))
    if geometry.dtype == pl.Binary:
        import shapely

        points = shapely.from_wkb(geometry.to_numpy(), on_invalid="ignore")
        return pl.Series(shapely.get_y(points)), pl.Series(shapely.get_x(points))
    x, y = geometry.cast(pl.String).str.extract_groups("(?i)" + _POINT).struct.unnest()
    return y, x


def from_crs(crs: str, y: pl.Series, x: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Convert coordinates in the reference system `crs` to WGS 84 latitudes and longitudes.

    Raises `RoamcastError` if the system is unknown.
    """
    import pyproj

    try:
        to_degrees = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except pyproj.exceptions.ProjError:
        raise RoamcastError(f"--crs must be a system such as EPSG:3857, not {crs[:60]}") from None
    lon, lat = to_degrees.transform(x.to_numpy(), y.to_numpy())
    return pl.Series(lat), pl.Series(lon)


def why_not_degrees(lat: pl.Series, lon: pl.Series) -> str | None:
    """Return advice if most positions have a coordinate that is too large to be in degrees."""

    def most_exceed(limit: float) -> bool:
        return 2 * ((lat.abs() > limit) | (lon.abs() > limit)).sum() > lat.count()

    if most_exceed(4e7):  # No map is wider than the equator, in metres.
        return "if they are degrees times 10^7, name the columns latitudeE7 and longitudeE7"
    if most_exceed(18_000):
        return "if they are metres, name their system with --crs EPSG:NUMBER"
    if most_exceed(360):
        return "if they are degrees and minutes run together, convert them to decimal degrees"
    return None


def why_swapped(lat: pl.Series, lon: pl.Series) -> str | None:
    """Return a reason to think that latitude and longitude are swapped, or None."""
    points = pl.DataFrame({"lat": lat, "lon": lon}).filter(
        pl.col("lat").abs() <= 180, pl.col("lon").abs() <= 90, pl.col("lon") != 0
    )
    if 2 * len(points) <= lat.count():
        return None
    if 2 * (points["lat"].abs() > 90).sum() > len(points):
        return "most latitudes are beyond 90"
    sample = points.gather_every(len(points) // SAMPLE + 1).filter(pl.col("lat").abs() <= 90).rows()
    if np.mean([not _is_inhabited(y, x) and _is_inhabited(x, y) for y, x in sample]) >= 0.9:
        return "the points are at sea or in Antarctica, and the other way round on land"
    return None


def _is_inhabited(lat: float, lon: float) -> bool:
    """Return whether a point is north of Antarctica and in a land time zone."""
    return lat > -60 and not (tzfpy.get_tz(lon, lat) or "Etc/").startswith("Etc/")
