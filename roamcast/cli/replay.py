"""The `replay` command, which forecasts from files, backfills Redis or sends events to Kafka."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, NamedTuple, cast

import typer

from roamcast.cli import options as o
from roamcast.cli.admin import opened
from roamcast.cli.inputs import Input, Traces
from roamcast.cli.pubsub import run
from roamcast.cli.terminal import progress, say
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.models.units import MINUTE_MS
from roamcast.training.loading import load_engine

if TYPE_CHECKING:
    from collections.abc import Callable

    from roamcast.replay import Pauses
    from roamcast.stream.engine.announcer import ForecastSink
    from roamcast.stream.engine.core import Engine
    from roamcast.stream.engine.output import Output
    from roamcast.stream.engine.summary import Summary
    from roamcast.stream.kafka.cluster import Cluster
    from roamcast.traces.external_sort import Trace
    from roamcast.traces.rejections import RejectionLog
    from roamcast.traces.write import Files

AREAS_EVERY_MS = 15 * MINUTE_MS


class _Paths(NamedTuple):
    """The files to write, if any."""

    forecasts: Path | None
    enroute: Path | None
    visits: Path | None
    stays: Path | None
    corrections: Path | None
    areas: Path | None


def replay(
    *,
    traces: Input,
    out: Annotated[
        Path | None,
        typer.Option(
            help="Write the forecasts to this .jsonl, .csv, .parquet or .geojson file instead of "
            "standard output."
        ),
    ] = None,
    enroute_out: Annotated[
        Path | None,
        typer.Option(
            help="Also write the forecasts on the way, of where and when each trip will end, to "
            "this .jsonl, .csv, .parquet or .geojson file."
        ),
    ] = None,
    visits_out: Annotated[
        Path | None,
        typer.Option(
            help="Also write each visit as it was announced to this .jsonl, .csv, .parquet or "
            ".geojson file. A presumed visit is there even if it was retracted afterwards."
        ),
    ] = None,
    stays_out: Annotated[
        Path | None,
        typer.Option(
            help="Also write the stays as they are finally known, each with its start and end, to "
            "this .jsonl, .csv, .parquet or .geojson file."
        ),
    ] = None,
    corrections_out: Annotated[
        Path | None,
        typer.Option(
            help="Also write the corrections to announced visits, such as retractions, to this "
            ".jsonl, .csv, .parquet or .geojson file."
        ),
    ] = None,
    areas_out: Annotated[
        Path | None,
        typer.Option(
            help="Also write the present and expected load of every area that has five users or "
            "more, at each quarter of an hour, to this .jsonl, .csv, .parquet or .geojson file."
        ),
    ] = None,
    # Neither --kafka nor --state is read from the environment, because a trial replay must never
    # reach a live system by accident.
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
            help="Store what is learned in this Redis server, so that workers can carry on from "
            "it. Set --partitions no higher than the Kafka topic's.",
            metavar="redis://…",
        ),
    ] = None,
    hgarn: o.Hgarn = None,
    settings: o.Forecasting,
    namespace: o.Namespace = o.NAMESPACE,
    partitions: o.Partitions = o.PARTITIONS,
) -> None:
    """Make forecasts from recorded location files, or send their events to Kafka.

    Events are replayed in time order. Forecasts go to standard output as JSON
    lines unless you pass --out, and a summary goes to standard error.
    """
    paths = _Paths(out, enroute_out, visits_out, stays_out, corrections_out, areas_out)
    if kafka and (any(paths) or hgarn):
        raise RoamcastError(
            "with --kafka the workers make the forecasts: drop --hgarn and the output files, "
            "and read the results with `roamcast subscribe`"
        )
    if kafka and state:
        raise RoamcastError(
            "--state backfills Redis without Kafka: pass --state or --kafka, not both"
        )
    if state and areas_out:
        raise RoamcastError(
            "--areas-out would leave out the users who are already in --state: replay without it"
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
        return

    from roamcast.replay import run_engine
    from roamcast.stream.engine.core import Engine
    from roamcast.stream.engine.enroute import enroute_host
    from roamcast.stream.fleet.personal import outlook_host

    batch_model = load_engine(hgarn, settings)
    with ExitStack() as stack:
        backfill = None
        if state:
            from roamcast.backfill import Backfill

            store = stack.enter_context(opened(state, namespace))
            backfill = Backfill(settings, store, partitions, batch_model, bool(enroute_out))
        # Trips are followed only if their forecasts are written, or what they teach is stored.
        enroute = enroute_host(settings) if enroute_out or areas_out else None
        outlook = outlook_host(settings) if areas_out else None
        engine = (
            backfill.engine
            if backfill
            else Engine(settings, enroute=enroute, outlook=outlook, batch_model=batch_model)
        )
        with (
            _writing(traces.outputs(settings), paths, settings) as (keep, write, areas),
            traces.read(settings) as (trace, rejections),
        ):
            tables = (backfill.admit(rows, rejections) for rows in trace) if backfill else trace
            pauses = _area_writer(cast(Engine, engine), settings, areas) if areas else None
            outputs = run_engine(engine, tables, rejections, keep, pauses)
            summary = summed(outputs, len(trace), write, bar=bool(out) or not sys.stdout.isatty())
            _add_unread(summary, rejections)
            if backfill and summary.rejections.total() == summary.events:
                raise RoamcastError(f"nothing was stored, as every event was {summary.rejected()}")
        say(summary)
        if backfill:
            with progress("storing", None):
                backfill.finish()
            say(f"stored in namespace {namespace}: workers will carry on from here")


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


@contextmanager
def _writing(
    files: Files, paths: _Paths, settings: Settings
) -> Iterator[tuple[ForecastSink, Callable[[Output], None], IO[bytes] | None]]:
    """Open the files, and yield a sink for forecasts, a writer of batches and the areas' file."""
    from roamcast.stream.engine.stays import Ledger
    from roamcast.stream.messages.encoding import encode, encode_lines
    from roamcast.traces.output_schemas import AREAS, CORRECTIONS, ENROUTE, FORECASTS, STAYS, VISITS

    lines: list[bytes] = []
    ledger = Ledger(settings)

    def write(output: Output) -> None:
        forecasts.write(b"\n".join([*lines, b""]))
        lines.clear()
        if enroute:
            enroute.write(encode_lines(output.enroute))
        if visits:
            visits.write(encode_lines(output.visits))
        if corrections:
            corrections.write(encode_lines(output.corrections))
        if stays:
            ledger.follow(output.news)

    with ExitStack() as stack:
        layouts = FORECASTS, ENROUTE, VISITS, STAYS, CORRECTIONS, AREAS
        out, enroute, visits, stays, corrections, areas = (
            stack.enter_context(files.lines(path, layout)) if path else None
            for path, layout in zip(paths, layouts, strict=True)
        )
        forecasts = out or sys.stdout.buffer
        yield lambda forecast: lines.append(encode(forecast)), write, areas
        forecasts.flush()
        if stays:
            stays.write(encode_lines(ledger.final()))


def _area_writer(engine: Engine, settings: Settings, file: IO[bytes]) -> Pauses:
    """Return the pauses at which the areas' loads that may be shared are written to a file."""
    from roamcast.models.history.history import GIVEN_UP_MS
    from roamcast.replay import Pauses
    from roamcast.stream.fleet.fleet import Fleet
    from roamcast.stream.fleet.loads import SHARED_USERS
    from roamcast.stream.messages.encoding import encode_lines

    def write(now_ms: int) -> None:
        # In a trace of years most users are long gone, and would add nothing but time.
        active = {
            user: history
            for user, history in engine.users.histories.items()
            if history.presumed or max(history.heard_ms, history.left_ms) > now_ms - GIVEN_UP_MS
        }
        if len(active) >= SHARED_USERS:
            fleet = Fleet.of(engine.subjects(active), settings, now_ms)
            file.write(encode_lines(fleet.loads.shared(now_ms)))

    return Pauses(AREAS_EVERY_MS, write)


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
