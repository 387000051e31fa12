"""The `demo` and `simulate` commands, which both use the simulated city."""

import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from roamcast.cli import options as o
from roamcast.cli.replay import summed
from roamcast.cli.serve import until_stopped
from roamcast.cli.terminal import progress, say
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.simulation.names import Device, Disorder
from roamcast.web.access import Access

if TYPE_CHECKING:
    import polars as pl

    from roamcast.stream.messages.schema import Forecast

Kind = Literal["fixes", "stays", "checkins"]
Users = Annotated[int, typer.Option(help="How many people to simulate.", min=1, max=1_000_000)]
Days = Annotated[
    int, typer.Option(help="How many days to simulate, from 1 January 2024.", min=1, max=1000)
]
MAX_SIMULATED_ROWS = 100_000_000


def demo(
    users: Users = 100,
    days: Days = 28,
    seed: o.Seed = 0,
    model: o.Model = o.DEFAULT.model,
    show_map: Annotated[
        bool | None,
        typer.Option(
            "--map/--no-map",
            help="Whether to keep the city running afterwards on a live map in your browser. By "
            "default, the map is served only when you run in a terminal.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        o.common(
            "port",
            "The port to serve the map on. The default is the first free one from 6066.",
            min=0,
            max=65535,
        ),
    ] = None,
) -> None:
    """Try roamcast on a simulated city, and watch its forecasts on a live map.

    It needs no data, no Kafka and no Redis.
    """
    import orjson

    from roamcast.models.registry import host_for
    from roamcast.state.sqlite import SqliteStore
    from roamcast.stream.engine.embedded import EmbeddedEngine
    from roamcast.stream.messages.encoding import encode
    from roamcast.traces.external_sort import Trace
    from roamcast.web.demo import DemoService, live_on, take

    say(f"Simulating {users:,} people for {days} days, with a GPS fix every two minutes.")
    rows, settings = Trace(_simulated(users, days, seed, "fixes", 120)).rows, Settings(model)
    service = DemoService(
        EmbeddedEngine(SqliteStore.in_memory(settings.visit_rule), settings, [host_for(settings)])
    )
    latest: deque[Forecast] = deque(maxlen=1)
    summary = summed(take(service, rows), len(rows), lambda output: latest.extend(output.forecasts))
    if latest:
        say("The last forecast, with three of its places:")
        shown = orjson.loads(encode(latest[0]))
        del shown["places"][3:]
        print(orjson.dumps(shown, option=orjson.OPT_INDENT_2).decode(), flush=True)
    say(summary)
    if sys.stdout.isatty() and sys.stderr.isatty() if show_map is None else show_map:
        until_stopped(service, Access(port=port), lambda: live_on(service, users, days, seed))


def simulate(
    out: Annotated[
        Path, typer.Option(help="The .csv, .jsonl, .parquet or .geojson file to write.")
    ],
    users: Users = 100,
    days: Days = 28,
    kind: Annotated[
        Kind,
        typer.Option(
            help="What to write: noisy GPS `fixes`, the true `stays` with their start and end, or "
            "`checkins`, which are the stays without their end."
        ),
    ] = "fixes",
    device: Annotated[
        Device,
        typer.Option(
            help="What takes the fixes. A `steady` phone reports day and night, and `tunnels` is "
            "one that loses parts of trips. The OwnTracks apps report after 500 m, and Traccar "
            "Client after 75 m. An `ignition` tracker reports only while driving. A `noisy` one "
            "errs by 80 m."
        ),
    ] = "steady",
    disorder: Annotated[
        Disorder | None,
        typer.Option(
            help="Write the rows in the order in which they would be delivered: after two or eight "
            "hours offline each day, with the eight hours' backlog newest first or shuffled, or "
            "from two senders of which one uploads at night. By default they are in time order."
        ),
    ] = None,
    interval_s: Annotated[
        float | None,
        typer.Option(
            help="The number of seconds between one person's GPS fixes, of which a device may "
            "report only some. The default depends on --device, and is 60 for a steady phone.",
            min=1,
            max=86_400,
        ),
    ] = None,
    seed: o.Seed = 0,
) -> None:
    """Write a file of simulated location events, to try the other commands on.

    The simulated people follow routines and sometimes explore new places.
    """
    if kind != "fixes" and device != "steady":
        raise RoamcastError("--device goes with --kind fixes")

    from roamcast.simulation.delivery import in_delivery_order
    from roamcast.traces import table
    from roamcast.traces.write import Files, streamed

    with Files().table(out) as write:
        people = _simulated(users, days, seed, kind, interval_s, device)
        n_events, tables = in_delivery_order(people, disorder, seed)
        write(streamed(map(table.with_dates, tables)))
    say(f"{n_events:,} events of {users:,} users written to {out}")


def _simulated(
    users: int,
    days: int,
    seed: int,
    kind: Kind,
    interval_s: float | None,
    device: Device = "steady",
) -> Iterator[pl.DataFrame]:
    """Yield an event table for each simulated person."""
    from roamcast.simulation import devices, simulate

    fixes = kind == "fixes"
    if users * days * (devices.daily_rows(device, interval_s) if fixes else 4) > MAX_SIMULATED_ROWS:
        raise RoamcastError(
            f"that is over {MAX_SIMULATED_ROWS:,} rows: use fewer --users or --days"
        )
    with progress("simulating", users) as advance:
        for life in simulate.lives(users, days, seed):
            if fixes:
                yield devices.reports_of(life, device, interval_s)
            else:
                yield simulate.stays_of(life).drop(["until"] if kind == "checkins" else [])
            advance(1)
