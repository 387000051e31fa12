"""Google's Timeline: Takeout's raw records and its semantic history, and both phones' exports."""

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
    """Devices are tracked apart. The first is named after the file, and the others after it."""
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
    return tables_of(_timeline(source, "semanticSegments.item"))


def ios(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    return tables_of(_timeline(source, "item"))


def _timeline(source: Source, path: str) -> Iterator[Record]:
    """Google's own visits; or if it has found none, the fixes."""
    has_visits = False
    for n, segment in documents.items(source, path):
        # A deeper level is a shop within a visit to the mall.
        if (visit := at(segment, "visit")) and str(at(visit, "hierarchyLevel") or 0) == "0":
            place, has_visits = at(visit, "topCandidate"), True
            where = at(place, "placeLocation", "latLng") or at(place, "placeLocation")
            stay = _fix(n, source.user, at(segment, "startTime"), where) | _named(place)
            offset_min = at(segment, "startTimeTimezoneUtcOffsetMinutes")
            yield stay | {"until": at(segment, "endTime"), "utc_offset_min": offset_min}
    if not has_visits:
        yield from _fixes(source, path)


def _fixes(source: Source, path: str) -> Iterator[Record]:
    """Raw signals are kept for a month. The paths that are made of them stand in before that."""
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
    """`where` is `10.5°, 20.25°` or `geo:10.5,20.25`."""
    lat, lon, *_ = *_NUMBERS(where if type(where) is str else ""), None, None
    return {LINE: n, "user": user, "time": time, "lat": lat, "lon": lon}


def _later(start: Any, minutes: Any) -> str | None:
    try:
        return (datetime.fromisoformat(start) + timedelta(minutes=float(minutes))).isoformat()
    except (TypeError, ValueError, OverflowError):
        return None


def _e7(item: Any, lat: str = "latitude", lon: str = "longitude") -> Record:
    """Some exports overflowed 32 bits."""
    found = at(item, f"{lat}E7"), at(item, f"{lon}E7")
    degrees = ((n - 2**32 * (n > 1.8e9)) / 1e7 if type(n) is int else None for n in found)
    return dict(zip(("lat", "lon"), degrees, strict=True))


def _named(place: Any) -> Record:
    category = str(at(place, "semanticType") or "").lower().removeprefix("type_").replace(" ", "_")
    return {
        "place": at(place, "placeId") or at(place, "placeID"),
        "category": None if category == "unknown" else category,
    }
