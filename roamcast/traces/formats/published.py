"""This module reads research data sets in the layouts that they were published in."""

import re
from collections.abc import Iterator

import polars as pl

from roamcast.traces.formats import delimited
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source

is_geolife = re.compile(r"Geolife trajectory").match
is_foursquare = re.compile(r"\s*([^\t\n]*\t){7}\w{3} \w{3} \d\d [\d:]{8} [+-]\d{4} \d{4}").match
is_cabspotting = re.compile(r"\s*(-?\d+(\.\d+)? ){2}[01] \d{9,10}\s").match
is_studentlife = re.compile(r"time,provider,network_type,accuracy,latitude,longitude").match

_GEOLIFE_TIME = pl.concat_str("day", pl.lit("T"), "clock", pl.lit("Z")).alias("time")


def geolife(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the fixes of a GeoLife `.plt` file, whose times are UTC and not Beijing time.

    By default the user is named after the folder that holds the `Trajectory` folder.
    """
    folders = (source.on_disk and source.on_disk.absolute()) or source.path
    user = folders.parts[-3] if folders.parent.name == "Trajectory" else source.user
    names = "lat", "lon", "zero", "feet", "days", "day", "clock"
    for rows in delimited.rows_of(source, names, ",", skip_lines=6, quote=""):
        yield rows.with_columns(_of(hints.user or user), _GEOLIFE_TIME)


def foursquare(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the check-ins of a tab-separated Foursquare file, which has no header."""
    names = "user", "place", "category_id", "category", "lat", "lon", "utc_offset_min", "time"
    return delimited.rows_of(source, names, "\t", quote="")


def cabspotting(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield one Cabspotting taxi's fixes. The default user is NAME in the file name `new_NAME`."""
    for rows in delimited.rows_of(source, ("lat", "lon", "occupied", "time"), " ", quote=""):
        yield rows.with_columns(_of(hints.user or source.user.removeprefix("new_")))


def studentlife(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield one StudentLife participant's fixes. The default user is NAME in `gps_NAME`."""
    for rows in delimited.read(source, hints):
        yield rows.with_columns(_of(hints.user or source.user.removeprefix("gps_")))


def _of(user: str) -> pl.Expr:
    """Return a `user` column that is null on blank lines, so that they still count as blank."""
    return pl.when(pl.nth(1).is_not_null()).then(pl.lit(user)).alias("user")
