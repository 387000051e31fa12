"""This module reads JSON, either as lines or as one document.

The items may be plain objects, GeoJSON features, or the device messages of tracking apps.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any

import orjson
import polars as pl

from roamcast.stream.messages import device_formats
from roamcast.traces.formats import documents
from roamcast.traces.formats.raw import CRS, LINE, Record, tables_of, unreadable
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source

is_recorder = re.compile(r"\s*\d{4}-\d\d-\d\dT[\d:]+Z?[\t ]+\S*[\t ]+\{").match
_NOT_POSITIONS = "messages that hold no valid position"
_CRS = re.compile(r'"crs"\s*:\s*\{[^}]*"name"\s*:\s*"([^"]+)"').search


def are_lines(source: Source, head: str) -> bool:
    """Return whether a file that begins with `head` is JSON lines, rather than one document."""
    first, _, rest = head.strip().partition("\n")
    if first.strip() in ("[", "{"):
        return False
    if source.suffix in (".jsonl", ".ndjson"):
        return not (first.startswith("[") and first.rstrip().endswith(","))
    return first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{")


def lines(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield a file of JSON lines as raw tables. A line that is not JSON is marked as unreadable."""
    return tables_of(_parsed(_lines(source), source))


def recorder(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the locations in an OwnTracks Recorder `.rec` file as raw tables.

    Each line has a time, a subtopic and a device message, separated by tabs or spaces.
    """

    def located() -> Iterator[tuple[int, str]]:
        for line, text in _lines(source):
            match text.split(None, 2):
                case [_, "*", message]:
                    yield line, message
                case [_, _, message] if message.startswith("{"):
                    source.left_out[_NOT_POSITIONS] += 1
                case _:
                    yield line, text

    return tables_of(_parsed(located(), source))


def document(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the events in one JSON document as raw tables, with any coordinate system it names."""
    head = source.head()
    items = documents.items(source, path := documents.path_of_items(source, hints.columns))
    # Overland's features are recognised only by the `locations` around them, so each keeps that.
    if path == "locations.item" and '"Feature"' in head:
        items = ((n, {"locations": [feature]}) for n, feature in items)
    elif not path:
        rows = (
            row
            for _, item in documents.items(source, "")
            for row in documents.rows_in(item, hints.columns)
        )
        items = enumerate(rows, 1)
    tables = tables_of(record for n, item in items for record in _records(n, item, source))
    if (crs := _CRS(head)) and not crs[1].endswith(("CRS84", ":4326")):
        return (rows.with_columns(pl.lit(crs[1]).alias(CRS)) for rows in tables)
    return tables


def _lines(source: Source) -> Iterator[tuple[int, str]]:
    for first, block in source.blocks(1 << 20):
        yield from enumerate(block.split("\n"), first)


def _parsed(texts: Iterable[tuple[int, str]], source: Source) -> Iterator[Record]:
    """Yield the records in numbered lines of JSON, each of which holds an item or an array."""
    for line, text in texts:
        try:
            item = orjson.loads(text.lstrip("\ufeff"))
        except orjson.JSONDecodeError as error:
            if text.strip():
                yield unreadable(line, "not_json", f"not JSON ({error.msg})", text)
        else:
            for element in item if type(item) is list else (item,):
                yield from _records(line, element, source)


def _records(line: int, item: Any, source: Source) -> list[Record]:
    """Return the records in one item, which is a device message, a feature or a plain object."""
    if type(item) is not dict:
        text = str(item)[:10_000]
        return [] if item is None else [unreadable(line, "bad_field", "not an object", text)]
    try:
        records = device_formats.events_in(item, source.user)
    except device_formats.Encrypted as why:
        return [unreadable(line, "encrypted", str(why), orjson.dumps(item).decode())]
    if records is None:
        records = _of_feature(item) if item.get("type") == "Feature" else [item]
    else:
        sent = len(batch) if type(batch := item.get("locations")) is list else 1
        source.left_out[_NOT_POSITIONS] += max(sent - len(records), 0)
    for record in records:
        record[LINE] = line
    return records


def _of_feature(feature: Record) -> list[Record]:
    """Return a record for a GeoJSON point, or for each point of a line that has a time for each.

    Any other feature gives one record that is rejected later.
    """
    match feature.get("geometry"), feature.get("properties"):
        case {"type": "Point", "coordinates": [lon, lat, *_]}, dict(properties):
            return [_at(properties, lat, lon)]
        case {"type": "LineString" | "MultiLineString" as kind, "coordinates": list(points)}, (
            {"coordTimes": list(times)}
            | {"coordinateProperties": {"times": list(times)}}
            | {"times": list(times)}
            | {"timestamps": list(times)}
        ) if len(times) == len(points):
            lines = zip(points, times, strict=True) if kind != "LineString" else [(points, times)]
            shared = {k: v for k, v in feature["properties"].items() if type(v) not in (list, dict)}
            shared["feature"] = feature.get("id")
            return [
                record
                for points, times in (map(_listed, line) for line in lines)
                for point, time in zip_longest(points, times)
                for record in _of_feature(
                    {
                        "geometry": {"type": "Point", "coordinates": point},
                        "properties": shared | {"time": time},
                    }
                )
            ]
        case {"type": str(kind)}, _ if kind != "Point":
            why = f"it is a {kind[:20]}, not a point or a line with a time for each point"
            return [unreadable(0, "bad_field", why, orjson.dumps(feature).decode()[:10_000])]
        case _, dict(properties):
            return [_at(properties, None, None)]
    return [_at({}, None, None)]


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def _at(properties: Record, lat: object, lon: object) -> Record:
    """Return the properties with `lat` and `lon` in place of any position that they held."""
    others = {k: v for k, v in properties.items() if k.lower() not in ("lat", "lon")}
    return {**others, "lat": lat, "lon": lon}
