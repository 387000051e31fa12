"""Reading CSV, JSON lines and Parquet into one table of events, in time order."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import charset_normalizer
import numpy as np
import polars as pl

from roamcast.models.settings import RoamcastError
from roamcast.stream.events import decode
from roamcast.traces import table
from roamcast.traces.table import OPTIONAL, REQUIRED

HEADER_LINES = 50  # how far down a title may push the header
SEPARATORS = ",;\t|"
EXAMPLES = 3


@dataclass
class Trace:
    """Usable rows, as `table.normalise` gives them, and an account of the others."""

    rows: pl.DataFrame
    unread: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)


def read(paths: Sequence[Path]) -> Trace:
    """Rows may come in any order. Ties keep the order of the files, and of their rows."""
    traces = [_read_one(path) for path in paths]
    rows = pl.concat([trace.rows for trace in traces], how="diagonal")
    unread = sum((trace.unread for trace in traces), Counter())
    examples = [example for trace in traces for example in trace.examples]
    return Trace(table.in_time_order(rows), unread, examples[:EXAMPLES])


def read_table(path: Path, columns: Sequence[str]) -> pl.DataFrame:
    """Some columns of a CSV or Parquet file that holds something other than events."""
    with _reading(path, _TABLES):
        given = _TABLES[path.suffix.lower()](path, columns)
        return table.converted(_known_columns(given, path, columns, ()))


@contextmanager
def _reading(path: Path, suffixes: Collection[str]) -> Iterator[None]:
    if path.suffix.lower() not in suffixes:
        raise RoamcastError(f"{path}: the name must end in one of {', '.join(suffixes)}")
    try:
        yield
    except OSError as error:
        raise RoamcastError(f"cannot read {path}: {error.strerror or error}") from None
    except pl.exceptions.PolarsError as error:
        raise RoamcastError(f"cannot read {path}: {str(error).splitlines()[0]}") from None


def _read_one(path: Path) -> Trace:
    with _reading(path, [*_TABLES, ".jsonl", ".ndjson"]):
        reader = _TABLES.get(path.suffix.lower())
        trace = _from_table(reader(path, REQUIRED), path) if reader else _read_json_lines(path)
    if trace.rows.is_empty():
        raise RoamcastError(next(iter(trace.examples), f"{path} is empty") + "; no row is usable")
    return trace


def _read_parquet(path: Path, required: Sequence[str]) -> pl.DataFrame:
    with path.open("rb") as file:
        return pl.read_parquet(file)


def _read_csv(path: Path, required: Sequence[str]) -> pl.DataFrame:
    """The header is the line that names most of the required columns."""
    data = _utf8(path)
    lines = data[: 1 << 20].decode(errors="ignore").split("\n")[:HEADER_LINES]

    def known_columns(line_and_separator: tuple[int, str]) -> int:
        line, separator = line_and_separator
        names = next(csv.reader([lines[line][:10_000]], delimiter=separator), [])
        return len(set(map(_tidy, names)) & set(required))

    line, separator = max(
        ((n, s) for n in range(len(lines)) for s in SEPARATORS), key=known_columns
    )
    rows = pl.read_csv(data, separator=separator, skip_lines=line, infer_schema=False)
    return rows.select(pl.all().str.strip_chars())


def _tidy(name: str) -> str:
    return name.strip().lower()


def _known_columns(
    given: pl.DataFrame, path: Path, required: Sequence[str], optional: Sequence[str]
) -> pl.DataFrame:
    """Those columns, whatever their case."""
    names = [_tidy(name).split("_duplicated_")[0] for name in given.columns]
    if not set(required) <= set(names):
        found = ", ".join(given.columns)[:200]
        raise RoamcastError(
            f"{path}: expected the columns {', '.join(required)}, but found {found}"
        )
    known = [name for name in (*required, *optional) if name in names]
    if twice := [name for name in known if names.count(name) > 1]:
        raise RoamcastError(f"{path}: two columns are named {twice[0]}: rename one")
    return given.select(given.to_series(names.index(name)).alias(name) for name in known)


def _read_json_lines(path: Path) -> Trace:
    lines = [line if line.strip() else None for line in _utf8(path).splitlines()]
    if lines and lines[0] and lines[0].strip() == b"[":
        raise RoamcastError(f"{path} is one JSON array over many lines: write one event a line")
    decoded = decode(lines, np.zeros(len(lines), np.int64))
    rows = table.from_events(decoded.events)
    bad_time = rows.select(table.has_bad_time(rows)).to_series()
    faults = [(u.record, u.reason.name.lower(), u.detail) for u in decoded.unusable]
    faults += [(decoded.records[i], "bad_time", table.TIME_HINT) for i in bad_time.arg_true()]
    examples = [f"{path}, line {line + 1}: {why}" for line, _, why in sorted(faults)[:EXAMPLES]]
    return Trace(rows.filter(~bad_time), Counter(reason for _, reason, _ in faults), examples)


def _from_table(given: pl.DataFrame, path: Path) -> Trace:
    given = _known_columns(given, path, REQUIRED, OPTIONAL)
    rows = table.normalise(given)
    faults = table.faults(rows)
    bad = faults.is_not_null().arg_true()
    # A spreadsheet leaves empty rows behind, which are nobody's events.
    blank = pl.all_horizontal(pl.all().cast(pl.String).str.strip_chars().fill_null("") == "")
    bad = bad.filter(~given[bad].select(blank).to_series())
    examples = []
    for row in bad.head(EXAMPLES):
        column = faults[row]
        hint = f" ({table.TIME_HINT})" if column in table.TIMES else ""
        value = str(given[row, column] or "")[:60]
        examples.append(f"{path}, row {row + 1}: cannot use {column} {value!r}{hint}")
    unread = Counter("bad_time" if name in table.TIMES else "bad_field" for name in faults[bad])
    return Trace(rows.filter(faults.is_null()), unread, examples)


def _utf8(path: Path) -> bytes:
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if text is None:
        raise RoamcastError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as UTF-8"
        )
    return io.StringIO(str(text), newline=None).read().encode()  # every line ends in LF


_TABLES = {".csv": _read_csv, ".tsv": _read_csv, ".parquet": _read_parquet}
