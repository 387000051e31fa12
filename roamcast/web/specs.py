"""The OpenAPI description of the HTTP API, and the AsyncAPI description of the Kafka topics.

Their schemas are generated from the message types, whose docstrings become the descriptions.
"""

from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from typing import Any, Literal

import msgspec

from roamcast.models.tracking.loop import Reason
from roamcast.stream.fleet.personal import HOURS, MAX_HOURS, WITHIN_MIN
from roamcast.stream.messages.decoding import MAX_RECORD_BYTES
from roamcast.stream.messages.outlooks import (
    AreaLoad,
    AreaPage,
    Arrivals,
    Outlook,
    PlacePage,
    TimeToPlace,
    UserPage,
)
from roamcast.stream.messages.schema import (
    Correction,
    Enroute,
    Event,
    Forecast,
    OwnPlace,
    Stay,
    Visit,
)
from roamcast.web.api import MAX_PAGE, PAGE, Name
from roamcast.web.rejections import LISTED, Rejection


class Receipt(msgspec.Struct):
    """The reply to a post, which counts the events that were accepted and rejected, and why.

    On a worker, or with the token for posting, `accepted` events are sound in themselves. They may
    still be rejected in the light of their user's other events.
    """

    result: Literal["ok"]
    accepted: int
    rejected: int
    reasons: dict[str, int]
    rejections: list[Rejection]


class StayPage(msgspec.Struct):
    """Some of a user's stays, oldest first. `next` is the next page's `after`, if there is one."""

    stays: list[Stay]
    next: datetime | None


class OwnPlaces(msgspec.Struct):
    """A user's places, the most visited first."""

    places: list[OwnPlace]


class Failure(msgspec.Struct):
    """The reply to a request that failed. `error` says why."""

    error: str


_TYPES = (
    Event,
    Forecast,
    Enroute,
    Visit,
    Correction,
    StayPage,
    OwnPlaces,
    Name,
    Receipt,
    Rejection,
    Failure,
    Outlook,
    TimeToPlace,
    UserPage,
    PlacePage,
    Arrivals,
    AreaPage,
)
_LIMIT = f"The size of the page, from 1 to {MAX_PAGE:,}. The default is {PAGE}"
_TEXT = {"type": "string"}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


_EVENTS = {"anyOf": [_ref("Event"), {"type": "array", "items": _ref("Event")}]}


