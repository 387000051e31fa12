"""The commands that start from a trace: demo, simulate and replay."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeAlias

import typer

from roamcast.cli import options as o
from roamcast.cli.hgarn import load
from roamcast.cli.live import run
from roamcast.cli.stored import opened
from roamcast.cli.terminal import progress, read_trace, say, writing, writing_table
from roamcast.models.settings import RoamcastError, Settings

if TYPE_CHECKING:
    import polars as pl

    from roamcast.stream.engine import Engine, Output
    from roamcast.stream.hgarn import Forecaster
    from roamcast.stream.kafka import Cluster
    from roamcast.stream.summary import Summary

Kind: TypeAlias = Literal["fixes", "stays", "checkins"]
Users = Annotated[int, typer.Option(help="How many people.", min=1, max=1_000_000)]
Days = Annotated[int, typer.Option(help="How many days, from 1 January 2024.", min=1, max=1000)]
MAX_SIMULATED_ROWS = 100_000_000


def demo(
    users: Users = 100, days: Days = 28, seed: o.Seed = 0, model: o.Model = o.DEFAULT.model
) -> None:
    """Run a simulated city through the engine. Needs no server."""
    import orjson

    from roamcast.stream.engine import Engine
    from roamcast.stream.summary import Summary

    say(f"Simulating {users:,} people for {days} days, with a GPS fix every two minutes.")
    summary, latest = Summary(), None
    rows = _simulated(users, days, seed, "fixes", 120)
    for output in _outputs(Engine(Settings(model)), rows, summary):
        latest = output.forecasts[-1] if output.forecasts else latest
    if latest:
        say("The last forecast, with three of its places:")
        shown = orjson.loads(latest.json)
        del shown["places"][3:]
        print(orjson.dumps(shown, option=orjson.OPT_INDENT_2).decode(), flush=True)
    say(summary)


def simulate(
    out: Annotated[Path, typer.Option(help="A .csv, .jsonl or .parquet file.")],
    users: Users = 100,
    days: Days = 28,
    kind: Annotated[Kind, typer.Option(help="What the people's phones report.")] = "fixes",
    interval_s: Annotated[float, typer.Option(help="Between fixes.", min=1, max=86_400)] = 60,
    seed: o.Seed = 0,
) -> None:
    """Write seeded traces with routines, explorations and GPS noise."""
    from roamcast.traces import table

    with writing_table(out) as write:
        rows = _simulated(users, days, seed, kind, interval_s)
        write(table.with_dates(rows))
    say(f"{len(rows):,} events of {users:,} users written to {out}")


def replay(
    files: o.Files,
    out: Annotated[Path | None, typer.Option(help="For forecasts, instead of stdout.")] = None,
    visits_out: Annotated[Path | None, typer.Option(help="For visits.")] = None,
    # Like --state, not read from the environment: a trial replay must never reach a live system.
    kafka: Annotated[
        str | None, typer.Option(help="Send the events to workers instead.", metavar="HOST:PORT")
    ] = None,
    speed: Annotated[float | None, typer.Option(help="With --kafka: times real time.")] = None,
    append: Annotated[
        bool, typer.Option("--append", help="With --kafka: add to a topic that holds events.")
    ] = False,
    state: Annotated[
        str | None, typer.Option(help="Backfill: leave the state for workers.", metavar="redis://…")
    ] = None,
    hgarn: o.Hgarn = None,
    model: o.Model = o.DEFAULT.model,
    visits: o.Visits = o.DEFAULT.visits,
    radius_m: o.RadiusM = o.DEFAULT.radius_m,
    dwell_s: o.DwellS = o.DEFAULT.dwell_s,
    zone_m: o.ZoneM = o.DEFAULT.zone_m,
    explore_threshold: o.ExploreThreshold = o.DEFAULT.explore_threshold,
    namespace: o.Namespace = o.NAMESPACE,
    partitions: o.Partitions = o.PARTITIONS,
) -> None:
    """Run traces through the engine and write forecasts as JSON lines, or send them to Kafka."""
    settings = Settings(model, visits, radius_m, dwell_s, zone_m, explore_threshold)
    if kafka and (out or visits_out or hgarn):
        raise RoamcastError(
            "with --kafka the workers forecast: read them with `roamcast subscribe`"
        )
    if kafka and state:
        raise RoamcastError("--state backfills without Kafka: pass it or --kafka, not both")
    if append and not kafka:
        raise RoamcastError("--append goes with --kafka")
    for path in filter(None, (out, visits_out)):
        if path.suffix.lower() in (".csv", ".parquet", ".geojson"):
            raise RoamcastError(f"{path}: replay writes JSON lines, so name it .jsonl")
    if speed is not None and not (kafka and speed > 0):
        raise RoamcastError("--speed must be above 0, and goes with --kafka")

    from roamcast.stream.summary import Summary

    forecaster = None
    if hgarn:
        trained = load(hgarn, settings)

        from roamcast.stream.hgarn import Forecaster

        forecaster = Forecaster(trained, settings)
    trace = read_trace(files)
    summary = Summary()
    for reason, n in trace.unread.items():
        summary.reject_unread(reason, n)
    if kafka:
        from roamcast.stream.kafka import Cluster

        cluster = Cluster(kafka, namespace, partitions)
        run(_send(trace.rows, cluster, speed, append))
        say(f"{len(trace.rows):,} events sent to {cluster.topic('locations')}")
        if trace.unread:
            say(summary.rejected())
        return

    from roamcast.stream.engine import Engine

    def outputs(engine: Engine, rows: "pl.DataFrame") -> Iterator["Output"]:
        bar = bool(out) or not sys.stdout.isatty()
        yield from _outputs(engine, rows, summary, forecaster, bar=bar)
        if state and summary.rejections.total() == summary.events:  # before --out is replaced
            raise RoamcastError(f"nothing was stored, as every event was {summary.rejected()}")

    def forecast(engine: Engine, rows: "pl.DataFrame") -> None:
        _write(outputs(engine, rows), out, visits_out, files)
        say(summary)

    if state:
        from roamcast.backfill import Backfill

        with opened(state, namespace) as store:
            backfill = Backfill(settings, store, partitions)
            rows = backfill.admit(trace.rows)
            if len(rows) < len(trace.rows):
                summary.reject_unread("forgotten", len(trace.rows) - len(rows))
            forecast(backfill, rows)
            with progress("storing", None):
                backfill.finish()
        say(f"stored in namespace {namespace}: workers will carry on from here")
    else:
        forecast(Engine(settings), trace.rows)


def _simulated(users: int, days: int, seed: int, kind: Kind, interval_s: float) -> "pl.DataFrame":
    import polars as pl

    from roamcast.traces import simulate, table

    if users * days * (86_400 / interval_s if kind == "fixes" else 4) > MAX_SIMULATED_ROWS:
        raise RoamcastError(
            f"that is over {MAX_SIMULATED_ROWS:,} rows: use fewer --users or --days"
        )
    traces = []
    with progress("simulating", users) as advance:
        for life in simulate.lives(users, days, seed):
            fixes = kind == "fixes"
            traces.append(simulate.fixes_of(life, interval_s) if fixes else simulate.stays_of(life))
            advance(1)
    rows = table.in_time_order(pl.concat(traces, rechunk=True))
    return rows.drop("until") if kind == "checkins" else rows


def _outputs(
    engine: "Engine",
    rows: "pl.DataFrame",
    summary: "Summary",
    hgarn: "Forecaster | None" = None,
    *,
    bar: bool = True,
) -> Iterator["Output"]:
    from roamcast.replay import through

    with progress("forecasting", len(rows), shown=bar) as advance:
        for output in through(engine, rows, hgarn):
            summary.add(output.summary)
            advance(output.summary.events)
            yield output


def _write(
    outputs: Iterator["Output"],
    out: Path | None,
    visits_out: Path | None,
    inputs: list[Path],
) -> None:
    from roamcast.stream.messages import lines, visit

    with ExitStack() as stack:
        forecasts = stack.enter_context(writing(out, never=inputs)) if out else sys.stdout.buffer
        taken = [*inputs, out] if out else inputs
        visits = stack.enter_context(writing(visits_out, never=taken)) if visits_out else None
        for output in outputs:
            forecasts.write(lines(output.forecasts))
            if visits:
                visits.write(lines(map(visit, output.visits)))
        forecasts.flush()


async def _send(
    rows: "pl.DataFrame", cluster: "Cluster", speed: float | None, append: bool
) -> None:
    from roamcast.replay import onto
    from roamcast.stream.clients import is_empty
    from roamcast.stream.kafka import sender

    if not append and not await is_empty(cluster, "locations"):
        raise RoamcastError(
            f"{cluster.topic('locations')} already holds events, and its workers would learn from "
            "these too: pass --append if you mean that, or use another --namespace"
        )
    async with sender(cluster) as sending:
        with progress("sending", len(rows)) as advance:
            async for sent in onto(sending, rows, speed):
                advance(sent)
