"""The files that `replay` writes, and the options that name them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from roamcast.cli.groups import Group
from roamcast.models.settings import Labeller, Settings
from roamcast.models.units import MINUTE_MS

if TYPE_CHECKING:
    from roamcast.replay import Pauses
    from roamcast.stream.engine.announcer import ForecastSink
    from roamcast.stream.engine.core import Engine
    from roamcast.stream.engine.output import Output
    from roamcast.traces.write import Files

AREAS_EVERY_MS = 15 * MINUTE_MS


class Paths(NamedTuple):
    """The files to write, if any."""

    forecasts: Path | None
    enroute: Path | None
    visits: Path | None
    corrections: Path | None
    areas: Path | None
    stays: Path | None
    trips: Path | None
    places: Path | None
    users: Path | None


def _file(help: str) -> Any:
    """Declare an option in the panel of output files in `--help`."""
    panel = "Output files, as .jsonl, .csv, .parquet or .geojson"
    return typer.Option(help=help, rich_help_panel=panel)


def _paths(
    out: Annotated[Path | None, _file("Write the forecasts here, not to standard output.")] = None,
    enroute_out: Annotated[
        Path | None, _file("Write the forecasts on the way, of where and when each trip will end.")
    ] = None,
    visits_out: Annotated[
        Path | None, _file("Write each visit as it was announced, even if it was retracted later.")
    ] = None,
    corrections_out: Annotated[
        Path | None, _file("Write the corrections to announced visits, such as retractions.")
    ] = None,
    areas_out: Annotated[
        Path | None,
        _file(
            "Write the present and expected load of every area that has five users or more, at "
            "each quarter of an hour."
        ),
    ] = None,
    stays_out: Annotated[
        Path | None, _file("Write the stays as they are finally known, with their starts and ends.")
    ] = None,
    trips_out: Annotated[
        Path | None, _file("Write the trips between stays, with their times and distances.")
    ] = None,
    places_out: Annotated[
        Path | None, _file("Write each user's places, with their labels and visits.")
    ] = None,
    users_out: Annotated[
        Path | None,
        _file(
            "Write each user's visits, exploration ratio, profile, radius of gyration and entropy."
        ),
    ] = None,
) -> Paths:
    tables = stays_out, trips_out, places_out, users_out
    return Paths(out, enroute_out, visits_out, corrections_out, areas_out, *tables)


Outputs = Annotated[Paths, Group(_paths)]


@contextmanager
def writing(
    files: Files, paths: Paths, stdout: IO[bytes] | None, labeller_of: Callable[[str], Labeller]
) -> Iterator[tuple[ForecastSink, Callable[[Output], None], IO[bytes] | None]]:
    """Open the files, and yield a sink for forecasts, a writer of batches and the areas' file.

    Forecasts that have no file go to `stdout`, if that is given. The stays, and the tables that
    follow from them, are written when the block ends.
    """
    from roamcast import tables
    from roamcast.stream.engine.stays import Ledger
    from roamcast.stream.messages.encoding import encode, encode_lines
    from roamcast.traces.output_schemas import AREAS, CORRECTIONS, ENROUTE, FORECASTS, STAYS, VISITS

    lines: list[bytes] = []
    ledger = Ledger()

    def write(output: Output) -> None:
        if forecasts:
            forecasts.write(b"\n".join([*lines, b""]))
        lines.clear()
        if enroute:
            enroute.write(encode_lines(output.enroute))
        if visits:
            visits.write(encode_lines(output.visits))
        if corrections:
            corrections.write(encode_lines(output.corrections))
        if stays or derived:
            ledger.follow(output.news)

    with ExitStack() as stack:
        layouts = FORECASTS, ENROUTE, VISITS, CORRECTIONS, AREAS, STAYS
        out, enroute, visits, corrections, areas, stays = (
            stack.enter_context(files.lines(path, layout)) if path else None
            for path, layout in zip(paths, layouts, strict=False)
        )
        makers = tables.trips, tables.places, tables.users
        derived = [
            (make, stack.enter_context(files.table(path)))
            for make, path in zip(makers, (paths.trips, paths.places, paths.users), strict=True)
            if path
        ]
        forecasts = out or stdout
        yield lambda forecast: lines.append(encode(forecast)), write, areas
        if forecasts:
            forecasts.flush()
        final = encode_lines(ledger.final(labeller_of))
        if stays:
            stays.write(final)
        for make, write_table in derived:
            write_table(make(STAYS.scan(final).collect()))


def area_writer(engine: Engine, settings: Settings, file: IO[bytes]) -> Pauses:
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
