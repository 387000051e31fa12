"""Any number of events in time order, in bounded memory.

Rows are sorted a run at a time, and runs wait on disk. They are read back one span of time after
another, and each span is sorted again. The out-of-core sorts of DuckDB and Polars took half as long
again on 25 million shuffled rows.
"""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple, TypeVar

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.stream.messages.events import END_OF_TIME_MS
from roamcast.traces import table
from roamcast.traces.table import ORIGIN

RUN_BYTES = 48 << 20
PAGE_ROWS = 4096  # the least that is read back from a run

Item = TypeVar("Item")


class _Page(NamedTuple):
    first_ms: int
    start: int  # in the file
    size: int


class _Cursor:
    """How far a sorted run has been read."""

    def __init__(self, rest: pl.DataFrame, pages: list[_Page], file: IO[bytes] | None) -> None:
        self._rest, self._pages, self._file = rest, deque(pages), file

    def until(self, end_ms: int) -> Iterator[pl.DataFrame]:
        while self._file and self._pages and self._pages[0].first_ms < end_ms:
            _, start, size = self._pages.popleft()
            yield self._rest
            self._rest = pl.read_ipc_stream(os.pread(self._file.fileno(), size, start))
        if len(self._rest):
            n = int(self._rest["time"].to_numpy().searchsorted(end_ms))
            yield self._rest[:n]
            self._rest = self._rest[n:]


class Trace:
    """Iterating gives normal tables, earliest first. Ties keep the order in which they came."""

    def __init__(self, tables: Iterable[pl.DataFrame]) -> None:
        self._file: IO[bytes] | None = None
        self._runs: list[list[_Page]] = []
        self._size, self._span_pages = 0, RUN_BYTES
        held: list[pl.DataFrame] = []
        held_bytes = 0
        for rows in tables:
            held.append(rows)
            self._size += len(rows)
            if (held_bytes := held_bytes + _bytes_in(rows)) >= RUN_BYTES:
                self._spill(_sorted(held))
                held, held_bytes = [], 0
        self._last = _sorted(held) if held else pl.DataFrame()

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return ahead(self._spans())

    @property
    def rows(self) -> pl.DataFrame:
        """All at once, in memory."""
        return pl.concat(self, how="diagonal").drop(ORIGIN, strict=False)

    def _spill(self, rows: pl.DataFrame) -> None:
        self._span_pages = min(self._span_pages, len(rows) // PAGE_ROWS // 2 + 1)
        self._runs.append(pages := [])
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name to outlive us)
                weakref.finalize(self, self._file.close)
            for page in rows.iter_slices(PAGE_ROWS):
                start, data = self._file.tell(), page.write_ipc_stream(None).getbuffer()
                pages.append(_Page(page["time"][0], start, self._file.write(data)))
            self._file.flush()
        except OSError as error:
            raise RoamcastError(
                f"cannot sort in {tempfile.gettempdir()} ({error.strerror}): set TMPDIR"
            ) from None

    def _spans(self) -> Iterator[pl.DataFrame]:
        cursors = [_Cursor(pl.DataFrame(), pages, self._file) for pages in self._runs]
        cursors.append(_Cursor(self._last, [], None))
        firsts_ms = sorted(page.first_ms for pages in self._runs for page in pages)
        for end_ms in *firsts_ms[:: self._span_pages], END_OF_TIME_MS:
            if parts := [rows for cursor in cursors for rows in cursor.until(end_ms) if len(rows)]:
                yield _sorted(parts)


def _sorted(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return table.in_time_order(pl.concat(tables, how="diagonal", rechunk=True))


def ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Have the next item made on another thread, while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


def _bytes_in(rows: pl.DataFrame) -> int:
    """Polars' estimate leaves out the 16 bytes that each text takes besides its characters."""
    return int(rows.estimated_size()) + 16 * len(rows) * rows.dtypes.count(pl.String())
