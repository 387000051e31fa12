"""The messages that roamcast publishes, as JSON. docs/messages.md describes each field."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeAlias

import orjson

from roamcast.models.base import Prediction
from roamcast.models.history.history import Arrival, History, place_key
from roamcast.models.history.purpose import profile
from roamcast.models.units import SECOND_MS
from roamcast.stream.messages.schema import decode_visit

Trigger: TypeAlias = Literal["arrived", "departed", "asked"]


class Message(NamedTuple):
    user: str
    json: bytes


class Standing(NamedTuple):
    """Where a user is when a forecast is made."""

    user: str
    number: int
    trigger: Trigger
    time_ms: int
    profile: str
    spot: tuple[str, float, float]
    since_ms: int
    explored: bool

    @classmethod
    def of(cls, user: str, history: History, trigger: Trigger, time_ms: int) -> "Standing":
        kind, spot = profile(history.exploration_ratio), history.spots[history.here]
        explored = history.stmp.exploring
        return cls(user, history.n_visits, trigger, time_ms, kind, spot, history.since_ms, explored)


class NumberedArrival(NamedTuple):
    user: str
    number: int
    profile: str
    visit: Arrival

    @property
    def standing(self) -> Standing:
        user, number, kind, v = self
        spot = v.place, v.lat, v.lon
        return Standing(user, number, "arrived", v.time_ms, kind, spot, v.since_ms, v.explored)


def forecast(standing: Standing, model: str, prediction: Prediction) -> Message:
    user, number, trigger, time_ms, kind, (place, lat, lon), since_ms, explored = standing
    leave = prediction.leave_ms
    fields = {
        "id": f"{_visit_id(user, since_ms, place)}/{trigger}/{model}",
        "user": user,
        "visit": number,
        "trigger": trigger,
        "time": _moment(time_ms),
        "model": model,
        "profile": kind,
        "at": {
            "place": place,
            "lat": lat,
            "lon": lon,
            "since": _moment(since_ms),
            "move": _move(explored),
        },
        "decision": _move(prediction.explore),
        "p_explore": prediction.p_explore,
        "places": prediction.places,
        "zone": prediction.zone,
        "leave": leave and dict(zip(("p10", "p50", "p90"), map(_moment, leave), strict=True)),
        "activity": prediction.activity,
    }
    return Message(user, orjson.dumps(fields, option=orjson.OPT_UTC_Z))


def visit(arrival: NumberedArrival) -> Message:
    user, number, kind, visit = arrival
    fields = {
        "id": _visit_id(user, visit.since_ms, visit.place),
        "user": user,
        "visit": number,
        "time": _moment(visit.time_ms),
        "profile": kind,
        "place": visit.place,
        "lat": visit.lat,
        "lon": visit.lon,
        "since": _moment(visit.since_ms),
        "move": _move(visit.explored),
        "utc_offset_min": visit.utc_offset_min,
        "category": visit.category,
    }
    return Message(user, orjson.dumps(fields, option=orjson.OPT_UTC_Z))


def parse_visit(json: bytes) -> NumberedArrival:
    v = decode_visit(json)
    since_ms, time_ms = (round(moment.timestamp() * SECOND_MS) for moment in (v.since, v.time))
    spot, explored = (v.place, v.lat, v.lon), v.move == "explore"
    found = Arrival(
        *spot, v.category, since_ms, time_ms, v.utc_offset_min, explored, place_key(*spot)
    )
    return NumberedArrival(v.user, v.visit, v.profile, found)


def lines(messages: Iterable[Message]) -> bytes:
    return b"\n".join([*(message.json for message in messages), b""])


def _moment(time_ms: int) -> datetime:
    return datetime.fromtimestamp(time_ms / SECOND_MS, UTC)


def _move(explore: bool) -> str:
    return "explore" if explore else "return"


def _visit_id(user: str, since_ms: int, place: str) -> str:
    return f"{_escaped(user)}/{since_ms}/{_escaped(place)}"


def _escaped(name: str) -> str:
    """Keep a slash in a name from making two ids the same."""
    return name.replace("%", "%25").replace("/", "%2F")