def _common(title: str, types: Sequence[type]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the `info` object and the schemas that both specifications start from."""
    _, schemas = msgspec.json.schema_components(types, ref_template=_ref("{name}")["$ref"])
    return {"title": title, "version": version("roamcast")}, schemas


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _operation(
    summary: str,
    schema: Any,
    kind: str = "application/json",
    query: dict[str, str] | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Describe one OpenAPI operation, whose reply has this schema and the media type `kind`.

    `query` maps the name of each query parameter to its description.
    """
    failed = {
        "description": "The request failed, and the body says why",
        "content": {"application/json": {"schema": _ref("Failure")}},
    }
    return {
        "summary": summary,
        "parameters": [
            {"name": name, "in": "query", "description": about, "schema": _TEXT}
            for name, about in (query or {}).items()
        ],
        "responses": {
            "200": {"description": "The request succeeded", "content": {kind: {"schema": schema}}},
            "4XX": failed,
            "503": failed,
        },
        **more,
    }


def _event_stream(records: str, schema: str) -> dict[str, Any]:
    """Describe the operation that streams `records`, each of which has the named schema."""
    operation = _operation(
        f"Stream new {records} as server-sent events, each with an id and one {schema} as its data",
        _TEXT,
        "text/event-stream",
        {"user": f"Send only the {records} of the user with this id"},
        description="Two named events carry an id and no record. `position` gives the id to "
        "resume from on a quiet stream, and `gap` says that the stream could not be resumed.",
    )
    about = "Begin with the events that followed this id, or with a `gap` if they are not all held"
    operation["parameters"].append(
        {"name": "Last-Event-ID", "in": "header", "description": about, "schema": _TEXT}
    )
    return operation


def _outlook_paths(user: list[dict[str, Any]]) -> dict[str, Any]:
    """Describe the requests with a horizon. `user` holds the parameter of a user's paths."""
    within = {"within_min": f"The time ahead in minutes. The default is {WITHIN_MIN}"}
    paging = {"after": "The `next` of the page before", "limit": _LIMIT}
    hours = {"hours": f"The time ahead, from 1 to {MAX_HOURS}. The default is {HOURS}"}
    eta = _operation(
        "Get when the user will next arrive at a place",
        _ref("TimeToPlace"),
        query={"place": "The id or the label of one of the user's places", **within},
    )
    eta["parameters"][0]["required"] = True
    outlook = _operation(
        "Get where the user will be at each half hour", _ref("Outlook"), query=hours
    )
    arrivals = _operation(
        "Get who will arrive at the place", _ref("Arrivals"), query=within | paging
    )
    areas = "Get the load of each area, now and in 15, 30 or 60 minutes"
    return {
        "/users/{user}/outlook": {"parameters": user, "get": outlook},
        "/users/{user}/eta": {"parameters": user, "get": eta},
        "/users": {"get": _operation("List all users", _ref("UserPage"), query=paging)},
        "/places": {"get": _operation("List the likely places", _ref("PlacePage"), query=paging)},
        "/places/{place}/arrivals": {"parameters": [user[0] | {"name": "place"}], "get": arrivals},
        "/areas": {"get": _operation(areas, _ref("AreaPage"), query=within | paging)},
    }


def openapi() -> dict[str, Any]:
    """Return the OpenAPI 3.1 document for the HTTP API."""
    info, schemas = _common("roamcast", _TYPES)
    user = [{"name": "user", "in": "path", "required": True, "schema": _TEXT}]
    receipt = {
        "anyOf": [
            _ref("Receipt"),
            {"const": [], "description": "The empty reply that OwnTracks expects"},
        ]
    }
    tracker = {"type": "object", "description": "A message from OwnTracks, Overland or Traccar"}
    body = {
        "description": f"The events to post, in at most {MAX_RECORD_BYTES:,} bytes",
        "content": {"application/json": {"schema": {"anyOf": [*_EVENTS["anyOf"], tracker]}}},
    }
    fix = {
        "id": "The user's id",
        "lat": "The latitude, in degrees",
        "lon": "The longitude, in degrees",
        "accuracy": "The accuracy of the fix, in metres",
    }
    fix |= {
        "timestamp": "The time of the fix, as ISO 8601 or epoch seconds or milliseconds. The "
        "default is the time of the request"
    }
    health = _operation("Check whether the process is healthy", _object(status=_TEXT), security=[])
    health["responses"]["503"] = {
        **health["responses"]["200"],
        "description": "The process is not healthy, and `status` says why",
    }
    return {
        "openapi": "3.1.0",
        "info": info,
        "paths": {
            "/locations": {
                "post": _operation(
                    "Post location events, which are durable by the time of the reply",
                    receipt,
                    query={
                        "user": "The user to assign to OwnTracks' messages, and to other device "
                        "messages that name no user",
                        "notify": "With `false`, `serve` relays nothing of these events",
                    },
                    requestBody=body,
                ),
                "get": _operation(
                    "Post one GPS fix as query parameters, as OsmAnd does", receipt, query=fix
                ),
            },
            "/users/{user}/forecast": {
                "parameters": user,
                "get": _operation(
                    "Get the user's latest forecast",
                    _ref("Forecast"),
                    query={
                        "at": "Forecast where the user would go if they moved at this time, "
                        "given as ISO 8601 or epoch seconds or milliseconds"
                    },
                ),
            },
            "/users/{user}/enroute": {
                "parameters": user,
                "get": _operation(
                    "Get where and when the user's trip will end, or 404 if none is under way",
                    _ref("Enroute"),
                ),
            },
            "/users/{user}/stays": {
                "parameters": user,
                "get": _operation(
                    "Get the user's stays as they are now known, a page at a time",
                    _ref("StayPage"),
                    query={
                        "after": "List only the stays that began after this time",
                        "limit": _LIMIT,
                    },
                ),
            },
            "/users/{user}/places": {
                "parameters": user,
                "get": _operation("Get the user's places, with their labels", _ref("OwnPlaces")),
            },
            "/users/{user}/places/{place}": {
                "parameters": [*user, user[0] | {"name": "place"}],
                "put": _operation(
                    "Name the place that has this id or label",
                    _ref("OwnPlace"),
                    requestBody={"content": {"application/json": {"schema": _ref("Name")}}},
                ),
            },
            "/users/{user}": {
                "parameters": user,
                "get": _operation(
                    "Get everything that is stored about the user", _object(user=_TEXT)
                ),
                "delete": _operation("Erase the user", _object(known={"type": "boolean"})),
            },
            **_outlook_paths(user),
            "/rejections": {
                "get": _operation(
                    f"Get the latest {LISTED:,} rejections, newest first. A worker answers 404, "
                    "and names the topic that has them",
                    {"type": "array", "items": _ref("Rejection")},
                    query={"user": "List only the rejections of the user with this id"},
                )
            },
            "/predictions": {"get": _event_stream("forecasts", "Forecast")},
            "/enroute": {"get": _event_stream("forecasts on the way", "Enroute")},
            "/corrections": {"get": _event_stream("corrections", "Correction")},
            "/backup": {
                "get": _operation(
                    "Get a copy of the state file of `serve`. A worker answers 404",
                    {},
                    "application/vnd.sqlite3",
                )
            },
            "/healthz": {"get": health},
            "/metrics": {
                "get": _operation(
                    "Get this process's metrics in Prometheus format", _TEXT, "text/plain"
                )
            },
        },
        "security": [{}, {"bearer": []}, {"basic": []}, {"query": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "basic": {
                    "type": "http",
                    "scheme": "basic",
                    "description": "Send the token as the password",
                },
                "query": {"type": "apiKey", "in": "query", "name": "token"},
            },
        },
    }


def asyncapi() -> dict[str, Any]:
    """Return the AsyncAPI 3.0 document for the Kafka topics."""
    info, schemas = _common(
        "roamcast's topics", (Event, Forecast, Enroute, Visit, Correction, AreaLoad)
    )
    reasons = [reason.name.lower() for reason in Reason if reason]
    headers = _object(reason={"enum": reasons}, source=_TEXT)
    headers["properties"]["detail"] = _TEXT
    messages: dict[str, dict[str, Any]] = {
        "locations": {"payload": _EVENTS},
        "predictions": {"payload": _ref("Forecast")},
        "enroute": {"payload": _ref("Enroute")},
        "visits": {"payload": _ref("Visit")},
        "corrections": {"payload": _ref("Correction")},
        "areas": {"payload": _ref("AreaLoad")},
        "rejected": {"contentType": "application/octet-stream", "headers": headers},
    }
    key = {"kafka": {"key": {**_TEXT, "description": "The id of the user, or of the area"}}}
    return {
        "asyncapi": "3.0.0",
        "info": info,
        "defaultContentType": "application/json",
        "channels": {
            topic: {
                "address": f"{{namespace}}.{topic}",
                "parameters": {"namespace": {"default": "roamcast"}},
                "messages": {"record": {**message, "bindings": key}},
            }
            for topic, message in messages.items()
        },
        "operations": {
            topic: {
                "action": "receive" if topic == "locations" else "send",
                "channel": {"$ref": f"#/channels/{topic}"},
            }
            for topic in messages
        },
        "components": {"schemas": schemas},
    }
