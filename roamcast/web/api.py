"""The HTTP API: posting locations, asking about users, and following forecasts."""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
import orjson
from aiohttp import web

from roamcast.stream.engine.stays import own_places
from roamcast.stream.messages.encoding import encode, to_epoch_ms
from roamcast.stream.messages.events import END_OF_TIME_MS, parse_time
from roamcast.stream.messages.schema import OwnPlace
from roamcast.web.access import Access
from roamcast.web.auth import Refusal, may_read
from roamcast.web.broadcast import Listener, Stream
from roamcast.web.ingest import Post, with_plus
from roamcast.web.service import Service

MAX_LISTENERS = 200  # The most clients that may listen to the streams at once.
HEARTBEAT_S = 15  # How long a stream may be quiet before its position is sent.
PAGE, MAX_PAGE = 100, 1000  # The usual and the largest number of items on a page of a list.
NO_VISIT = "no visit of this user is known"
UNKNOWN = "nothing is held about this user"


class Name(msgspec.Struct):
    """The name to give a place. With null, the place loses the name that it was given."""

    name: str | None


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
        rejected = await self._service.post(post.decoded, request.query.get("notify") != "false")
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
        at_ms = _time_ms(request, "at")
        forecast = await self._service.forecast(request.match_info["user"], at_ms)
        if forecast is None:
            raise Refusal(404, NO_VISIT)
        return json_reply(forecast)

    async def enroute(self, request: web.Request) -> web.Response:
        """Reply with where and when the user's trip will end, or with 404 if none is under way."""
        if forecast := await self._service.enroute(request.match_info["user"]):
            return json_reply(forecast)
        raise Refusal(404, "this user is not known to be on the way")

    async def stays(self, request: web.Request) -> web.Response:
        """Reply with a page of the user's stays that began `?after=` a time, oldest first."""
        after_ms, limit = _time_ms(request, "after"), page_size(request)
        stays = await self._service.stays(request.match_info["user"])
        rest = [stay for stay in stays if to_epoch_ms(stay.since) > after_ms]
        # The next page starts after a time, so the check-ins of one instant stay together.
        last = rest[limit - 1].since if len(rest) > limit else None
        page = [stay for stay in rest if not last or stay.since <= last]
        return json_reply(encode({"stays": page, "next": last if len(page) < len(rest) else None}))

    async def places(self, request: web.Request) -> web.Response:
        """Reply with the user's places, the most visited first."""
        return json_reply(encode({"places": await self._places(request.match_info["user"])}))

    async def name_place(self, request: web.Request) -> web.Response:
        """Give one of the user's places the name in the body, and reply with that place."""
        try:
            name = msgspec.json.decode(await request.read(), type=Name).name
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            raise Refusal(400, 'the body must be JSON such as {"name": "Gym"}') from None
        user = request.match_info["user"]
        place = await self._service.name_place(user, request.match_info["place"], name)
        named = (each for each in await self._places(user) if each.place == place)
        return json_reply(encode(next(named, None)))

    async def _places(self, user: str) -> list[OwnPlace]:
        history = await self._service.history(user)
        return own_places(history, self._service.settings) if history else []

    async def export(self, request: web.Request) -> web.Response:
        """Reply with all that is stored about the user, or with 404 if nothing is."""
        if held := await self._service.export(request.match_info["user"]):
            return json_reply(held)
        raise Refusal(404, UNKNOWN)

    async def forget(self, request: web.Request) -> web.Response:
        """Erase the user, and reply with whether they were known."""
        return json_reply({"known": await self._service.forget(request.match_info["user"])})

    async def listen(self, stream: Stream, request: web.Request) -> web.StreamResponse:
        """Send a stream's new records as server-sent events, for everyone or only for `?user=`.

        With the header `Last-Event-ID`, begin with those that the client missed, or with a gap.
        """
        broadcast = self._service.broadcast
        if len(broadcast.listeners) >= MAX_LISTENERS:
            raise Refusal(503, f"there are {MAX_LISTENERS} listeners already")
        await self._service.watch(stream)
        if request.transport is None:
            raise ConnectionResetError
        listener = Listener(stream, request.query.get("user"), request.transport.abort)
        headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        response, data = web.StreamResponse(headers=headers), b": listening\n\n"
        last_id = request.headers.get("Last-Event-ID", "")
        with broadcast.listening(listener, last_id), suppress(ConnectionError):
            await response.prepare(request)
            while True:
                await response.write(data)
                try:
                    data = await asyncio.wait_for(listener.take(), HEARTBEAT_S)
                except TimeoutError:  # This also keeps proxies from closing a quiet stream.
                    broadcast.send_position(listener)
                    data = b":\n"
                await self._service.watch(stream, wait=False)
        return response


def _time_ms(request: web.Request, name: str) -> int:
    """Return the time in a query parameter, or 0 if the request has none."""
    if name not in request.query:
        return 0
    time_ms, _ = parse_time(with_plus(request.query[name]))
    if not 0 < time_ms < END_OF_TIME_MS:
        raise Refusal(400, f"`{name}` must be ISO 8601, or epoch seconds or milliseconds")
    return time_ms


def page_size(request: web.Request) -> int:
    """Return the size of a page that `?limit=` asks for."""
    with suppress(ValueError):
        if 1 <= (limit := int(request.query.get("limit", PAGE))) <= MAX_PAGE:
            return limit
    raise Refusal(400, f"`limit` must be a whole number from 1 to {MAX_PAGE:,}")
