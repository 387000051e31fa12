"""The `replay` command, which forecasts from files, or imports them into a service."""

import re
import shlex
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from roamcast.cli import options as o
from roamcast.cli.admin import opened
from roamcast.cli.groups import Group
from roamcast.cli.inputs import Input, Traces
from roamcast.cli.outputs import Outputs, Paths, area_writer, writing
from roamcast.cli.pubsub import run
from roamcast.cli.remembered import as_last_time, remember_places
from roamcast.cli.remote import Token, asking, full_token
from roamcast.cli.terminal import progress, say
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Labeller, Settings
from roamcast.training.loading import load_engine

if TYPE_CHECKING:
    from roamcast.backfill import Backfill
    from roamcast.file_import import FileImport
    from roamcast.replay import AnyEngine
    from roamcast.stream.engine.core import Engine
    from roamcast.stream.engine.output import Output
    from roamcast.stream.engine.summary import Summary
    from roamcast.stream.kafka.cluster import Cluster
    from roamcast.traces.external_sort import Trace
    from roamcast.traces.rejections import RejectionLog


def replay(
    *,
    context: typer.Context,
    traces: Input,
    paths: Outputs,
    # --kafka, --state and --server are not read from the environment, because a trial replay must
    # never reach a live system by accident.
    kafka: Annotated[
        str | None,
        typer.Option(
            help="Send the events to this Kafka broker for workers to process, instead of "
            "forecasting here.",
            metavar="HOST:PORT",
        ),
    ] = None,
    speed: Annotated[
        float | None,
        typer.Option(
            help="With --kafka, send the events at this multiple of real time. By default they go "
            "as fast as possible."
        ),
    ] = None,
    append: Annotated[
        bool,
        typer.Option(
            "--append", help="With --kafka, send the events even if the topic already holds some."
        ),
    ] = False,
    state: Annotated[
        str | None,
        typer.Option(
            help="Store what is learned in this state file of a stopped `serve`, or in this Redis "
            "server for workers. For Redis, set --partitions no higher than the Kafka topic's.",
            metavar="FILE|redis://…",
        ),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(
            help="Send the events to this running `serve` or worker, instead of forecasting here.",
            metavar="URL",
        ),
    ] = None,
    token: Annotated[Token, Group(full_token)],
    hgarn: o.Hgarn = None,
    settings: o.Forecasting,
    namespace: o.Namespace = o.NAMESPACE,
    partitions: o.Partitions = o.PARTITIONS,
) -> None:
    """Make forecasts from recorded location files, or import them into a service.

    Events are replayed in time order. Forecasts go to standard output as JSON
    lines unless you pass --out or a state file, and a summary goes to standard
    error.
    """
    if sum(map(bool, (kafka, state, server))) > 1:
        raise RoamcastError("pass only one of --state, --server or --kafka")
    if kafka and (any(paths) or hgarn):
        raise RoamcastError(
            "with --kafka the workers make the forecasts: drop --hgarn and the output files, "
            "and read the results with `roamcast subscribe`"
        )
    if server and (any(paths) or hgarn or _has_settings(context)):
        raise RoamcastError(
            "with --server that server makes the forecasts, with its own settings: drop the "
            "output files, and the options of models, visits and places"
        )
    if state and paths.areas:
        raise RoamcastError(
            "--areas-out would leave out the users who are already in --state: replay without it"
        )
    if state and re.fullmatch(r"https?://.*|[\w.-]+:\d+", state):
        raise RoamcastError(
            "--state takes a file or redis://HOST:PORT: pass a running server as --server"
        )
    if append and not kafka:
        raise RoamcastError("--append goes with --kafka")
    if speed is not None and not (kafka and speed > 0):
        raise RoamcastError("--speed must be above 0, and goes with --kafka")
    if kafka:
        from roamcast.stream.kafka.cluster import Cluster

        if settings.places:
            say("with --kafka the workers name the places: pass --places to them too")
        _to_kafka(traces, settings, Cluster(kafka, namespace, partitions), speed, append)
    elif server:
        _to_server(traces, settings, server, token)
    elif state and "://" in state:
        from roamcast.backfill import Backfill

        batch_model = load_engine(hgarn, settings)
        with opened(state, namespace) as store:
            backfill = Backfill(settings, store, partitions, batch_model, bool(paths.enroute))
            _forecast(traces, paths, settings, backfill.engine, backfill)
        say(f"stored in namespace {namespace}: workers will carry on from here")
    elif state:
        _to_file(traces, paths, settings, hgarn, state, context)
    else:
        from roamcast.stream.engine.core import Engine
        from roamcast.stream.engine.enroute import enroute_host
        from roamcast.stream.fleet.personal import outlook_host

        # Trips are followed only if their forecasts are written.
        enroute = enroute_host(settings) if paths.enroute or paths.areas else None
        outlook = outlook_host(settings) if paths.areas else None
        batch_model = load_engine(hgarn, settings)
        engine = Engine(settings, enroute=enroute, outlook=outlook, batch_model=batch_model)
        _forecast(traces, paths, settings, engine)


def _has_settings(context: typer.Context) -> bool:
    """Tell whether the command line sets an option of models, visits or places."""
    sources = map(context.get_parameter_source, vars(Settings()))
    return any(source and source.name == "COMMANDLINE" for source in sources)


