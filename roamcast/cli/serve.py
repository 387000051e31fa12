"""The `serve` command, and the HTTP options that it shares with workers."""

import gc
import signal
from collections.abc import Callable, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roamcast.cli import options as o
from roamcast.cli.groups import Group
from roamcast.cli.relay_options import Relaying, with_secret
from roamcast.cli.remembered import as_last_time, remember_places
from roamcast.cli.terminal import say
from roamcast.models.errors import RoamcastError
from roamcast.training.loading import load_engine
from roamcast.web.access import PORT, TILES, Access, tokens_in

if TYPE_CHECKING:
    from roamcast.state.sqlite import SqliteStore
    from roamcast.web.embedded_service import EmbeddedService


def _http(name: str, help: str, **more: object) -> object:
    """Declare an option in the "HTTP" panel of `--help`."""
    return o.common(name, help, rich_help_panel="HTTP", **more)


def _access(
    host: Annotated[
        str, _http("host", "The address to listen on. Any address but localhost's needs a token.")
    ] = Access.host,
    port: Annotated[
        int | None,
        _http(
            "port",
            f"The port to listen on. The default is {PORT}, or for a worker the first free "
            "port from there.",
            min=0,
            max=65535,
        ),
    ] = None,
    token: Annotated[
        str | None,
        _http(
            "token",
            "The secret that a client must send for full access: posting events, reading "
            "forecasts and erasing users.",
        ),
    ] = None,
    post_token: Annotated[
        str | None,
        _http(
            "post-token",
            "A second secret that allows only posting events. Give this one to phones.",
        ),
    ] = None,
    token_file: Annotated[
        Path | None,
        _http(
            "token-file",
            "A file that holds both tokens. If it does not exist, it is created with random ones.",
        ),
    ] = None,
    tiles_url: Annotated[
        str,
        _http(
            "tiles-url",
            "The URL template of the map's street tiles. They are fetched only when a viewer "
            "turns streets on.",
        ),
    ] = TILES,
) -> Access:
    """Build the HTTP settings. A token that is given directly overrides the one in the file."""
    stored, stored_for_posting = tokens_in(token_file) if token_file else (None, None)
    return Access(host, port, token or stored, post_token or stored_for_posting, tiles_url)


Http = Annotated[Access, Group(_access)]


def serve(
    *,
    context: typer.Context,
    state: Annotated[
        str,
        o.common(
            "state",
            "The SQLite file that stores what is learned. It is created if it does not exist.",
            metavar="FILE",
        ),
    ] = "roamcast.db",
    reset_options: Annotated[
        bool,
        typer.Option(
            "--reset-options",
            help="Ignore the tokens, the named places and the model options that the state file "
            "was last used with.",
        ),
    ] = False,
    hgarn: o.Hgarn = None,
    settings: o.Forecasting,
    access: Http,
    destinations: Relaying,
) -> None:
    """Accept location events over HTTP, and show forecasts on a live map.

    It runs as one process, with no Kafka and no Redis. Tokens, named places, and
    model and visit options that you omit keep the values last used with the
    state file, but a model of your own, --hgarn, --mqtt and --webhook must be
    given each time.
    """
    if "://" in state:
        raise RoamcastError(
            "`serve` keeps its state in a file: pass --state FILE, or run a `worker`"
        )

    from roamcast.models.registry import host_for
    from roamcast.state.sqlite import SqliteStore
    from roamcast.stream.engine.embedded import EmbeddedEngine
    from roamcast.stream.engine.warmup import warm_up
    from roamcast.web.embedded_service import EmbeddedService

    if not Path(state).exists():  # Only a file that exists can remember a token.
        access.refuse_open_host()
        say(f"There is no {state} here, so this is a fresh start.")
    store = SqliteStore.open(Path(state), settings.visit_rule)
    if not reset_options:
        access = _with_last_tokens(store, access)
    access.refuse_open_host()
    settings = as_last_time(store, state, settings, context, reset_options)
    models, batch_model = [host_for(settings)], load_engine(hgarn, settings)
    embedded = EmbeddedEngine(store, settings, models, batch_model)
    service = EmbeddedService(embedded, with_secret(destinations, state))
    store.set_meta("tokens", ":".join(access.hashes))
    remember_places(store, settings)
    for option in set(str(store.meta("relayed") or "").split()) - set(destinations.options):
        say(f"The last start had {option}, and this one has not. Give it each time to keep it.")
    store.set_meta("relayed", " ".join(destinations.options))
    warm_up(settings)
    until_stopped(service, access)
    say(service.monitor.summary)


def _with_last_tokens(store: SqliteStore, access: Access) -> Access:
    """Fill in the tokens that are not given, from the last start."""
    full, _, posting = str(store.meta("tokens") or "").partition(":")
    if (full and not access.token) or (posting and not access.post_token):
        say("The tokens of the last start still hold. Pass --reset-options to drop them.")
    return replace(access, remembered=(full, posting))


def until_stopped(
    service: EmbeddedService,
    access: Access,
    beside: Callable[[], Coroutine[Any, Any, None]] | None = None,
) -> None:
    """Serve the API and the map until SIGTERM or Ctrl-C.

    `beside` starts a task that runs alongside the server, as the demo's simulation does. With such
    a task and no port given, the first free port is used.
    """
    import uvloop

    from roamcast.web.server import application, listening

    async def run() -> None:
        app = application(access, service.monitor, service)
        async with listening(app, access, or_next=bool(beside)) as url:
            greeting = f"The map is at {url}, and events go to {url}/locations. Ctrl-C stops it."
            relaying = service.relay.run if service.relay else None
            await run_until_signal(greeting, service.keep_time, beside, relaying)

    gc.freeze()
    uvloop.run(run())


async def run_until_signal(
    greeting: str, *jobs: Callable[[], Coroutine[Any, Any, None]] | None
) -> None:
    """Print a greeting, and run those of some jobs that are given until SIGTERM or Ctrl-C."""
    import asyncio

    stopping = asyncio.Event()
    for stop_signal in signal.SIGTERM, signal.SIGINT:
        asyncio.get_running_loop().add_signal_handler(stop_signal, stopping.set)
    say(greeting)
    async with asyncio.TaskGroup() as tasks:
        work = [tasks.create_task(start()) for start in jobs if start]
        await stopping.wait()
        for task in work:
            task.cancel()
