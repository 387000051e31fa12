"""Presenting a user to Home Assistant as a device, through its MQTT discovery."""

from datetime import datetime
from hashlib import blake2b
from importlib.metadata import version

import msgspec

from roamcast.models.history.labels import HOME
from roamcast.models.settings import Settings
from roamcast.relay.notifications import LIKELY
from roamcast.stream.fleet.personal import Subject
from roamcast.stream.messages.encoding import decode_enroute
from roamcast.stream.messages.schema import Forecast

SOMEWHERE_NEW = "somewhere new"
_VERSION = version("roamcast")
# These fields of `State` are sensors, with these options.
_SENSORS: dict[str, dict[str, str]] = {
    "place": {"name": "Place", "icon": "mdi:map-marker"},
    "next_place": {"name": "Next place", "icon": "mdi:map-marker-right"},
    "heading_home": {
        "name": "Heading home",
        "icon": "mdi:home-import-outline",
        "unit_of_measurement": "%",
        "state_class": "measurement",
    },
    "arrives_home": {"name": "Arrives home", "device_class": "timestamp"},
    "leaves": {"name": "Leaves", "device_class": "timestamp"},
}


class State(msgspec.Struct, frozen=True):
    """What Home Assistant shows of a user. A place is given by its label, or else by its id."""

    place: str  # This is `moving` or `elsewhere` unless the user stays at a place.
    next_place: str | None
    heading_home: int | None  # The chance, in per cent, that the next place is home.
    arrives_home: datetime | None
    leaves: datetime | None
    source: str = ""  # The relay that published this, which alone may clear it.


def source_of(payload: bytes | bytearray) -> str | None:
    """Return the relay that published a state, or None if the payload is no state."""
    try:
        return msgspec.json.decode(payload, type=State).source
    except msgspec.DecodeError, UnicodeDecodeError:
        return None


def discovery_topic(prefix: str, user: str) -> str:
    """Return the topic on which Home Assistant looks for a user's device."""
    return f"homeassistant/device/{_device_id(prefix, user)}/config"


def discovery(prefix: str, user: str, state_topic: str, status_topic: str) -> bytes:
    """Return the message that describes a user's device and its sensors."""
    device = _device_id(prefix, user)
    sensors = {
        field: {
            "platform": "sensor",
            "unique_id": f"{device}_{field}",
            "value_template": f"{{{{ value_json.{field} }}}}",
            **options,
        }
        for field, options in _SENSORS.items()
    }
    return msgspec.json.encode(
        {
            "device": {"identifiers": [device], "name": user, "manufacturer": "roamcast"},
            "origin": {"name": "roamcast", "sw_version": _VERSION},
            "state_topic": state_topic,
            "availability_topic": status_topic,
            "components": sensors,
        }
    )


def state_of(subject: Subject, forecast: Forecast | None, settings: Settings, now_ms: int) -> State:
    """Return a user's state now, given their latest forecast at an arrival or a departure."""
    outlook, home = subject.outlook(settings, now_ms, 1), subject.time_to(settings, now_ms, HOME)
    latest = subject.history.latest_enroute
    way = decode_enroute(latest) if latest and outlook.state == "moving" else None
    places = way.places if way else forecast.places if forecast else []
    explores = way.p_explore > places[0].p if way else forecast and forecast.decision == "explore"
    label_of = settings.labeller(subject.history.labels)
    names = [label_of(each.place) or each.place for each in places[:1]]
    p_home = arrives = None
    if home and home.is_there:
        p_home = 0.0
    elif home:
        p_home = sum(each.p for each in places if each.place == home.place)
        on_this_trip = (e.eta.p50 for e in way.places if e.place == home.place) if way else ()
        arrives = next(iter(on_this_trip), home.eta.p50) if p_home >= LIKELY else home.eta.p50
    return State(
        (label_of(outlook.place) or outlook.place) if outlook.place else outlook.state,
        SOMEWHERE_NEW if explores else next(iter(names), None),
        None if p_home is None else round(100 * p_home),
        _to_the_minute(arrives),
        _to_the_minute(outlook.leave.p50 if outlook.leave else None),
    )


def _to_the_minute(time: datetime | None) -> datetime | None:
    return time and time.replace(second=0, microsecond=0)


def _device_id(prefix: str, user: str) -> str:
    """Return a user's id in the few characters that discovery allows."""
    return f"{prefix}_{blake2b(user.encode(), digest_size=8).hexdigest()}"
