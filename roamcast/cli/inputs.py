"""The traces that a command is given, and the options that say how to read them."""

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
    import polars as pl

    from roamcast.traces.external_sort import Trace
    from roamcast.traces.rejections import RejectionLog
    from roamcast.traces.write import Files


@dataclass
class Traces:
    names: list[Path]
    hints: Hints
    rejected: Path | None

    def outputs(self, settings: Settings) -> "Files":
        if settings.places:
            self._files.spare(settings.places.file)
        return self._files

    @cached_property
    def _files(self) -> "Files":
        from roamcast.traces.sources import paths_in
        from roamcast.traces.write import Files

        return Files(list(paths_in(self.names)))

    @contextmanager
    def read(self, settings: Settings) -> Iterator[tuple["Trace", "RejectionLog"]]:
        """On leaving, what was assumed and skipped is said, and the rejected rows are written."""
        from roamcast.traces.read import read
        from roamcast.traces.rejections import REJECTED, RejectionLog
        from roamcast.traces.write import Layout

        with ExitStack() as stack:
            account = RejectionLog()
            if self.rejected:
                lines = stack.enter_context(
                    self.outputs(settings).lines(self.rejected, Layout(REJECTED))
                )
                account = RejectionLog(lambda rows: lines.write(rows.write_ndjson().encode()))
            try:
                with progress("reading", None):
                    trace = read(self.names, self.hints, account)
            except RoamcastError:
                if account.unread:  # those rows may be what explains it
                    stack.close()
                raise
            for note in account.notes:
                say(note)
            yield trace, account
        for example in account.examples:
            say(f"skipped {example}")

    def whole(self, settings: Settings) -> tuple["pl.DataFrame", "RejectionLog"]:
        """As one table, in memory."""
        from roamcast.replay import run_engine
        from roamcast.stream.engine.core import Engine

        with self.read(settings) as (trace, account):
            if self.rejected:
                for _ in run_engine(Engine(settings, models=[]), trace, account):
                    pass
            return trace.rows, account


def _reading(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Reading", show_default=False, **more)


def _traces(
    files: Annotated[
        list[Path],
        typer.Argument(help="Files in any known format, folders, patterns, or - for stdin."),
    ],
    column: Annotated[
        list[str] | None, _reading("Which column holds a field. Repeat it.", metavar="FIELD=NAME")
    ] = None,
    user: Annotated[str | None, _reading("Of the files that name no user.")] = None,
    timezone: Annotated[str | None, _reading("Of times with no zone, instead of UTC.")] = None,
    date_order: Annotated[DateOrder | None, _reading("Of dates such as 03/04/2024.")] = None,
    crs: Annotated[str | None, _reading("Of coordinates in metres.", metavar="EPSG:N")] = None,
    rejected: Annotated[Path | None, _reading("For every row that is not used.")] = None,
) -> Traces:
    pairs = [pair.partition("=") for pair in column or ()]
    if bare := [field for field, sign, _ in pairs if not sign]:
        raise RoamcastError(f"--column takes FIELD=COLUMN, such as lat=Y, not {bare[0]}")
    columns = {field: name for field, _, name in pairs}
    return Traces(files, Hints(columns, user, timezone, date_order, crs), rejected)


Input = Annotated[Traces, Group(_traces)]
