"""This module reads delimited text such as CSV, detecting the separator and the header line."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import product

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.traces import columns
from roamcast.traces.formats.raw import DETAIL, LINE, REASON, numbered
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source

HEADER_LINES = 50  # The header is sought in this many lines, as a title may precede it.
SEPARATORS = ",;\t| "
_SURPLUS = "#1", "#2", "#3"  # These columns catch the fields of a row that has too many.


def read(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield a delimited file's rows as raw tables.

    The header line and the separator are the pair that gives the most known column names.
    """
    lines = source.head().split("\n")[:HEADER_LINES]

    def names_in(line: int, separator: str) -> list[str]:
        return next(csv.reader([lines[line][:10_000]], delimiter=separator, skipinitialspace=True))

    def likeness(line_and_separator: tuple[int, str]) -> int:
        names = names_in(*line_and_separator)
        known = columns.count_known(names, hints.columns)
        # Any sentence splits at spaces, so a space counts only if most of the names are known.
        return known if line_and_separator[1] != " " or 2 * known > len(names) > 2 else 0

    header, separator = max(product(range(len(lines)), SEPARATORS), key=likeness)
    names = [name.strip() for name in names_in(header, separator)]
    for rows in rows_of(source, names, separator, skip_lines=header + 1):
        # Concatenated files repeat their header, so rows that match it are dropped.
        last = zip(rows.columns[1:], names, strict=False)
        same = [pl.col(column).eq_missing(pl.lit(name)) for column, name in last if name][-2:]
        yield rows.filter(~pl.all_horizontal(same)) if same else rows


def rows_of(
    source: Source, names: Sequence[str], separator: str, skip_lines: int = 0, quote: str = '"'
) -> Iterator[pl.DataFrame]:
    """Yield raw tables with the columns `names`, and with every field as text.

    The first `skip_lines` lines are ignored, and an empty `quote` turns quoting off. A row with
    too many fields is marked as unreadable. Raises `RoamcastError` if a quote is not closed.
    """
    unique: list[str] = []
    for name in names:
        while not name or name in unique or name in (LINE, *_SURPLUS):
            name += "\0"
        unique.append(name)
    for line, block in source.blocks(quote=quote):
        if line == 1:
            line, block = skip_lines + 1, "".join(block.split("\n", skip_lines)[skip_lines:])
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
                DETAIL: f"it has more fields than the header's {len(names)}",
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
