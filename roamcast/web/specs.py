"""OpenAPI for HTTP and AsyncAPI for the topics, with schemas made from the messages' types."""

from importlib.metadata import version
from typing import Any, Literal

import msgspec

from roamcast.models.tracking.loop import Reason
from roamcast.stream.messages.decoding import MAX_RECORD_BYTES
from roamcast.stream.messages.schema import Event, Forecast, Visit


class Rejection(msgspec.Struct):
    """An event that was not used, cut to 500 bytes."""

    reason: str
    detail: str | None
    event: str


class Receipt(msgspec.Struct):
    """On a worker, `accepted` events are on Kafka, and may still be rejected from there."""

    result: Literal["ok"]
    accepted: int
    rejected: int
    rejections: list[Rejection]


class Failure(msgspec.Struct):
    """Why a request failed."""

    error: str


_TYPES = Event, Forecast, Visit, Receipt, Failure
_TEXT = {"type": "string"}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


_EVENTS = {"anyOf": [_ref("Event"), {"type": "array", "items": _ref("Event")}]}


def _common(title: str) -> tuple[dict[str, str], dict[str, Any]]:
    _, schemas = msgspec.json.schema_components(_TYPES, ref_template=_ref("{name}")["$ref"])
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
    failed = {
        "description": "Why not",
        "content": {"application/json": {"schema": _ref("Failure")}},
    }
    return {
        "summary": summary,
        "parameters": [
            {"name": name, "in": "query", "description": about, "schema": _TEXT}
            for name, about in (query or {}).items()
        ],
        "responses": {
            "200": {"description": "Done", "content": {kind: {"schema": schema}}},
            "4XX": failed,
            "503": failed,
        },
        **more,
    }


def openapi() -> dict[str, Any]:
    info, schemas = _common("roamcast")
    user = [{"name": "user", "in": "path", "required": True, "schema": _TEXT}]
    receipt = {"anyOf": [_ref("Receipt"), {"const": [], "description": "For OwnTracks"}]}
    tracker = {"type": "object", "description": "A message of OwnTracks, Overland or Traccar"}
    body = {
        "description": f"Up to {MAX_RECORD_BYTES:,} bytes",
        "content": {"application/json": {"schema": {"anyOf": [*_EVENTS["anyOf"], tracker]}}},
    }
    fix = {"id": "The user", "lat": "Degrees", "lon": "Degrees", "accuracy": "Metres"}
    fix |= {"timestamp": "ISO 8601, or epoch seconds or milliseconds; by default, now"}
    health = _operation("Whether the process is working", _object(status=_TEXT), security=[])
    health["responses"]["503"] = {**health["responses"]["200"], "description": "What ails it"}
    return {
        "openapi": "3.1.0",
        "info": info,
        "paths": {
            "/locations": {
                "post": _operation(
                    "Post events, which are durable by the time of the reply",
                    receipt,
                    query={"user": "For trackers' messages that name none"},
                    requestBody=body,
                ),
                "get": _operation("Post one fix, as OsmAnd does", receipt, query=fix),
            },
            "/users/{user}/forecast": {
                "parameters": user,
                "get": _operation(
                    "The user's forecast",
                    _ref("Forecast"),
                    query={"at": "Where would they go, if they moved at this time?"},
                ),
            },
            "/users/{user}": {
                "parameters": user,
                "get": _operation("All that is held about the user", _object(user=_TEXT)),
                "delete": _operation("Erase the user", _object(known={"type": "boolean"})),
            },
            "/predictions": {
                "get": _operation(
                    "Server-sent events from now on. The data of each is a Forecast",
                    _TEXT,
                    "text/event-stream",
                    {"user": "Only this user's"},
                )
            },
            "/healthz": {"get": health},
            "/metrics": {"get": _operation("For Prometheus", _TEXT, "text/plain")},
        },
        "security": [{}, {"bearer": []}, {"basic": []}, {"query": []}],
        "components": {
            "schemas": schemas,
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "basic": {"type": "http", "scheme": "basic", "description": "As the password"},
                "query": {"type": "apiKey", "in": "query", "name": "token"},
            },
        },
    }


def asyncapi() -> dict[str, Any]:
    info, schemas = _common("roamcast's topics")
    reasons = [reason.name.lower() for reason in Reason if reason]
    headers = _object(reason={"enum": reasons}, source=_TEXT)
    headers["properties"]["detail"] = _TEXT
    messages: dict[str, dict[str, Any]] = {
        "locations": {"payload": _EVENTS},
        "predictions": {"payload": _ref("Forecast")},
        "visits": {"payload": _ref("Visit")},
        "rejected": {"contentType": "application/octet-stream", "headers": headers},
    }
    key = {"kafka": {"key": {**_TEXT, "description": "The user"}}}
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
        "components": {"schemas": {k: v for k, v in schemas.items() if k not in _HTTP_ONLY}},
    }


_HTTP_ONLY = "Receipt", "Rejection", "Failure"
