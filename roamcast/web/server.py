"""The HTTP server: its routes, the right that each requires, and its listening socket."""

import errno
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import get_args
from urllib.parse import urlsplit

import prometheus_client
from aiohttp import web

from roamcast.models.errors import BadRequest, ModelError, RoamcastError, UnknownPlace
from roamcast.stream.messages.decoding import MAX_RECORD_BYTES
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.web import auth, specs
from roamcast.web.access import PORT, SPARE_PORTS, Access
from roamcast.web.api import Api, json_reply
from roamcast.web.auth import Refusal, Right
from roamcast.web.broadcast import Stream
from roamcast.web.errors import Unavailable
from roamcast.web.ingest import is_a_fix
from roamcast.web.live_map import LiveMap
from roamcast.web.outlook_api import OutlookApi
from roamcast.web.service import MODEL_FAILED, Service

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def application(access: Access, monitor: Monitor, service: Service | None) -> web.Application:
    """Build the web application. Without a service, it has only `/healthz` and `/metrics`."""
    app = web.Application(client_max_size=MAX_RECORD_BYTES, middlewares=[_errors_as_json])

    def guarded(right: Right, handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            auth.check(request, right, access)
            return await handler(request)

        return handle

    async def health(request: web.Request) -> web.Response:
        if service:
            await service.recheck()
        health_problem = monitor.health_problem()
        return json_reply({"status": health_problem or "ok"}, 503 if health_problem else 200)

    async def metrics(request: web.Request) -> web.Response:
        kind = prometheus_client.CONTENT_TYPE_PLAIN_0_0_4
        return web.Response(body=monitor.metrics(), headers={"Content-Type": kind})

    async def spec(request: web.Request) -> web.Response:
        return json_reply(specs.openapi() if "openapi" in request.path else specs.asyncapi())

    routes = [
        web.get("/healthz", guarded("none", health)),
        web.get("/metrics", guarded("read", metrics)),
    ]
    if service:
        api, live_map = Api(service, access), LiveMap(service, access.tiles)
        ahead = OutlookApi(service)
        post, page = guarded("post", api.post), guarded("none", live_map.file)

        async def root(request: web.Request) -> web.StreamResponse:
            """Serve the map, or accept a fix if the query looks like one.

            OsmAnd's protocol posts with a GET, and some tracking apps cannot be given a path.
            """
            is_post = request.method == "GET" and (is_a_fix(request.query) or "id" in request.query)
            return await (post if is_post else page)(request)

        async def backup(request: web.Request) -> web.Response:
            return web.Response(body=await service.backup(), content_type="application/vnd.sqlite3")

        routes += [
            web.get("/backup", guarded("read", backup), allow_head=False),
            web.get("/", root),
            web.post("/", post),
            web.post("/locations", post),
            web.get("/locations", post, allow_head=False),
            web.get("/users/{user:(?s:.+)}/forecast", guarded("read", api.forecast)),
            web.get("/users/{user:(?s:.+)}/enroute", guarded("read", api.enroute)),
            web.get("/users/{user:(?s:.+)}/outlook", guarded("read", ahead.outlook)),
            web.get("/users/{user:(?s:.+)}/eta", guarded("read", ahead.eta)),
            web.get("/users/{user:(?s:.+)}/stays", guarded("read", api.stays)),
            web.get("/users/{user:(?s:.+)}/places", guarded("read", api.places)),
            web.put(
                "/users/{user:(?s:.+?)}/places/{place:(?s:.+)}", guarded("read", api.name_place)
            ),
            web.get("/users/{user:(?s:.+)}", guarded("read", api.export)),
            web.delete("/users/{user:(?s:.+)}", guarded("read", api.forget)),
            web.get("/users", guarded("read", ahead.users)),
            web.get("/places", guarded("read", ahead.places)),
            web.get("/places/{place:(?s:.+)}/arrivals", guarded("read", ahead.arrivals)),
            web.get("/areas", guarded("read", ahead.areas)),
            web.get("/rejections", guarded("read", api.rejections)),
            *(
                web.get(f"/{name}", guarded("read", partial(api.listen, name)), allow_head=False)
                for name in get_args(Stream)
            ),
            web.get("/openapi.json", guarded("none", spec)),
            web.get("/asyncapi.json", guarded("none", spec)),
            web.get("/map/everyone", guarded("read", live_map.everyone)),
            web.get("/map/user", guarded("read", live_map.user)),
            web.get("/map/areas", guarded("read", live_map.areas)),
            web.get("/map/{name}", page),
        ]

        async def hang_up(app: web.Application) -> None:
            for listener in service.broadcast.listeners:
                listener.cut_off()

        app.on_shutdown.append(hang_up)
        app.on_cleanup.append(lambda app: service.close())
    app.add_routes(routes)
    app.on_response_prepare.append(_security_headers_hook(access))
    return app


@asynccontextmanager
async def listening(app: web.Application, access: Access, or_next: bool) -> AsyncIterator[str]:
    """Serve the application for the duration of the block, and yield its URL.

    With `or_next` and no port in `access`, take the first free port from `PORT` on. Raises
    `RoamcastError` if it cannot listen.
    """
    # Requests hold coordinates and tokens, so neither the error log nor the access log may quote
    # one.
    logging.getLogger("aiohttp.server").addFilter(_should_log)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=2)
    await runner.setup()
    first = PORT if access.port is None else access.port
    ports = range(first, first + (SPARE_PORTS if or_next and access.port is None else 1))
    try:
        for port in ports:
            try:
                for listener in _listeners(access.host, port):
                    await web.SockSite(runner, listener).start()
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE or port == ports[-1]:
                    why = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
                    raise RoamcastError(
                        f"cannot listen on {access.host}:{port} ({why}): change --port or --host"
                    ) from None
        host, port, *_ = runner.addresses[0]
        yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        await runner.cleanup()


