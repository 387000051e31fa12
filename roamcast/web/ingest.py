"""Decoding of posted locations, and the reply that each kind of tracking app expects."""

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

SHOWN_REJECTIONS = 100  # The most rejected events that one reply lists.
UNNAMED = "unnamed"  # The user for a device that names nobody, so that its fixes are not lost.
# This finds a line break between two JSON values, which never occurs within one document.
_IS_JSON_LINES = re.compile(rb"[}\]][ \t\r]*+\n\s*+[{\[]").search


def with_plus(time: str) -> str:
    """Restore the plus sign of a UTC offset, which becomes a space if unescaped in a query."""
    return re.sub(r"(:\d\d[\d.]{0,10}) (\d\d(:?\d\d)?)$", r"\1+\2", time)


def is_a_fix(fields: Mapping[str, str]) -> bool:
    """Tell whether the fields of a query or a form include a position."""
    return "lat" in fields or "latitude" in fields or "location" in fields


class Post:
    """One request that posts locations, with its events in time order in `decoded`.

    The locations may be JSON, JSON lines, or the fields of a query or a form. Raises `Refusal` if
    the body has more lines than `MAX_RECORD_EVENTS`.
    """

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
        """Return the HTTP status and the JSON body of the reply.

        `rejected` holds the index and reason of each event that the engine rejected. A tracking app
        gets status 200 even for a bad fix, which it would otherwise send again for ever. Other
        clients get 400 if nothing in the body was an event.
        """
        body, (events, _, sources, unusable, adapted) = self._body, self.decoded
        if not self._is_query and (not body or (adapted and b'"_type"' in body)):
            return 200, []  # OwnTracks expects an empty array.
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
    """Return the user to assign to device messages that name none.

    It comes from the fields, else OwnTracks' user and device, else the basic login name.
    """
    headers = request.headers
    named = fields.get("user") or fields.get("id") or fields.get("deviceid")
    if not named:
        user = headers.get("X-Limit-U") or fields.get("u")
        device = headers.get("X-Limit-D") or fields.get("d")
        if not user and "Authorization" in headers and (basic := basic_auth(request)):
            user = basic.login
        named = "/".join(filter(None, (user, device)))
    return named.encode(errors="replace").decode() or UNNAMED
