"""This module defines raw tables, which are what the reader of every format yields.

A raw table has whatever columns the file has, not yet matched to event fields. It also has a few
columns whose names begin with `#`, which say where a row came from and how to read it.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import NoneType
from typing import Any

import polars as pl

from roamcast.traces.columns import count_known

LINE = "#line"  # This column holds the number of the line, row or item in the file.
CRS = "#crs"  # This column holds the coordinate reference system, if the file declares one.
# These columns are set only for input that could not be read as a row: why not, and its text.
REASON, DETAIL, TEXT = "#reason", "#detail", "#text"

TABLE_ROWS = 1 << 15  # Rows are gathered into tables of at least this many, except the last.
MAX_KEYS = 200  # After this many distinct keys, only those with known names become columns.

type Record = dict[str, Any]


def unreadable(line: int, reason: str, detail: str, text: str) -> Record:
    """Return a record that stands for unreadable input, so that it is reported as rejected."""
    return {LINE: line, REASON: reason, DETAIL: detail, TEXT: text}


def tables_of(records: Iterable[Record]) -> Iterator[pl.DataFrame]:
    """Yield the records as raw tables. Nested objects become columns such as `position.lat`."""
    records = iter(records)
    while some := list(islice(records, TABLE_ROWS)):
        yield pl.DataFrame(dict(_columns(some, "")))


def numbered(rows: pl.DataFrame, first: int) -> pl.DataFrame:
    """Add the column `LINE`, counting from `first`."""
    return rows.with_row_index(LINE, first)


def _columns(records: list[Record], prefix: str) -> Iterator[tuple[str, pl.Series]]:
    """Yield a name and a column for each key, flattening one level of nested objects."""
    keys = list(dict.fromkeys(chain.from_iterable(records)))
    for key in keys[:MAX_KEYS] + [
        k for k in keys[MAX_KEYS:] if k[:1] == "#" or count_known([k], {})
    ]:
        values = [record.get(key) for record in records]
        types = set(map(type, values)) - {NoneType}
        if dict in types and not prefix:
            yield from _columns([v if type(v) is dict else {} for v in values], f"{key}.")
        if types == {str}:
            yield prefix + key, pl.Series(values, dtype=pl.String)
        elif float in types and types <= {int, float}:
            yield prefix + key, pl.Series(values, dtype=pl.Float64)
        elif key == LINE:
            yield prefix + key, pl.Series(values, dtype=pl.Int64)
        elif types - {dict}:
            yield prefix + key, pl.Series(list(map(_as_text, values)), dtype=pl.String)


def _as_text(value: object) -> str | None:
    return str(value) if type(value) in (str, int, float) else None
