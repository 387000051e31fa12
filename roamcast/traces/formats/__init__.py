"""This package parses the file formats of traces, and recognises each by a file's content.

Each reader takes a `Source` and `Hints`, and yields raw tables, which the module `raw` describes.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import polars as pl

from roamcast.traces.formats import delimited, google, gpx, parquet, published, records
from roamcast.traces.hints import Hints
from roamcast.traces.sources import NotATrace, Source


class Format(NamedTuple):
    """Describes a file format: the function that reads it, and how to treat what that yields."""

    read: Callable[[Source, Hints], Iterator[pl.DataFrame]]  # The reader, which yields raw tables.
    unit: str = "line"  # What the column `raw.LINE` counts: a line, row or item.
    has_fields: bool = True  # Whether the format fixes the columns, rather than the file's author.
    why_empty: str = "it holds no position"  # The explanation for a file that yields no rows.
    has_nulls: bool = True  # False if missing values are spelt as text, such as NA in a CSV.
    fills_user: bool = True  # Whether the reader may fill the user column with the file's name.


# Each format is paired with a test of the beginning of a file's text. The first match wins.
_BY_HEAD = (
    (published.is_geolife, Format(published.geolife)),
    (published.is_foursquare, Format(published.foursquare)),
    (published.is_cabspotting, Format(published.cabspotting)),
    (published.is_studentlife, Format(published.studentlife)),
    (records.is_recorder, Format(records.recorder)),
    (google.is_records, Format(google.records, "item")),
    (google.is_semantic, Format(google.semantic, "item", why_empty="it holds no placeVisit")),
    (google.is_android, Format(google.android, "item")),
    (google.is_ios, Format(google.ios, "item")),
    (
        re.compile(r"(?s)\s*<(.*<)?(\w+:)?gpx[\s>]").match,
        Format(gpx.read, why_empty="it has no track, and no waypoint with a time"),
    ),
)
_GPSBABEL = "convert it to GPX with `gpsbabel -i {} -f FILE -o gpx -F FILE.gpx`".format
# These patterns match the beginnings of formats that are not read. Each value completes an error.
_NOT_READ = {
    r"(?s)\s*<(.*<)?(\w+:)?kml[\s>]": f"KML, which is not read: {_GPSBABEL('kml')}",
    r"(?s)\s*<.*\bTrainingCenterDatabase\b": f"TCX, which is not read: {_GPSBABEL('gtrnctr')}",
    r"(?ms).*^\$G[A-Z](RMC|GGA),": f"NMEA, which is not read: {_GPSBABEL('nmea')}",
    r'\s*\{\s*"timelineEdits"': "Google's Timeline Edits, which is not read: export Timeline.json "
    "from the phone instead",
    r'(?s)\s*[{\[].*"Moving(Point|Polygon)"': "OGC Moving Features, which is not read: write each "
    "of its datetimes and coordinates as a row of time, lat and lon",
    r'"?TRIP_ID"?,.*POLYLINE': "in the layout of the Porto taxi trips, which is not read: write a "
    "row for each point of POLYLINE, 15 seconds apart from TIMESTAMP on",
}
_PROSE = re.compile(r"(?i)(read.?me|licen[cs]e)(\.txt)?|.*\.(md|rst)").fullmatch
# These first bytes mark binary files that cannot be read. Each value completes an error message.
_NOT_TEXT = {
    (
        b"PK\x03\x04",
        b"\xd0\xcf\x11\xe0",
    ): "a spreadsheet, or an archive within another: save it as CSV, or unpack it",
    (
        b"BZh9",
        b"\xfd7zX",
        b"\x28\xb5\x2f\xfd",
        b"7z\xbc\xaf",
    ): "compressed with neither gzip nor zip: unpack it",
    (b"%PDF", b"\x89PNG", b"\xff\xd8\xff"): "not a trace",
    (b"SQLi",): "a database: export its table as CSV, Parquet or GeoJSON",
}


def format_of(source: Source) -> Format | None:
    """Return a file's format, or None for a side file of a known data set, such as `labels.txt`.

    Text in no other format is taken to be delimited. Raises `NotATrace` for an empty file, for a
    format that is known but not read, and for a binary file that is not Parquet. A directly named
    file that does not decode raises UnicodeError.
    """
    if not source.named and source.path.name in ("labels.txt", "_cabs.txt"):
        return None
    if not source.named and _PROSE(source.path.name):
        raise NotATrace(f"{source} is not a trace")
    magic = source.start(12)
    if magic.startswith(b"PAR1") or source.suffix == ".parquet":
        return Format(parquet.read, "row", has_fields=False, fills_user=False)
    if magic[8:] == b".FIT":
        raise NotATrace(f"{source} is FIT, which is not read: {_GPSBABEL('garmin_fit')}")
    for starts, what in _NOT_TEXT.items():
        if magic.startswith(starts):
            raise NotATrace(f"{source} is {what}")
    try:
        head = source.head()
    except UnicodeError:
        if source.named:
            raise
        raise NotATrace(f"{source} is not text") from None
    if not head.strip():
        raise NotATrace(f"{source} is empty")
    for recognises, form in _BY_HEAD:
        if recognises(head):
            return form
    for pattern, what in _NOT_READ.items():
        if re.match(pattern, head):
            raise NotATrace(f"{source} is {what}")
    if records.are_lines(source, head):
        return Format(records.lines, has_fields=False)
    if head.lstrip()[0] in "[{" and source.suffix not in (".csv", ".tsv"):
        return Format(records.document, "item", has_fields=False)
    return Format(delimited.read, has_fields=False, has_nulls=False, fills_user=False)
