"""Posted locations, in whatever way a tracker sends them, and the reply that it expects."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl

import orjson
from aiohttp import web

from roamcast.stream import clock
from roamcast.stream.messages import device_formats
from roamcast.stream.messages.decoding import MAX_RECORD_EVENTS, Decoded, decode
from roamcast.web.auth import Refusal, basic_auth

SHOWN_REJECTIONS = 100
UNNAMED = "unnamed"  # a tracker that names nobody would otherwise lose its fixes
_IS_JSON_LINES = re.compile(rb"[}\]][ \t\r]*+\n\s*+[{\[]").search  # never within one document


def with_plus(time: str) -> str:
    """In a query, a plus sign that was not escaped has become a space."""
    return re.sub(r"(:\d\d[\d.]{0,10}) (\d\d(:?\d\d)?)$", r"\1+\2", time)


def is_a_fix(fields: Mapping[str, str]) -> bool:
    return "lat" in fields or "latitude" in fields or "location" in fields


class Post:
    def __init__(self, request: web.Request, body: bytes) -> None:
        now_ms = clock.now_ms()
        self._body = body = body.removeprefix(b"\xef\xbb\xbf").strip()
        fields: Mapping[str, str] = request.query
        if is_json := body.startswith((b"{", b"[")):
            values = (
                list(filter(bytes.strip, body.split(b"\n")))
                if b"\n" in body and _IS_JSON_LINES(body)
                else [body]
            )
        else:
            fields = {**fields, **dict(parse_qsl(body.decode(errors="replace")))}
            values = [body] if body else []
        sender = _sender(request, fields)
        self._is_query = not is_json and (is_a_fix(fields) or "id" in fields)
        if self._is_query:
            fields = {name: with_plus(value) for name, value in fields.items()}
            values = list(map(orjson.dumps, device_formats.of_query(fields, sender, now_ms)))
        if len(values) > MAX_RECORD_EVENTS:
            raise Refusal(413, f"a body may have {MAX_RECORD_EVENTS:,} events at most")
        self.decoded: Decoded = decode(
            values, now_ms, [sender] * len(values), as_one=True
        ).in_time_order()

    def reply(self, rejected: Sequence[tuple[int, str]]) -> tuple[int, Any]:
        """Trackers send again for ever unless it is 200, so they are never told of a bad fix."""
        body, (events, _, sources, unusable, adapted) = self._body, self.decoded
        if not self._is_query and (not body or (adapted and b'"_type"' in body)):
            return 200, []  # OwnTracks
        faults: list[tuple[str, str | None, bytes]]
        faults = [(u.reason.name.lower(), u.detail, u.data) for u in unusable[:SHOWN_REJECTIONS]]
        faults += [(why, None, sources[event]) for event, why in rejected[:SHOWN_REJECTIONS]]
        failed = unusable and not sources and not (self._is_query or adapted)
        return 400 if failed else 200, {
            **({"error": unusable[0].detail} if failed else {"result": "ok"}),
            "accepted": len(events) - len(rejected),
            "rejected": len(unusable) + len(rejected),
            "rejections": [
                {"reason": reason, "detail": detail, "event": data[:500].decode(errors="replace")}
                for reason, detail, data in faults[:SHOWN_REJECTIONS]
            ],
        }


def _sender(request: web.Request, fields: Mapping[str, str]) -> str:
    """Who it is from, for messages that do not say."""
    headers = request.headers
    named = fields.get("user") or fields.get("id") or fields.get("deviceid")
    if not named:
        user = headers.get("X-Limit-U") or fields.get("u")
        device = headers.get("X-Limit-D") or fields.get("d")
        if not user and "Authorization" in headers and (basic := basic_auth(request)):
            user = basic.login
        named = "/".join(filter(None, (user, device)))
    return named.encode(errors="replace").decode() or UNNAMED
