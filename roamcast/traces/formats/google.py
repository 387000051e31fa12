"""This module reads Google Timeline exports, from Takeout and from Android and iOS phones."""

import re
from bisect import bisect
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Any

import polars as pl

from roamcast.models.units import HOUR_MS
from roamcast.stream.messages.device_formats import at
from roamcast.stream.messages.events import parse_time
from roamcast.traces.formats import documents
from roamcast.traces.formats.raw import LINE, Record, tables_of
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source

is_records = re.compile(r'(?s)\s*\{\s*"locations"\s*:.*"latitudeE7"').match
is_semantic = re.compile(r'\s*\{\s*"timelineObjects"').match
is_android = re.compile(r'\s*\{\s*"(semanticSegments|rawSignals|userLocationProfile)"').match
is_ios = re.compile(r'(?s)\s*\[(?=.*"startTime").*"geo:').match

GAP_MS = 2 * HOUR_MS  # A longer time between visits is more than a journey, so its fixes are read.
_JOURNEYS = "Google's journeys between visits"
_COVERED = "Google's fixes from hours that its visits or raw signals cover"
_NUMBERS = re.compile(r"-?\d+(?:\.\d+)?").findall


def records(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the fixes in Takeout's raw location records, with each device as a separate user.

    The first device takes the file's user name. Each other device is named USER/DEVICE.
    """
    users: dict[str, str] = {}

    def fix(n: int, item: Any) -> Record:
        device = str(at(item, "deviceTag"))
        if device not in users:
            users[device] = f"{source.user}/{device}" if users else source.user
        time = at(item, "timestamp") or at(item, "timestampMs")
        accuracy_m = at(item, "accuracy")
        return {LINE: n, "user": users[device], "time": time, **_e7(item), "accuracy_m": accuracy_m}

    return tables_of(fix(*found) for found in documents.items(source, "locations.item"))


def semantic(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the place visits in Takeout's semantic location history, as stays with an end."""

    def stay(n: int, visit: Any) -> Record:
        start, end = (
            at(visit, "duration", f"{edge}Timestamp") or at(visit, "duration", f"{edge}TimestampMs")
            for edge in ("start", "end")
        )
        place = at(visit, "location")
        position = _e7(place) if at(place, "latitudeE7") else _e7(visit, "centerLat", "centerLng")
        return {
            LINE: n,
            "user": source.user,
            "time": start,
            "until": end,
            **position,
            **_named(place),
        }

    def stays() -> Iterator[Record]:
        for n, item in documents.items(source, "timelineObjects.item"):
            if visit := at(item, "placeVisit"):
                yield stay(n, visit)
            else:
                source.left_out[_JOURNEYS] += 1

    return tables_of(stays())


def android(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the visits in an Android phone's export, and its fixes where it has no visits."""
    return tables_of(_timeline(source, "semanticSegments.item"))


def ios(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the visits in an iPhone's export, and its fixes where it has no visits."""
    return tables_of(_timeline(source, "item"))


def _timeline(source: Source, path: str) -> Iterator[Record]:
    """Yield the visits in the segments at `path`, then raw signals, then the points of paths.

    All three may tell of the same hours, so each is used only where those before it are silent.
    """
    spans_ms: list[tuple[int, int]] = []
    for records in _visits(source, path), _signals(source), (paths := _paths(source, path)):
        is_covered = _cover(spans_ms)
        for record in records:
            if is_covered(time_ms := parse_time(str(record["time"]))[0]):
                source.left_out[_COVERED] += 1
                continue
            if time_ms > 0 and records is not paths:
                spans_ms.append((time_ms, max(time_ms, parse_time(str(record.get("until")))[0])))
            yield record


def _cover(spans_ms: list[tuple[int, int]]) -> Callable[[int], bool]:
    """Return a test of whether a time is in one of the spans, or in a short gap between two."""
    edges_ms: list[int] = []
    for start_ms, end_ms in sorted(spans_ms):
        if edges_ms and start_ms - edges_ms[-1] < GAP_MS:
            edges_ms[-1] = max(edges_ms[-1], end_ms + 1)
        else:
            edges_ms += start_ms, end_ms + 1
    return lambda time_ms: bisect(edges_ms, time_ms) % 2 == 1


def _visits(source: Source, path: str) -> Iterator[Record]:
    for n, segment in documents.items(source, path):
        if not (visit := at(segment, "visit")):
            source.left_out[_JOURNEYS] += bool(at(segment, "activity"))
        elif str(at(visit, "hierarchyLevel") or 0) != "0":
            source.left_out["Google's visits within a visit, such as a shop in a mall"] += 1
        else:
            place = at(visit, "topCandidate")
            where = at(place, "placeLocation", "latLng") or at(place, "placeLocation")
            stay = _fix(n, source.user, at(segment, "startTime"), where) | _named(place)
            offset_min = at(segment, "startTimeTimezoneUtcOffsetMinutes")
            yield stay | {"until": at(segment, "endTime"), "utc_offset_min": offset_min}


def _signals(source: Source) -> Iterator[Record]:
    for n, signal in documents.items(source, "rawSignals.item"):
        if position := at(signal, "position"):
            where = at(position, "LatLng") or at(position, "latLng")
            fix = _fix(n, source.user, at(position, "timestamp"), where)
            yield fix | {"accuracy_m": at(position, "accuracyMeters")}
        else:
            source.left_out["Google's raw signals that are not positions"] += 1


def _paths(source: Source, path: str) -> Iterator[Record]:
    for n, segment in documents.items(source, path):
        points = at(segment, "timelinePath")
        for point in points if type(points) is list else ():
            time = at(point, "time") or _later(
                at(segment, "startTime"), at(point, "durationMinutesOffsetFromStartTime")
            )
            yield _fix(n, source.user, time, at(point, "point"))


def _fix(n: int, user: str, time: object, where: object) -> Record:
    """Return a fix's record, given `where` as text like `10.5°, 20.25°` or `geo:10.5,20.25`."""
    lat, lon, *_ = *_NUMBERS(where if type(where) is str else ""), None, None
    return {LINE: n, "user": user, "time": time, "lat": lat, "lon": lon}


def _later(start: Any, minutes: Any) -> str | None:
    """Return the ISO 8601 time that is `minutes` after `start`, or None if either is invalid."""
    try:
        return (datetime.fromisoformat(start) + timedelta(minutes=float(minutes))).isoformat()
    except TypeError, ValueError, OverflowError:
        return None


def _e7(item: Any, lat: str = "latitude", lon: str = "longitude") -> Record:
    """Return `lat` and `lon` from fields in degrees times 10^7, undoing any 32-bit overflow."""
    found = at(item, f"{lat}E7"), at(item, f"{lon}E7")
    degrees = ((n - 2**32 * (n > 1.8e9)) / 1e7 if type(n) is int else None for n in found)
    return dict(zip(("lat", "lon"), degrees, strict=True))


def _named(place: Any) -> Record:
    """Return the `place` and `category` fields of one of Google's places."""
    category = str(at(place, "semanticType") or "").lower().removeprefix("type_").replace(" ", "_")
    return {
        "place": at(place, "placeId") or at(place, "placeID"),
        "category": None if category == "unknown" else category,
    }