def _listeners(host: str, port: int) -> list[socket.socket]:
    """Return a listening socket for each address of a host, or raise `OSError`.

    If two workers bind one port at once, only listening fails, and uvloop would not report that.
    """
    found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    listeners, addresses = [], list(dict.fromkeys((each[0], each[4]) for each in found))
    with ExitStack() as opened:
        for family, address in addresses:
            try:
                listeners.append(opened.enter_context(socket.create_server(address, family=family)))
            except OSError as error:
                # A host may have an IPv6 address on a machine that cannot use it.
                if (
                    error.errno == errno.EADDRINUSE
                    or family == socket.AF_INET
                    or len(addresses) < 2
                ):
                    raise
        opened.pop_all()
    return listeners


def _should_log(record: logging.LogRecord) -> bool:
    """Return False for a log record about a request that is not valid HTTP.

    Such a request is the client's fault, and the record would quote its text.
    """
    return not (record.exc_info and "http_exceptions" in type(record.exc_info[1]).__module__)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as refusal:
        status, why = refusal.status, refusal.why
    except web.HTTPRequestEntityTooLarge:
        status, why = 413, f"a body may have {MAX_RECORD_BYTES:,} bytes at most"
    except web.HTTPClientError as error:
        status, why = error.status, error.reason.lower()
    except web.RequestPayloadError, ConnectionError:
        status, why = 400, "the body could not be read"
    except BadRequest as error:
        status, why = 404 if isinstance(error, UnknownPlace) else 400, str(error)
    except ModelError as error:
        logging.getLogger("roamcast.web").error("%s", error)
        status, why = 503, MODEL_FAILED
    except (Unavailable, RoamcastError) as error:
        status, why = 503, str(error)
    response = json_reply({"error": why}, status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _security_headers_hook(
    access: Access,
) -> Callable[[web.Request, web.StreamResponse], Awaitable[None]]:
    """Return a hook that adds security headers to every response.

    The map page's content security policy allows nothing from elsewhere but the street tiles.
    """
    tiles = urlsplit(access.tiles.replace("{s}", "*"))
    policy = (
        f"default-src 'self'; img-src 'self' data: {tiles.scheme}://{tiles.netloc}; "
        "frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    )
    headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

    async def secure(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(headers)
        if request.path == "/":
            response.headers["Content-Security-Policy"] = policy

    return secure
