"""The messages that roamcast publishes, as JSON. docs/messages.md describes each field."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeAlias

import orjson

from roamcast.models.history import History, Visit
from roamcast.models.prediction import Prediction
from roamcast.models.purpose import profile
from roamcast.models.units import SECOND_MS

Trigger: TypeAlias = Literal["arrived", "departed"]


class Message(NamedTuple):
    user: str
    json: bytes


class Arrival(NamedTuple):
    user: str
    number: int
    visit: Visit


def forecast(
    user: str, history: History, trigger: Trigger, time_ms: int, model: str, prediction: Prediction
) -> Message:
    place, lat, lon = history.spots[history.here]
    leave = prediction.leave_ms
    fields = {
        "id": f"{_visit_id(user, history.since_ms, place)}/{trigger}/{model}",
        "user": user,
        "visit": history.n_visits,
        "trigger": trigger,
        "time": _moment(time_ms),
        "model": model,
        "profile": profile(history.exploration_ratio),
        "at": {
            "place": place,
            "lat": lat,
            "lon": lon,
            "since": _moment(history.since_ms),
            "move": _move(history.stmp.exploring),
        },
        "decision": _move(prediction.explore),
        "p_explore": prediction.p_explore,
        "places": prediction.places,
        "zone": prediction.zone,
        "leave": leave and dict(zip(("p10", "p50", "p90"), map(_moment, leave), strict=True)),
    }
    return Message(user, orjson.dumps(fields, option=orjson.OPT_UTC_Z))


def visit(arrival: Arrival) -> Message:
    user, number, visit = arrival
    fields = {
        "id": _visit_id(user, visit.since_ms, visit.place),
        "user": user,
        "visit": number,
        "time": _moment(visit.time_ms),
        "place": visit.place,
        "lat": visit.lat,
        "lon": visit.lon,
        "since": _moment(visit.since_ms),
        "move": _move(visit.explored),
        "utc_offset_min": visit.utc_offset_min,
        "category": visit.category,
    }
    return Message(user, orjson.dumps(fields, option=orjson.OPT_UTC_Z))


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
