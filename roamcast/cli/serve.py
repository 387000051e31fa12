"""`serve`, and the options of whatever listens for HTTP."""

import gc
import signal
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roamcast.cli import options as o
from roamcast.cli.groups import Group
from roamcast.cli.terminal import say
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import inherited_options
from roamcast.training.loading import load_engine
from roamcast.web.access import PORT, TILES, Access, tokens_in

if TYPE_CHECKING:
    from roamcast.web.embedded_service import EmbeddedService


def _http(name: str, help: str, **more: object) -> object:
    return o.common(name, help, rich_help_panel="HTTP", **more)


def _access(
    host: Annotated[str, _http("host", "Any but loopback needs a token.")] = Access.host,
    port: Annotated[
        int | None,
        _http("port", f"By default {PORT}; a worker takes the next if need be.", min=0, max=65535),
    ] = None,
    token: Annotated[str | None, _http("token", "Allows everything.")] = None,
    post_token: Annotated[str | None, _http("post-token", "Allows only posting.")] = None,
    token_file: Annotated[
        Path | None, _http("token-file", "Holds both, and is made if it is not there.")
    ] = None,
    tiles_url: Annotated[str, _http("tiles-url", "Of the streets that the map can show.")] = TILES,
) -> Access:
    stored, stored_for_posting = tokens_in(token_file) if token_file else (None, None)
    return Access(host, port, token or stored, post_token or stored_for_posting, tiles_url)


Http = Annotated[Access, Group(_access)]


def serve(
    *,
    context: typer.Context,
    state: Annotated[str, o.common("state", "An SQLite file.", metavar="FILE")] = "roamcast.db",
    hgarn: o.Hgarn = None,
    settings: o.Forecasting,
    access: Http,
) -> None:
    """Take events over HTTP, and show forecasts on a map. Needs no Kafka and no Redis."""
    if "://" in state:
        raise RoamcastError(
            "`serve` keeps its state in a file: pass --state FILE, or run a `worker`"
        )

    from roamcast.models.registry import host_for
    from roamcast.state.sqlite import SqliteStore
    from roamcast.stream.engine.embedded import EmbeddedEngine
    from roamcast.stream.engine.warmup import warm_up
    from roamcast.web.embedded_service import EmbeddedService

    store = SqliteStore.open(Path(state), settings.visit_rule)
    sources = {name: context.get_parameter_source(name) for name in settings.options}
    given = [name for name, source in sources.items() if not source or source.name != "DEFAULT"]
    settings = replace(settings, **inherited_options(store.options(), given, state))
    models, beside = [host_for(settings)], load_engine(hgarn, settings)
    service = EmbeddedService(EmbeddedEngine(store, settings, models, beside))
    warm_up(settings)
    until_stopped(service, access)
    say(service.monitor.summary)


def until_stopped(
    service: "EmbeddedService",
    access: Access,
    beside: Callable[[], Coroutine[Any, Any, None]] | None = None,
) -> None:
    """Serve until SIGTERM or Ctrl-C."""
    import asyncio

    import uvloop

    from roamcast.web.server import application, listening

    async def run() -> None:
        stopping = asyncio.Event()
        for stop_signal in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(stop_signal, stopping.set)
        app = application(access, service.monitor, service)
        async with (
            listening(app, access, or_next=bool(beside)) as url,
            asyncio.TaskGroup() as tasks,
        ):
            say(f"The map is at {url}, and events go to {url}/locations. Ctrl-C stops it.")
            work = tasks.create_task(beside()) if beside else None
            await stopping.wait()
            if work:
                work.cancel()

    gc.freeze()
    uvloop.run(run())
