"""This module reads delimited text such as CSV, detecting the separator and the header line."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import product

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.traces import columns
from roamcast.traces.formats.raw import DETAIL, LINE, REASON, numbered
from roamcast.traces.hints import Hints
from roamcast.traces.sources import NotATrace, Source

HEADER_LINES = 50  # The header is sought in this many lines, as a title may precede it.
SEPARATORS = ",;\t| "
_SURPLUS = "#1", "#2", "#3"  # These columns catch the fields of a row that has too many.
# A decimal, a long number or a date is a value, and not the name of a column.
_VALUE = re.compile(r"[-+]?\d+[.,]\d+|\d{5,}|\d+[-/.]\d+[-/.]\d+([ T][\d:.+Z -]+)?").fullmatch
_UNQUOTED_TIME = re.compile(r"(?<![^ \n])(\d{4}-\d\d-\d\d \d\d:\d\d[\d:.]*)(?![^ \n])")


def read(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield a delimited file's rows as raw tables.

    The header line and the separator are the pair that gives the most known column names. The
    columns of a file with no header are named by their positions, from 1.
    """
    lines = source.head().split("\n")[:HEADER_LINES]

    def likeness(line: int, separator: str) -> int:
        names = _fields(lines[line], separator)
        known = columns.count_known(names, hints.columns)
        # Any sentence splits at spaces, so a space counts only if most of the names are known.
        is_prose = separator == " " and not 2 * known > len(names) > 2 and '" "' not in lines[line]
        return 0 if is_prose else known

    header, separator = max(product(range(len(lines)), SEPARATORS), key=lambda at: likeness(*at))
    first = next(line for line in [*lines, "-"] if line.strip())
    between = max(SEPARATORS, key=lambda separator: _count_values(first, separator))
    names = _fields(lines[header], separator)
    # A value may happen to equal a position that the caller gave, so numbers prove no header.
    known = columns.count_known((name for name in names if not name.isdigit()), hints.columns)
    if known < 2 <= _count_values(first, between):
        header, separator = -1, between
        names = _positions(source, _fields(first, separator), hints)
    found = columns.match(names, hints.columns, source)
    # R's write.table puts spaces between fields, but no quotes around a date and its time.
    quotes_times = separator == " " and header >= 0 and not {"date", "time"} <= found.keys()
    below = (_quoted(line) if quotes_times else line for line in lines[header + 1 :] if line)
    if _have_row_names([_fields(line, separator) for line in below], len(names)):
        names.insert(0, "")
    try:
        for rows in rows_of(source, names, separator, header + 1, quotes_times=quotes_times):
            # Concatenated files repeat their header, so rows that match it are dropped.
            last = zip(rows.columns[1:], names, strict=False)
            same = [pl.col(column).eq_missing(pl.lit(name)) for column, name in last if name][-2:]
            yield rows.filter(~pl.all_horizontal(same)) if same and header >= 0 else rows
    except RoamcastError as error:
        # Text that lacks the columns of a trace is not a damaged one.
        raise NotATrace(error) if columns.missing(found) else error from None


def _fields(line: str, separator: str) -> list[str]:
    fields = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
    return [field.strip() for field in fields]


def _count_values(line: str, separator: str) -> int:
    return sum(bool(_VALUE(field)) for field in _fields(line, separator))


def _positions(source: Source, fields: list[str], hints: Hints) -> list[str]:
    """Return names for the columns of a file with no header. Raises `NotATrace` if none is used."""
    names = [str(n) for n, _ in enumerate(fields, 1)]
    if columns.missing(columns.match(names, hints.columns, source)):
        shown = columns.listed(f"{n}={field}" for n, field in zip(names, fields, strict=True))
        raise NotATrace(
            f"{source} has no header; name its columns by position, with --column time=N "
            f"--column lat=N --column lon=N and any --column user=N. Its first row has {shown}"
        )
    return names


def _have_row_names(rows: list[list[str]], width: int) -> bool:
    """Return whether each row begins with a number of its own that the header lacks, as in R."""
    numbers = {row[0] for row in rows if len(row) == width + 1 and row[-1]}
    return len(numbers) == len(rows) > 0 and all(n.isdigit() and len(n) < 9 for n in numbers)


def _quoted(text: str) -> str:
    return _UNQUOTED_TIME.sub(r'"\1"', text)


def rows_of(
    source: Source,
    names: Sequence[str],
    separator: str,
    skip_lines: int = 0,
    quote: str = '"',
    quotes_times: bool = False,
) -> Iterator[pl.DataFrame]:
    """Yield raw tables with the columns `names`, and with every field as text.

    The first `skip_lines` lines are ignored, and an empty `quote` turns quoting off. With
    `quotes_times`, a date and the time after it are one field. A row with too many fields is
    marked as unreadable. Raises `RoamcastError` if a quote is not closed.
    """
    unique: list[str] = []
    for name in names:
        while not name or name in unique or name in (LINE, *_SURPLUS):
            name += "\0"
        unique.append(name)
    for line, block in source.blocks(quote=quote):
        if line == 1:
            line, block = skip_lines + 1, "".join(block.split("\n", skip_lines)[skip_lines:])
        block = _quoted(block) if quotes_times else block
        try:
            if quote and quote in block and f"{separator} {quote}" in block:
                raise pl.exceptions.ComputeError("a space before a quote")
            rows = _parsed(block, unique, separator, quote)
        except pl.exceptions.ComputeError:
            rows = _parsed(
                _requoted(block, separator, f"{source}, line", line), unique, separator, quote
            )
        if " " in block and separator != " ":
            rows = rows.select(pl.all().str.strip_chars())
        rows = numbered(rows, line)
        if quote and quote in block and len(rows) <= block.count("\n", 0, -1):
            breaks = pl.sum_horizontal(pl.col(pl.String).str.count_matches("\n", literal=True))
            rows = rows.with_columns(pl.col(LINE) + breaks.cum_sum() - breaks)
        if any(rows[name].count() for name in _SURPLUS):
            surplus = pl.any_horizontal(pl.col(_SURPLUS) != "")
            said = {
                REASON: "bad_field",
                DETAIL: f"it has more fields than the header's {len(names)}"
                + " (a decimal comma needs quotes, or another separator)" * (separator == ","),
            }
            yield rows.with_columns(
                **{k: pl.when(surplus).then(pl.lit(v)) for k, v in said.items()}
            )
        else:
            yield rows.drop(_SURPLUS)


def _parsed(block: str, names: list[str], separator: str, quote: str) -> pl.DataFrame:
    header = separator.join(map(str, range(len(names) + len(_SURPLUS))))
    rows = pl.read_csv(
        f"{header}\n{block}".encode(),
        separator=separator,
        quote_char=quote if quote and quote in block else None,
        infer_schema=False,
        truncate_ragged_lines=True,
    )
    rows.columns = [*names, *_SURPLUS]
    return rows


def _requoted(block: str, separator: str, where: str, first_line: int) -> str:
    """Rewrite a block with standard quoting, so that Polars can parse it.

    People type quotes after a space or in the middle of a field, and Polars refuses both.
    """
    rows = csv.reader(io.StringIO(block), delimiter=separator, skipinitialspace=True, strict=True)
    writer, line = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n"), 0
    try:
        for row in rows:
            writer.writerow(row)
            line = rows.line_num
    except csv.Error:
        raise RoamcastError(f"{where} {first_line + line}: a quote is not closed") from None
    return text.getvalue()
