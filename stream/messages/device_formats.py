"""Converting the device messages of Traccar, OwnTracks, Overland and OsmAnd into events.

These functions only rename fields. The values are validated later, when the events are decoded.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

Event: TypeAlias = dict[str, Any]

# Every device message has at least one of these keys.
_SIGNS = frozenset(("_type", "device", "position", "fixTime", "location", "locations"))
# These types of OwnTracks message are not fixes.
_OWNTRACKS_OTHERS = (
    *("lwt", "transition", "waypoint", "waypoints", "card", "status", "encrypted"),
    *("beacon", "cmd", "configuration", "dump", "request", "steps"),
)


def events_in(message: Any, sender: str | None = None) -> list[Event] | None:
    """Return the events in a parsed device message, or None if it is in no known format.

    A message that holds no position gives an empty list. `sender` is the user to assign if the
    message names none.
    """
    if type(message) is not dict or _SIGNS.isdisjoint(message) or {"time", "lat"} <= message.keys():
        return None
    match message:
        case {"_type": "location"}:
            return [_owntracks(message, sender)]
        case {"_type": kind} if kind in _OWNTRACKS_OTHERS:
            return []
        # This is a Traccar alarm, whose position has been sent before.
        case {"device": dict(), "event": dict()}:
            return []
        case {"position": {"fixTime": _} as position}:
            return _traccar(position, at(message, "device", "uniqueId"))
        case {"fixTime": _, "deviceId": _, "latitude": _}:
            return _traccar(message, None)
        case {"location": {"timestamp": _} as location, "device_id": user} if (
            not {"lat", "latitude"} & location.keys()
        ):
            return _traccar_client(location, user)
        case {"locations": list(features)}:
            return [event for feature in features for event in _overland(feature, sender)]
    return None


def at(value: Any, *keys: str) -> Any:
    """Return the value at a path of keys in nested dicts, or None if there is none."""
    for key in keys:
        value = value.get(key) if type(value) is dict else None
    return value


def _event(user: Any, time: Any, lat: Any, lon: Any, accuracy_m: Any) -> Event:
    return {"user": user, "time": time, "lat": lat, "lon": lon, "accuracy_m": accuracy_m}


def _owntracks(message: Event, sender: str | None) -> Event:
    """Convert an OwnTracks location, whose user is the `USER/DEVICE` of its MQTT topic.

    Its `tid` field is not used, since that holds only initials and is not unique.
    """
    recorded = "username" in message and f"{message['username']}/{message.get('device', '')}"
    user = str(message.get("topic") or recorded or sender or "").removeprefix("owntracks/")
    return _event(user, *map(message.get, ("tst", "lat", "lon", "acc")))


def _traccar(position: Event, unique_id: Any) -> list[Event]:
    if position.get("valid") is False:
        return []
    user = unique_id or position.get("deviceId")
    return [_event(user, *map(position.get, ("fixTime", "latitude", "longitude", "accuracy")))]


def _traccar_client(location: Event, user: Any) -> list[Event]:
    if type(coords := location.get("coords")) is not dict:
        return []
    position = map(coords.get, ("latitude", "longitude", "accuracy"))
    return [_event(user, location.get("timestamp"), *position)]


def _overland(feature: Any, sender: str | None) -> list[Event]:
    """Convert one of Overland's features. Its actions, visits and trips give no event."""
    match feature:
        case {"properties": {"action": _} | {"type": "trip"}}:
            return []
        case {"geometry": {"coordinates": [lon, lat, *_]}, "properties": dict(known)}:
            user = known.get("device_id") or known.get("unique_id") or sender
            return [
                _event(user, known.get("timestamp"), lat, lon, known.get("horizontal_accuracy"))
            ]
        case {"type": "Feature"}:
            return []
    return [_event(sender, None, None, None, None)]


def of_query(fields: Mapping[str, str], sender: str | None, now_ms: int) -> list[Event]:
    """Return the event in a query string or form of OsmAnd's protocol, unless marked invalid.

    GPSLogger can be set to write this protocol too. `sender` is the event's user, and `now_ms` is
    its time if the fields give none.
    """
    if fields.get("valid", "").lower() in ("false", "0"):
        return []

    def first(*names: str) -> str | None:
        return next(filter(None, map(fields.get, names)), None)

    lat, _, lon = fields.get("location", "").partition(",")
    # The OsmAnd app puts its accuracy in metres in `hdop`. A true HDOP from another sender is so
    # small that reading it as metres changes nothing.
    accuracy_m = first("accuracy_m", "accuracy", "acc", "hdop")
    lat, lon = first("lat", "latitude") or lat, first("lon", "lng", "longitude") or lon
    event = _event(sender, first("time", "timestamp") or now_ms, lat, lon, accuracy_m)
    return [event | {name: first(name) for name in ("place", "category", "until")}]
