"""This module reads Google Timeline exports, from Takeout and from Android and iOS phones."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import polars as pl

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

    visits = (
        (n, at(item, "placeVisit")) for n, item in documents.items(source, "timelineObjects.item")
    )
    return tables_of(stay(n, visit) for n, visit in visits if visit)


def android(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the visits in an Android phone's export, or its fixes if it has no visits."""
    return tables_of(_timeline(source, "semanticSegments.item"))


def ios(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield the visits in an iPhone's export, or its fixes if it has no visits."""
    return tables_of(_timeline(source, "item"))


def _timeline(source: Source, path: str) -> Iterator[Record]:
    """Yield the visits that Google found in the segments at `path`, or else the fixes."""
    has_visits = False
    for n, segment in documents.items(source, path):
        # Deeper levels are skipped: they are visits within a visit, such as a shop in a mall.
        if (visit := at(segment, "visit")) and str(at(visit, "hierarchyLevel") or 0) == "0":
            place, has_visits = at(visit, "topCandidate"), True
            where = at(place, "placeLocation", "latLng") or at(place, "placeLocation")
            stay = _fix(n, source.user, at(segment, "startTime"), where) | _named(place)
            offset_min = at(segment, "startTimeTimezoneUtcOffsetMinutes")
            yield stay | {"until": at(segment, "endTime"), "utc_offset_min": offset_min}
    if not has_visits:
        yield from _fixes(source, path)


def _fixes(source: Source, path: str) -> Iterator[Record]:
    """Yield the raw signals, and then the points of timeline paths that are older than those.

    Google keeps raw signals for only a month. The paths that it derives from them go further back.
    """
    first_ms = float("inf")
    for n, signal in documents.items(source, "rawSignals.item"):
        if position := at(signal, "position"):
            time = at(position, "timestamp")
            if (time_ms := parse_time(str(time))[0]) > 0:
                first_ms = min(first_ms, time_ms)
            where = at(position, "LatLng") or at(position, "latLng")
            yield _fix(n, source.user, time, where) | {"accuracy_m": at(position, "accuracyMeters")}
    for n, segment in documents.items(source, path):
        points = at(segment, "timelinePath")
        for point in points if type(points) is list else ():
            time = at(point, "time") or _later(
                at(segment, "startTime"), at(point, "durationMinutesOffsetFromStartTime")
            )
            if parse_time(str(time))[0] < first_ms:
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
