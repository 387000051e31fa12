"""This module sorts any number of events by time, in bounded memory.

Rows are sorted in runs that fit in memory, and each run is written to a temporary file in pages.
The runs are read back together, one span of time after another, and each span is sorted again.
This is faster than the general out-of-core sorts of DuckDB and Polars.
"""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.stream.messages.events import END_OF_TIME_MS
from roamcast.traces import table
from roamcast.traces.table import ORIGIN

RUN_BYTES = 48 << 20  # A run is written to disk once its rows take this much memory.
PAGE_ROWS = 4096  # A run is read back in pages of this many rows.


class _Page(NamedTuple):
    """Locates one page of a sorted run in the temporary file."""

    first_ms: int  # The time of the page's first row.
    start: int  # The page's offset in the file, in bytes.
    size: int  # The page's length in bytes.


class _Cursor:
    """Reads one sorted run, and remembers how far it has got."""

    def __init__(self, rest: pl.DataFrame, pages: list[_Page], file: IO[bytes] | None) -> None:
        self._rest, self._pages, self._file = rest, deque(pages), file

    def until(self, end_ms: int) -> Iterator[pl.DataFrame]:
        """Yield the run's unread rows that are earlier than `end_ms`."""
        while self._file and self._pages and self._pages[0].first_ms < end_ms:
            _, start, size = self._pages.popleft()
            yield self._rest
            self._rest = pl.read_ipc_stream(os.pread(self._file.fileno(), size, start))
        if len(self._rest):
            n = int(self._rest["time"].to_numpy().searchsorted(end_ms))
            yield self._rest[:n]
            self._rest = self._rest[n:]


class Trace:
    """Holds events sorted by time, on disk if they are many.

    Iterating yields event tables, earliest first, and can be repeated. Events with equal times
    keep their input order. `len` gives the number of events, and `span_ms` the time from the first
    to the last.
    """

    def __init__(self, tables: Iterable[pl.DataFrame]) -> None:
        self._file: IO[bytes] | None = None
        self._runs: list[list[_Page]] = []
        self._size, self._span_pages = 0, RUN_BYTES
        self._ends_ms: list[int] = []  # The first and the last time of each run.
        held: list[pl.DataFrame] = []
        held_bytes = 0
        for rows in tables:
            held.append(rows)
            self._size += len(rows)
            if (held_bytes := held_bytes + _bytes_in(rows)) >= RUN_BYTES:
                self._spill(self._run_of(held))
                held, held_bytes = [], 0
        self._last = self._run_of(held) if held else pl.DataFrame()
        self.span_ms = max(self._ends_ms, default=0) - min(self._ends_ms, default=0)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return ahead(self._spans())

    @property
    def rows(self) -> pl.DataFrame:
        """Return all the events as one table in memory."""
        return pl.concat(self, how="diagonal").drop(ORIGIN, strict=False)

    def _run_of(self, tables: list[pl.DataFrame]) -> pl.DataFrame:
        """Sort tables into one run, and note its ends."""
        rows = _sorted(tables)
        self._ends_ms += *rows["time"].head(1), *rows["time"].tail(1)
        return rows

    def _spill(self, rows: pl.DataFrame) -> None:
        """Append a sorted run to the temporary file."""
        self._span_pages = min(self._span_pages, len(rows) // PAGE_ROWS // 2 + 1)
        self._runs.append(pages := [])
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (The finaliser closes it.)
                weakref.finalize(self, self._file.close)
            for page in rows.iter_slices(PAGE_ROWS):
                start, data = self._file.tell(), page.write_ipc_stream(None).getbuffer()
                pages.append(_Page(page["time"][0], start, self._file.write(data)))
            self._file.flush()
        except OSError as error:
            raise RoamcastError(
                f"cannot sort in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to another folder"
            ) from None

    def _spans(self) -> Iterator[pl.DataFrame]:
        """Merge the runs, yielding one sorted table for each span of time."""
        cursors = [_Cursor(pl.DataFrame(), pages, self._file) for pages in self._runs]
        cursors.append(_Cursor(self._last, [], None))
        firsts_ms = sorted(page.first_ms for pages in self._runs for page in pages)
        for end_ms in *firsts_ms[:: self._span_pages], END_OF_TIME_MS:
            if parts := [rows for cursor in cursors for rows in cursor.until(end_ms) if len(rows)]:
                yield _sorted(parts)


def _sorted(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return table.in_time_order(pl.concat(tables, how="diagonal", rechunk=True))


def ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield the items, producing each next one on another thread while the caller works.

    An item that is None ends the iteration.
    """
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _bytes_in(rows: pl.DataFrame) -> int:
    """Estimate a table's memory, adding the 16 bytes per string that Polars leaves out."""
    return int(rows.estimated_size()) + 16 * len(rows) * rows.dtypes.count(pl.String())
