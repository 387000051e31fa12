"""The HTTP API: posting locations, asking about users, and following forecasts."""

import asyncio
from contextlib import suppress
from typing import Any

import orjson
from aiohttp import web

from roamcast.models.errors import BadRequest
from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.events import END_OF_TIME_MS, parse_time
from roamcast.web.access import Access
from roamcast.web.auth import Refusal, may_read
from roamcast.web.broadcast import Listener
from roamcast.web.ingest import Post, with_plus
from roamcast.web.service import Service

MAX_LISTENERS = 200  # The most clients that may stream forecasts at once.
HEARTBEAT_S = 15  # How long a stream may be quiet before a keep-alive comment is sent.
UNKNOWN = "nothing is held about this user"


def json_reply(body: Any, status: int = 200) -> web.Response:
    """Return a JSON response. A `body` of bytes is taken to be JSON already."""
    data = (
        body if isinstance(body, bytes) else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    )
    return web.Response(body=data, status=status, content_type="application/json")


class Api:
    """The request handlers of the public API. Access has been checked before they are called."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access = service, access

    async def post(self, request: web.Request) -> web.Response:
        """Take in posted locations, and reply once they are durable."""
        post = Post(request, await request.read())
        rejected = await self._service.post(post.decoded)
        # A client that may only post is not told of the engine's rejections, because `late` and
        # `too_fast` would reveal when and where a user was last seen. It still hears of those that
        # the event alone explains.
        status, body = post.reply(rejected if may_read(request, self._access) else ())
        return json_reply(encode(body), status)

    async def rejections(self, request: web.Request) -> web.Response:
        """Reply with the latest rejections, newest first, of everyone or only of `?user=`."""
        return json_reply(encode(await self._service.rejections(request.query.get("user"))))

    async def forecast(self, request: web.Request) -> web.Response:
        """Reply with the user's latest forecast, or with one for a move at the time `?at=`."""
        at_ms = _time_ms(request.query["at"]) if "at" in request.query else 0
        try:
            forecast = await self._service.forecast(request.match_info["user"], at_ms)
        except BadRequest as error:
            raise Refusal(400, str(error)) from None
        if forecast is None:
            raise Refusal(404, "no visit of this user is known")
        return json_reply(forecast)

    async def export(self, request: web.Request) -> web.Response:
        """Reply with all that is stored about the user, or with 404 if nothing is."""
        if held := await self._service.export(request.match_info["user"]):
            return json_reply(held)
        raise Refusal(404, UNKNOWN)

    async def forget(self, request: web.Request) -> web.Response:
        """Erase the user, and reply with whether they were known."""
        return json_reply({"known": await self._service.forget(request.match_info["user"])})

    async def predictions(self, request: web.Request) -> web.StreamResponse:
        """Stream new forecasts as server-sent events, for everyone or only for `?user=`."""
        broadcast = self._service.broadcast
        if len(broadcast.listeners) >= MAX_LISTENERS:
            raise Refusal(503, f"there are {MAX_LISTENERS} listeners already")
        await self._service.watch()
        if request.transport is None:
            raise ConnectionResetError
        listener = Listener(request.query.get("user"), request.transport.abort)
        headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        response, data = web.StreamResponse(headers=headers), b": listening\n\n"
        with broadcast.listening(listener), suppress(ConnectionError):
            await response.prepare(request)
            while True:
                await response.write(data)
                data = b":\n\n"  # An empty comment keeps proxies from closing a quiet stream.
                with suppress(TimeoutError):
                    data = await asyncio.wait_for(listener.take(), HEARTBEAT_S)
                await self._service.watch(wait=False)
        return response


def _time_ms(text: str) -> int:
    time_ms, _ = parse_time(with_plus(text))
    if not 0 < time_ms < END_OF_TIME_MS:
        raise Refusal(400, "`at` must be ISO 8601, or epoch seconds or milliseconds")
    return time_ms
