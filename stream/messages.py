"""The messages that roamcast publishes: forecasts and visits."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal, TypeAlias, TypedDict

import orjson

from roamcast.models.history import History, Visit
from roamcast.models.prediction import Candidate, Prediction, Zone
from roamcast.models.purpose import profile

Trigger: TypeAlias = Literal["arrived", "departed"]
Move: TypeAlias = Literal["explore", "return"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


class At(TypedDict):
    place: str
    lat: float
    lon: float
    since: datetime
    move: Move


class Leave(TypedDict):
    p10: datetime
    p50: datetime
    p90: datetime


class Forecast(TypedDict):
    id: str
    user: str
    visit: int
    trigger: Trigger
    time: datetime
    model: str
    profile: str
    at: At
    decision: Move
    p_explore: float | None
    places: list[Candidate]
    zone: Zone | None
    leave: Leave | None


class VisitMessage(At):
    id: str
    user: str
    visit: int
    time: datetime
    utc_offset_min: int
    category: str | None


encode = partial(orjson.dumps, option=orjson.OPT_UTC_Z)
encode_line = partial(orjson.dumps, option=orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE)


def forecast(
    user: str, history: History, trigger: Trigger, time_ms: int, model: str, prediction: Prediction
) -> Forecast:
    place = history.names[history.here]
    lat, lon = history.position(history.here)
    leave_ms = prediction.leave_ms
    return {
        "id": f"{_visit_id(user, history.since_ms, place)}/{trigger}/{model}",
        "user": user,
        "visit": history.n_visits,
        "trigger": trigger,
        "time": moment(time_ms),
        "model": model,
        "profile": profile(history.exploration_ratio),
        "at": {
            "place": place,
            "lat": lat,
            "lon": lon,
            "since": moment(history.since_ms),
            "move": _move(history.stmp.exploring),
        },
        "decision": _move(prediction.explore),
        "p_explore": prediction.p_explore,
        "places": prediction.places,
        "zone": prediction.zone,
        "leave": None
        if leave_ms is None
        else {"p10": moment(leave_ms[0]), "p50": moment(leave_ms[1]), "p90": moment(leave_ms[2])},
    }


def visit(user: str, number: int, time_ms: int, visit: Visit) -> VisitMessage:
    return {
        "id": _visit_id(user, visit.since_ms, visit.place),
        "user": user,
        "visit": number,
        "time": moment(time_ms),
        "place": visit.place,
        "lat": visit.lat,
        "lon": visit.lon,
        "since": moment(visit.since_ms),
        "move": _move(visit.explored),
        "utc_offset_min": visit.utc_offset_min,
        "category": visit.category,
    }


def moment(time_ms: int) -> datetime:
    return _EPOCH + time_ms * _MILLISECOND


def _move(explore: bool) -> Move:
    return "explore" if explore else "return"


def _visit_id(user: str, since_ms: int, place: str) -> str:
    return f"{_escaped(user)}/{since_ms}/{_escaped(place)}"


def _escaped(name: str) -> str:
    """Keep a slash in a name from making two ids the same."""
    return name.replace("%", "%25").replace("/", "%2F")
