"""Decoding of posted locations, and the reply that each kind of tracking app expects."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any
from urllib.parse import parse_qsl

import orjson
from aiohttp import web

from roamcast.models.tracking.loop import Reason, screen
from roamcast.stream import clock
from roamcast.stream.messages import device_formats
from roamcast.stream.messages.decoding import MAX_RECORD_EVENTS, Decoded, decode
from roamcast.web.auth import Refusal, basic_auth
from roamcast.web.rejections import rejections_in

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
        named = fields.get("user") or fields.get("id") or fields.get("deviceid")
        sender = (named or _login(request, fields)).encode(errors="replace").decode() or UNNAMED
        self._is_query = not is_json and (is_a_fix(fields) or "id" in fields)
        if self._is_query:
            fields = {name: with_plus(value) for name, value in fields.items()}
            values = list(map(orjson.dumps, device_formats.of_query(fields, sender, now_ms)))
        if len(values) > MAX_RECORD_EVENTS:
            raise Refusal(413, f"a body may have {MAX_RECORD_EVENTS:,} events at most")
        self.decoded: Decoded = decode(
            values, now_ms, [sender] * len(values), as_one=True, ignores_topic=bool(named)
        ).in_time_order()

    def reply(self, rejected: Sequence[tuple[int, str]]) -> tuple[int, Any]:
        """Return the HTTP status and the JSON body of the reply.

        `rejected` holds the index and reason of each event that the engine rejected. An event that
        is unsound in itself counts as rejected even if it is not among them. A tracking app gets
        status 200 even for a bad fix, which it would otherwise send again for ever. Other clients
        get 400 if nothing in the body was an event.
        """
        body, decoded = self._body, self.decoded
        if not self._is_query and (not body or (decoded.adapted and b'"_type"' in body)):
            return 200, []  # OwnTracks expects an empty array.
        unusable, reasons = decoded.unusable, screen(decoded.events.columns)
        unsound = {i: Reason(reasons[i]).name.lower() for i in reasons.nonzero()[0].tolist()}
        rejected = sorted((unsound | dict(rejected)).items())
        # An encrypted message from OwnTracks fails too. Android then keeps it, and sends it in the
        # clear once the key is gone. iOS shows the error and drops it, whereas after a 5xx it would
        # send the same bytes for ever, since it encrypts a message before queuing it.
        failed = unusable and not decoded.sources and not (self._is_query or decoded.adapted)
        counts = Counter([each.reason.name.lower() for each in unusable] + [r for _, r in rejected])
        return 400 if failed else 200, {
            **({"error": unusable[0].detail} if failed else {"result": "ok"}),
            "accepted": len(decoded.events) - len(rejected),
            "rejected": len(unusable) + len(rejected),
            "reasons": counts,
            "rejections": list(islice(rejections_in(decoded, rejected), SHOWN_REJECTIONS)),
        }


def _login(request: web.Request, fields: Mapping[str, str]) -> str:
    """Return OwnTracks' user and device, or else the basic login name, or else nothing."""
    headers = request.headers
    user = headers.get("X-Limit-U") or fields.get("u") or basic_auth(request)[0]
    device = headers.get("X-Limit-D") or fields.get("d")
    return "/".join(filter(None, (user, device)))