def _forecast(
    traces: Traces,
    paths: Paths,
    settings: Settings,
    engine: AnyEngine,
    storing: Backfill | FileImport | None = None,
    prints: bool = True,
) -> None:
    """Run the input files through an engine, write the outputs, and store what it has learned."""
    from roamcast.models.history.history import History
    from roamcast.replay import run_engine

    def labeller_of(user: str) -> Labeller:
        return settings.labeller((engine.history(user) or History()).labels)

    stdout = sys.stdout.buffer if prints and not paths.forecasts else None
    with (
        writing(traces.outputs(settings), paths, stdout, labeller_of) as (keep, write, areas),
        traces.read(settings) as (trace, rejections),
    ):
        tables = (storing.admit(rows, rejections) for rows in trace) if storing else trace
        pauses = area_writer(cast("Engine", engine), settings, areas) if areas else None
        outputs = run_engine(engine, tables, rejections, keep, pauses)
        summary = summed(outputs, len(trace), write, bar=not (stdout and sys.stdout.isatty()))
        _add_unread(summary, rejections)
        if storing and summary.rejections.total() == summary.events:
            raise RoamcastError(f"nothing was stored, as every event was {summary.rejected()}")
    say(summary)
    if storing:
        with progress("storing", None):
            storing.finish()


def _to_file(
    traces: Traces,
    paths: Paths,
    settings: Settings,
    hgarn: Path | None,
    state: str,
    context: typer.Context,
) -> None:
    """Learn the input files into a state file, with the settings that it was last used with."""
    import apsw

    from roamcast.file_import import FileImport
    from roamcast.state.sqlite import SqliteStore

    is_new, is_stored = not (path := Path(state)).exists(), False
    with closing(SqliteStore.open(path, settings.visit_rule)) as store:
        last_settings = store.meta("settings") or ""
        try:
            settings = as_last_time(store, state, settings, context)
            traces.outputs(settings).spare(path)
            storing = FileImport(settings, store, load_engine(hgarn, settings), bool(paths.enroute))
            _forecast(traces, paths, settings, storing.engine, storing, prints=False)
            remember_places(store, settings)
            is_stored = True
        except apsw.Error as error:
            raise RoamcastError(f"cannot write {state}: {error}") from None
        finally:  # A failed import must not decide the settings of the next.
            if not is_stored and is_new:
                store.close()
                path.unlink()
            elif not is_stored:
                with suppress(apsw.Error):
                    store.set_meta("settings", last_settings)
    say(f"stored in {state}: `roamcast serve --state {shlex.quote(state)}` carries on from here")


def _to_server(traces: Traces, settings: Settings, server: str, token: Token) -> None:
    """Read the input files, post their events to a server and print the counts."""
    import orjson

    from roamcast.replay import as_posts
    from roamcast.stream.engine.summary import Summary

    summary = Summary()
    with traces.read(settings) as (trace, rejections), progress("sending", len(trace)) as advance:
        for n, body in as_posts(trace):
            with asking(server, token, "/locations?notify=false", body) as reply:
                summary.rejections.update(orjson.loads(reply.read()).get("reasons"))
            advance(n)
    _add_unread(summary, rejections)
    say(f"{len(trace):,} events sent to {server}")
    if summary.rejections:  # A worker, and the token for posting, are not told of all.
        say(summary.rejected())


def summed(
    outputs: Iterable[Output], events: int, each: Callable[[Output], object], bar: bool = True
) -> Summary:
    """Pass each of the engine's outputs to `each`, and return their combined summary.

    `events` is the total for the progress bar, which is hidden if `bar` is false.
    """
    from roamcast.stream.engine.summary import Summary

    summary = Summary()
    with progress("forecasting", events, shown=bar) as advance:
        for output in outputs:
            each(output)
            summary.add(output.summary)
            advance(output.summary.events)
    return summary


def _add_unread(summary: Summary, rejections: RejectionLog) -> None:
    """Count the rows that could not be read as rejections in the summary."""
    for reason, n in rejections.unread.items():
        summary.reject_unread(reason, n)


def _to_kafka(
    traces: Traces, settings: Settings, cluster: Cluster, speed: float | None, append: bool
) -> None:
    """Read the input files, send their events to the locations topic and print the counts."""
    from roamcast.stream.engine.summary import Summary

    with traces.read(settings) as (trace, rejections):
        run(_send(trace, settings, cluster, speed, append))
    say(f"{len(trace):,} events sent to {cluster.topic('locations')}")
    if rejections.unread:
        _add_unread(summary := Summary(), rejections)
        say(summary.rejected())


async def _send(
    trace: Trace, settings: Settings, cluster: Cluster, speed: float | None, append: bool
) -> None:
    from roamcast.replay import send_to_kafka
    from roamcast.stream.kafka.clients import holds_events
    from roamcast.stream.kafka.sending import sender

    if not append and await holds_events(cluster):
        raise RoamcastError(
            f"{cluster.topic('locations')} already holds events, and its workers would learn from "
            "these too: pass --append if you mean that, or use another --namespace"
        )
    async with sender(cluster) as sending:
        with progress("sending", len(trace)) as advance:
            async for sent in send_to_kafka(sending, trace, settings, speed):
                advance(sent)
