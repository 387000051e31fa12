"""Converting the device messages of Traccar, OwnTracks, Overland and OsmAnd into events.

These functions only pick and rename fields. The values are validated later, when the events are
decoded.
"""

from collections.abc import Mapping
from typing import Any

from roamcast.models.tracking.clock import CLOCK_SKEW_MS
from roamcast.models.units import MINUTE_MS
from roamcast.stream.messages.events import UNREADABLE, parse_time

type Event = dict[str, Any]

# A message that was made longer than this after its fix is a heartbeat.
HEARTBEAT_MS = MINUTE_MS

# Every device message has at least one of these keys.
_SIGNS = frozenset(("_type", "device", "position", "fixTime", "location", "locations"))
# These types of OwnTracks message are not fixes.
_OWNTRACKS_OTHERS = (
    *("lwt", "transition", "waypoint", "waypoints", "card", "status"),
    *("beacon", "cmd", "configuration", "dump", "request", "steps"),
)


class Encrypted(Exception):
    """A device message may hold a position, but cannot be read. The text says what to do."""


def events_in(
    message: Any, sender: str | None = None, ignores_topic: bool = False
) -> list[Event] | None:
    """Return the events in a parsed device message, or None if it is in no known format.

    A message that holds no position gives an empty list. `sender` is the user to assign if the
    message names none, and with `ignores_topic` OwnTracks' topic does not count as a name. Raises
    `Encrypted` if the message is.
    """
    if type(message) is not dict or _SIGNS.isdisjoint(message) or {"time", "lat"} <= message.keys():
        return None
    match message:
        case {"_type": "location"}:
            return [_owntracks(message, sender if ignores_topic else _in_topic(message, sender))]
        case {"_type": "encrypted"}:
            raise Encrypted(
                "the message is encrypted: clear the encryption key in OwnTracks' settings, "
                "and use HTTPS to protect it instead"
            )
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


def _last_seen(fixed: Any, made: Any, received: Any = None) -> Any:
    """Return the time of a message's fix, or the time that it was made if it is a heartbeat.

    A device that is still repeats its last fix, which shows that it is still there. A message that
    seems to have been made well after it was `received` comes from a clock in the wrong zone.
    """
    if made is None or made == fixed:
        return fixed
    fixed_ms, made_ms, received_ms = (
        parse_time(time)[0] if type(time) in (str, int, float) else UNREADABLE
        for time in (fixed, made, received)
    )
    is_ahead = 0 < received_ms < made_ms - CLOCK_SKEW_MS
    return made if 0 < fixed_ms < made_ms - HEARTBEAT_MS and not is_ahead else fixed


def _in_topic(message: Event, sender: str | None) -> str:
    """Return the `USER/DEVICE` of an OwnTracks message's MQTT topic, or else the sender.

    Its `tid` field is not used, since that holds only initials and is not unique.
    """
    recorded = "username" in message and f"{message['username']}/{message.get('device', '')}"
    return str(message.get("topic") or recorded or sender or "").removeprefix("owntracks/")


def _owntracks(message: Event, user: str | None) -> Event:
    time = _last_seen(message.get("tst"), message.get("created_at"))
    return _event(user, time, *map(message.get, ("lat", "lon", "acc")))


def _traccar(position: Event, unique_id: Any) -> list[Event]:
    if position.get("valid") is False:
        return []
    user = unique_id or position.get("deviceId")
    time = _last_seen(*map(position.get, ("fixTime", "deviceTime", "serverTime")))
    return [_event(user, time, *map(position.get, ("latitude", "longitude", "accuracy")))]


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
