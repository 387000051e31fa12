"""A command's input files, and the options that say how to read them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from roamcast.cli.groups import Group
from roamcast.cli.terminal import progress, say
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.traces.hints import DateOrder, Hints

if TYPE_CHECKING:
    from roamcast.traces.external_sort import Trace
    from roamcast.traces.rejections import RejectionLog
    from roamcast.traces.write import Files


@dataclass
class Traces:
    """The input files of a command, with hints for reading them.

    `rejected` is the file that `--rejected` names, to which unused rows are written.
    """

    names: list[Path]
    hints: Hints
    rejected: Path | None

    def outputs(self, settings: Settings) -> Files:
        """Return a writer of output files that refuses to overwrite an input or `--places`."""
        if settings.places:
            self._files.spare(settings.places.file)
        return self._files

    @cached_property
    def _files(self) -> Files:
        from roamcast.traces.sources import paths_in
        from roamcast.traces.write import Files

        return Files(list(paths_in(self.names)))

    @contextmanager
    def read(self, settings: Settings) -> Iterator[tuple[Trace, RejectionLog]]:
        """Read the files, and yield their events in time order with a log of rejected rows.

        Notes on how the files were read are printed first. When the block ends, the `--rejected`
        file is completed and examples of skipped rows are printed.
        """
        from roamcast.traces.read import read
        from roamcast.traces.rejections import REJECTED, RejectionLog
        from roamcast.traces.write import Layout

        with ExitStack() as stack:
            rejections = RejectionLog()
            if self.rejected:
                lines = stack.enter_context(
                    self.outputs(settings).lines(self.rejected, Layout(REJECTED))
                )
                rejections = RejectionLog(lambda rows: lines.write(rows.write_ndjson().encode()))
            try:
                with progress("reading", None):
                    trace = read(self.names, self.hints, rejections)
            except RoamcastError:
                # Keep the file of rejected rows, since they may explain the error.
                if rejections.unread:
                    stack.close()
                raise
            for note in rejections.notes:
                say(note)
            yield trace, rejections
        for example in rejections.examples:
            say(f"skipped {example}")

    def whole(self, settings: Settings) -> tuple[Trace, RejectionLog]:
        """Return all events, with the log of rejected rows.

        With `--rejected`, the events are also run through an engine with no models, so that the
        file includes the rows that the engine rejects.
        """
        from roamcast.replay import run_engine
        from roamcast.stream.engine.core import Engine

        with self.read(settings) as (trace, rejections):
            if self.rejected:
                for _ in run_engine(Engine(settings, models=[]), trace, rejections):
                    pass
            return trace, rejections


def _reading(help: str, **more: Any) -> Any:
    """Declare an option in the "Reading" panel of `--help`."""
    return typer.Option(help=help, rich_help_panel="Reading", show_default=False, **more)


def _traces(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Files of GPS fixes or check-ins, such as CSV, Parquet, GPX or Google Takeout. "
            "Folders, glob patterns and - for standard input work too."
        ),
    ],
    column: Annotated[
        list[str] | None,
        _reading(
            "Say which column holds a field, as in lat=Y or user=truck_no. Repeat the option "
            "for several fields.",
            metavar="FIELD=NAME",
        ),
    ] = None,
    user: Annotated[
        str | None,
        _reading(
            "The user to assign to files that have no user column. By default, each such file "
            "is one user, named after the file."
        ),
    ] = None,
    timezone: Annotated[
        str | None,
        _reading(
            "The time zone of times that state none, such as Europe/Paris. The default is UTC."
        ),
    ] = None,
    date_order: Annotated[
        DateOrder | None,
        _reading("The order of day, month and year in ambiguous dates such as 03/04/2024."),
    ] = None,
    time_format: Annotated[
        str | None,
        _reading(
            "How a table's times are spelt, in strptime's codes, such as '%d%m%y %H%M%S'. A date "
            "and a time in separate columns are joined by a space.",
            metavar="FORMAT",
        ),
    ] = None,
    crs: Annotated[
        str | None,
        _reading(
            "The coordinate reference system of coordinates that are not in degrees, such as "
            "EPSG:3857.",
            metavar="EPSG:N",
        ),
    ] = None,
    rejected: Annotated[
        Path | None,
        _reading(
            "Write every row that is not used, with the reason, to this .csv, .jsonl or "
            ".parquet file."
        ),
    ] = None,
) -> Traces:
    pairs = [pair.partition("=") for pair in column or ()]
    if bare := [field for field, sign, _ in pairs if not sign]:
        raise RoamcastError(f"--column takes FIELD=COLUMN, such as lat=Y, not {bare[0]}")
    columns = {field: name for field, _, name in pairs}
    return Traces(files, Hints(columns, user, timezone, date_order, crs, time_format), rejected)


Input = Annotated[Traces, Group(_traces)]
