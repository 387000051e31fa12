"""This module builds event tables, and converts them to the engine's batches or to JSON.

An event table is a Polars table with a column for each field of a location event: `user`, `time`,
`lat` and `lon`, and optionally `accuracy_m`, `utc_offset_min`, `place`, `category` and `until`.
`time` and `until` are in epoch milliseconds. An optional column that holds nothing is left out.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import polars as pl

from roamcast.models.tables import Array
from roamcast.models.tracking.loop import Columns
from roamcast.stream.messages.events import END_OF_TIME_MS, MAX_ID_LENGTH, MAX_OFFSET_MIN, Events
from roamcast.traces.factorise import factorise
from roamcast.traces.hints import OPTIONAL
from roamcast.traces.positions import degrees
from roamcast.traces.times import TimeParser, as_text

ORIGIN = "#origin"  # This column packs the file and line that a row came from into one number.
TIMES = ("time", "until")
TEXTS = ("user", "place", "category")

BATCH_FIXES = 1 << 19  # The most rows in one batch.
# A batch holds this many times fewer check-ins and known stays than fixes, because each of them
# yields a forecast, and a batch's forecasts are held in memory.
FIXES_PER_VISIT = 128


def normalise(given: pl.DataFrame, clock: TimeParser | None = None) -> pl.DataFrame:
    """Parse columns that are named after event fields, and return them as an event table.

    A value that cannot be parsed becomes null, or `UNREADABLE` if it is a time. No row is dropped:
    `faults` finds the unusable ones. `clock` parses the times, by default assuming UTC.
    """
    clock, columns, zone_offset_min = clock or TimeParser(), {}, None
    decimal_comma = given["lat"].head(1000).cast(pl.String).str.contains(",").any()
    for column in given:
        if column.name in TEXTS:
            columns[column.name] = as_text(column)
        elif column.name == "time":
            columns["time"], zone_offset_min = clock.read(column)
        elif column.name == "until":
            columns["until"], _ = clock.read(
                column.set(column.cast(pl.String).is_in(["0", "0.0"]), None)
            )
        elif column.name in ("lat", "lon"):
            columns[column.name] = _finite(degrees(column))
        else:
            columns[column.name] = _finite(_number(column, decimal_comma))
    if zone_offset_min is not None:
        stated = columns.get("utc_offset_min")
        columns["utc_offset_min"] = (
            zone_offset_min if stated is None else zone_offset_min.fill_null(stated)
        )
    return _without_empty_columns(pl.DataFrame(columns))


def faults(rows: pl.DataFrame) -> pl.Series:
    """Return, for each row of an event table, the first column that makes it unusable, or null."""
    too_long = {name: pl.col(name).str.len_chars() > MAX_ID_LENGTH for name in TEXTS}
    tests = {
        **too_long,
        "user": pl.col("user").is_null() | too_long["user"],
        **{name: _bad_time(name) for name in TIMES},
        **{name: pl.col(name).is_null() for name in ("lat", "lon")},
        "utc_offset_min": pl.col("utc_offset_min").abs() > MAX_OFFSET_MIN,
    }
    names = pl.Enum(list(tests))
    found = (
        pl.when(test).then(pl.lit(name, names)) for name, test in tests.items() if name in rows
    )
    return rows.select(pl.coalesce(found)).to_series()


def in_time_order(rows: pl.DataFrame) -> pl.DataFrame:
    """Return an event table sorted by time. Rows with equal times keep their order."""
    return rows if rows["time"].is_sorted() else rows.sort("time", maintain_order=True)


def batches(rows: pl.DataFrame, most_rows: int = BATCH_FIXES) -> Iterator[pl.DataFrame]:
    """Yield an event table in slices that are small enough for the engine to process at once."""
    cuts = np.arange(0, len(rows), min(most_rows, BATCH_FIXES))
    if "place" in rows or "until" in rows:
        is_visit = pl.any_horizontal(pl.col("^(place|until)$").is_not_null())
        visits = rows.select(is_visit).to_series().arg_true().to_numpy()
        cuts = np.union1d(cuts, visits[:: BATCH_FIXES // FIXES_PER_VISIT])
    for start, end in pairwise([*cuts.tolist(), len(rows)]):
        yield rows[start:end]


def to_events(rows: pl.DataFrame, received_ms: int) -> Events:
    """Convert a slice from `batches` to the engine's `Events`, all received at `received_ms`."""

    def column(name: str, absent: float | None) -> Array:
        if name not in rows:
            return _filled(absent)[: len(rows)]
        return (rows[name].fill_null(0) if name == "until" else rows[name]).to_numpy(writable=True)

    users, user = factorise(rows["user"])
    names_place = rows["place"].is_not_null().to_numpy() if "place" in rows else column("place", 0)
    columns = Columns(
        user,
        time_ms=column("time", 0),
        lat=column("lat", np.nan),
        lon=column("lon", np.nan),
        accuracy_m=column("accuracy_m", 0.0),
        received_ms=_filled(received_ms)[: len(rows)],
        until_ms=column("until", 0),
        kind=names_place.astype(np.int64, copy=False),
        utc_offset_min=column("utc_offset_min", np.nan).astype(float, copy=False),
    )
    place, category = column("place", None), column("category", None)
    return Events(users.to_list(), columns, place, category)


@lru_cache(maxsize=8, typed=True)
def _filled(value: float | None) -> Array:
    """Return a constant column that batches share, so it must not be modified.

    Filling a new one for each batch would cost as much as tracking the batch's fixes.
    """
    return np.full(BATCH_FIXES, value)


def with_dates(rows: pl.DataFrame) -> pl.DataFrame:
    """Return an event table with its times as UTC datetimes, for writing out."""
    return rows.with_columns(pl.col("^(time|until)$").cast(pl.Datetime("ms", "UTC")))


def as_json(rows: pl.DataFrame) -> list[bytes]:
    """Return each row of an event table as a location event in JSON."""
    events = with_dates(rows.drop(ORIGIN, strict=False))
    return events.write_ndjson().encode().splitlines()


def _without_empty_columns(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.drop(n for n in OPTIONAL if n in rows and rows[n].null_count() == len(rows))


def _bad_time(name: str) -> pl.Expr:
    return ~pl.col(name).is_between(1, END_OF_TIME_MS - 1).fill_null(name == "until")


def _number(column: pl.Series, decimal_comma: bool) -> pl.Series:
    """Parse numbers, allowing thousands separators, a decimal comma and a final `m` for metres."""
    numbers = column.cast(pl.Float64, strict=False)
    if column.dtype != pl.String or not (decimal_comma or numbers.has_nulls()):
        return numbers
    text = column.str.replace_all(r"[\s']|m$", "").str.replace("\u2212", "-", literal=True)
    thousands = rf"^(-?[1-9]\d{{0,2}})[{'.' if decimal_comma else ','}](\d{{3}}\b)"
    return text.str.replace(thousands, "$1$2").str.replace(",", ".").cast(pl.Float64, strict=False)


def _finite(numbers: pl.Series) -> pl.Series:
    return numbers if numbers.is_finite().all() else numbers.set(~numbers.is_finite(), None)
