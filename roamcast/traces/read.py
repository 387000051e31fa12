"""This module reads files into a trace, and data frames into an event table."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.traces import table
from roamcast.traces.external_sort import Trace, ahead
from roamcast.traces.file_users import FileUsers
from roamcast.traces.formats import Format, format_of
from roamcast.traces.formats.raw import TABLE_ROWS, numbered
from roamcast.traces.hints import Hints
from roamcast.traces.interpret import Interpreter, Origin
from roamcast.traces.rejections import SHOWN, RejectionLog, origins
from roamcast.traces.rollover import Rollovers
from roamcast.traces.sources import NotATrace, Source, reading, sources_in

_log = logging.getLogger("roamcast.traces")


def read(
    names: Sequence[Path], hints: Hints | None = None, rejections: RejectionLog | None = None
) -> Trace:
    """Read files, folders, archives and glob patterns into one trace, sorted by time.

    Rows may come in any order. Those with equal times keep the order of the files, and of the rows
    within each. `hints` says how to read ambiguous files, and `rejections` receives unusable
    rows and notes. Dates that a GPS week rollover made early are corrected.

    A file that holds no trace is skipped if it was found in a folder or an archive. Raises
    `RoamcastError` if such a file was named directly, if a file is unreadable or ambiguous, or if
    no row at all is usable.
    """
    with ExitStack() as stack:
        sources = sources_in(names, stack)
        reader = _Reader(sources, hints or Hints(), rejections or RejectionLog())
        trace = Trace(reader.tables())
    passed_over = reader.passed_over
    if not len(trace):
        why = next(iter(passed_over), f"{names[0]} holds no file")
        raise RoamcastError(why if len(passed_over) < 2 else f"no file holds a trace; {why}")
    for why in passed_over[:SHOWN]:
        reader.rejections.note(f"passed over a file: {why.partition('; ')[0]}")
    if passed_over[SHOWN:]:
        reader.rejections.note(f"passed over {len(passed_over) - SHOWN:,} more files")
    for note in reader.rejections.left_out_notes():
        reader.rejections.note(note)
    if "user" not in reader.hints.columns and (
        joined := reader.file_users.joined(reader.rejections.note)
    ):
        trace = Trace(rows.with_columns(pl.col("user").replace(joined)) for rows in trace)
    if (rollovers := Rollovers(trace, trace.span_ms)).rows:
        reader.rejections.note(rollovers.note)
        return Trace(map(rollovers.corrected, trace))
    return trace


def read_frame(raw: pl.DataFrame, hints: Hints) -> tuple[pl.DataFrame, Counter[str]]:
    """Return a data frame as an event table in time order, and its unreadable rows by reason.

    The second result is a count for each reason. Raises `RoamcastError` if a required column is
    missing, if the frame is ambiguous, or if it has unreadable rows and no usable ones. A GPS
    week rollover is corrected. That, and rows that are left out, get a warning in the log.
    """
    rejections, name = RejectionLog(), "the frame"
    raw = numbered(raw, 0).with_columns(origins(rejections.add_file(name, "row")))
    rows = Interpreter(Origin(name, "user", lambda: iter([raw])), hints, rejections).usable(raw)
    if rows.is_empty() and rejections.examples:
        raise RoamcastError(f"{rejections.examples[0]}; no row is usable")
    for note in rejections.left_out_notes():
        _log.warning("%s", note)
    rows = table.in_time_order(rows)
    span_ms = rows["time"][-1] - rows["time"][0] if len(rows) else 0
    if (rollovers := Rollovers([rows], span_ms)).rows:
        _log.warning("%s", rollovers.note)
        rows = table.in_time_order(rollovers.corrected(rows))
    return rows, rejections.unread


class _Reader:
    """Reads files into event tables, and keeps in `passed_over` why any file was skipped."""

    def __init__(self, sources: list[Source], hints: Hints, rejections: RejectionLog) -> None:
        self._sources, self.hints, self.rejections = sources, hints, rejections
        self.file_users = FileUsers([] if hints.user else sources)
        self.passed_over: list[str] = []

    def tables(self) -> Iterator[pl.DataFrame]:
        """Yield the usable rows of each file as event tables."""
        for form, alike in groupby(self._recognised(self._sources), key=lambda found: found[0]):
            files = [source for _, source in alike]
            # Data sets come in thousands of small files, where the overhead of a table for each
            # would outweigh the rows. So files whose format fixes the columns are read together.
            for some in [files] if form.has_fields else [[file] for file in files]:
                try:
                    yield from self._usable(form, some)
                except NotATrace as why:
                    self._pass_over(some[0], why)

    def _recognised(self, sources: list[Source]) -> Iterator[tuple[Format, Source]]:
        """Yield each file with its format, skipping those that are plainly not traces."""
        for source in sources:
            source.user = self.hints.user or source.user
            try:
                with reading(source):
                    form = format_of(source)
            except NotATrace as why:
                self._pass_over(source, why)
            else:
                if form:
                    yield form, source

    def _pass_over(self, source: Source, why: NotATrace) -> None:
        """Record why a file is skipped, or raise an error if it was named directly."""
        if source.named:
            raise RoamcastError(why)
        self.passed_over.append(str(why))

    def _usable(self, form: Format, files: list[Source]) -> Iterator[pl.DataFrame]:
        """Yield the event tables of files that share a format. Raises `NotATrace` if all fail."""
        rejections, source, usable = self.rejections, files[0], 0
        shown, passed_over = len(rejections.examples), len(self.passed_over)
        again = partial(form.read, replace(source), self.hints)  # A copy, so as to count once.
        origin = Origin(source, source.user, again, not form.has_fields, form.has_nulls)
        hints = self.hints
        if form.has_fields:
            hints = replace(hints, columns={}, crs=None, time_format=None)
        interpreter = Interpreter(origin, hints, rejections)
        with reading(source):
            for rows in map(interpreter.usable, ahead(_gathered(self._raw(form, files)))):
                usable += len(rows)
                if form.fills_user or not interpreter.has_users:
                    self.file_users.add(rows)
                yield rows
        for file in files:
            rejections.left_out.update(file.left_out)
            for note in file.notes:
                rejections.note(note)
        if not usable and len(self.passed_over) - passed_over < len(files):
            why = next(iter(rejections.examples[shown:]), f"{source}: {form.why_empty}")
            raise NotATrace(f"{why}; no row is usable")

    def _raw(self, form: Format, files: list[Source]) -> Iterator[pl.DataFrame]:
        """Yield the files' raw tables, with each row's file and line in the column `ORIGIN`."""
        for source in files:
            number = self.rejections.add_file(str(source), form.unit)
            is_empty = True
            with reading(source):
                for raw in form.read(source, self.hints):
                    is_empty &= raw.is_empty()
                    yield raw.with_columns(origins(number))
            if is_empty and form.has_fields:
                self._pass_over(source, NotATrace(f"{source}: {form.why_empty}; no row is usable"))


def _gathered(tables: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Join consecutive tables until each has at least `TABLE_ROWS` rows, except the last."""
    held: list[pl.DataFrame] = []
    rows = 0
    for raw in tables:
        held.append(raw)
        rows += len(raw)
        if rows >= TABLE_ROWS:
            yield pl.concat(held, how="diagonal_relaxed")
            held, rows = [], 0
    if held:
        yield pl.concat(held, how="diagonal_relaxed")
