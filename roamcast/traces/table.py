"""Events as a Polars table, and the way from there to the engine's batches or to JSON.

A normal table has the columns of a location event, with `time` and `until` in epoch milliseconds.
An optional column that holds nothing is left out.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np
import polars as pl

from roamcast.models.arrays import Array, compiled
from roamcast.models.tracking import Columns
from roamcast.stream.events import (
    END_OF_TIME_MS,
    MAX_ID_LENGTH,
    MAX_OFFSET_MIN,
    UNREADABLE,
    Events,
    epoch_ms,
    parse_time,
)

REQUIRED = ("user", "time", "lat", "lon")
OPTIONAL = ("accuracy_m", "utc_offset_min", "place", "category", "until")
TIMES = ("time", "until")
TEXTS = ("user", "place", "category")
TIME_HINT = "a time must be ISO 8601, such as 2024-05-01T08:00:00+02:00, or epoch seconds or ms"

BATCH_FIXES = 1 << 19
FIXES_PER_VISIT = 128  # what a check-in counts for in a batch, whose forecasts are held in memory


def normalise(given: pl.DataFrame) -> pl.DataFrame:
    return _without_empty_columns(converted(given))


def converted(given: pl.DataFrame) -> pl.DataFrame:
    """Convert each column. What cannot be converted becomes null, or UNREADABLE in a time."""
    columns = {}
    zone_offset_min = None
    for column in given:
        if column.name in TEXTS:
            columns[column.name] = _text(column)
        elif column.name == "time":
            columns["time"], zone_offset_min = _time(column)
        elif column.name == "until":
            columns["until"], _ = _time(column)
        else:
            columns[column.name] = _number(column)
    if zone_offset_min is not None:
        stated = columns.get("utc_offset_min")
        columns["utc_offset_min"] = (
            zone_offset_min if stated is None else zone_offset_min.fill_null(stated)
        )
    return pl.DataFrame(columns)


def has_bad_time(rows: pl.DataFrame) -> pl.Expr:
    return pl.any_horizontal(_bad_time(name) for name in TIMES if name in rows)


def faults(rows: pl.DataFrame) -> pl.Series:
    """For each row of a normal table, the first column that makes it unusable, or null."""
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
    return rows if rows["time"].is_sorted() else rows.sort("time", maintain_order=True)


def batches(rows: pl.DataFrame, received_ms: int) -> Iterator[Events]:
    """A normal table, cut into batches for the engine."""
    cuts = np.arange(0, len(rows), BATCH_FIXES)
    if "place" in rows or "until" in rows:
        is_visit = pl.any_horizontal(pl.col("^(place|until)$").is_not_null())
        visits = rows.select(is_visit).to_series().arg_true().to_numpy()
        cuts = np.union1d(cuts, visits[:: BATCH_FIXES // FIXES_PER_VISIT])
    for start, end in pairwise([*cuts.tolist(), len(rows)]):
        yield _to_events(rows[start:end], received_ms)


def _to_events(rows: pl.DataFrame, received_ms: int) -> Events:
    def column(name: str, absent: float | None) -> Array:
        if name not in rows:
            return _filled(absent)[: len(rows)]
        return (rows[name].fill_null(0) if name == "until" else rows[name]).to_numpy()

    users, user = _factorise(rows["user"])
    columns = Columns(
        user,
        time_ms=rows["time"].to_numpy(),
        lat=rows["lat"].to_numpy(),
        lon=rows["lon"].to_numpy(),
        accuracy_m=column("accuracy_m", 0.0),
        received_ms=_filled(received_ms)[: len(rows)],
        until_ms=column("until", 0),
        named=rows["place"].is_not_null().to_numpy() if "place" in rows else column("place", False),
    )
    offset_min = column("utc_offset_min", np.nan)
    return Events(users, columns, offset_min, column("place", None), column("category", None))


@lru_cache(maxsize=8, typed=True)
def _filled(value: float | None) -> Array:
    """A column that batches share, since filling a new one costs as much as tracking it."""
    return np.full(BATCH_FIXES, value)


def from_events(events: Events) -> pl.DataFrame:
    columns = events.columns
    rows = pl.DataFrame(
        [
            pl.Series("user", events.users, pl.String).gather(columns.user),
            pl.Series("time", columns.time_ms),
            pl.Series("lat", columns.lat),
            pl.Series("lon", columns.lon),
            pl.Series("accuracy_m", columns.accuracy_m).fill_nan(None).replace(0.0, None),
            pl.Series("utc_offset_min", events.utc_offset_min).fill_nan(None),
            pl.Series("place", events.place.tolist(), pl.String),
            pl.Series("category", events.category.tolist(), pl.String),
            pl.Series("until", columns.until_ms).replace(0, None),
        ]
    )
    return _without_empty_columns(rows)


def with_dates(rows: pl.DataFrame) -> pl.DataFrame:
    """A normal table with its times as dates, for writing out."""
    return rows.with_columns(pl.col("^(time|until)$").cast(pl.Datetime("ms", "UTC")))


def _factorise(names: pl.Series) -> tuple[list[str], Array]:
    """The distinct names, and each row's index among them.

    Going by 64-bit hashes is three times as fast as Polars' own categories, which would cost more
    than finding the stays. Among 10,000 names, the odds of a clash are 3 in a trillion.
    """
    codes, firsts = np.empty((2, len(names)), np.int64)
    table = np.zeros(2 << len(names).bit_length(), np.int32)
    n = _number_distinct(names.hash().to_numpy(), table, codes, firsts)
    return names.gather(firsts[:n]).to_list(), codes


@compiled
def _number_distinct(hashes: Array, table: Array, codes: Array, firsts: Array) -> int:
    """Fill in each row's code and each code's first row. `table` holds codes, plus one."""
    n = 0
    for i, value in enumerate(hashes):
        at = np.int64(value) & (len(table) - 1)
        while table[at] and hashes[firsts[table[at] - 1]] != value:
            at = (at + 1) & (len(table) - 1)
        if not table[at]:
            firsts[n] = i
            n += 1
            table[at] = n
        codes[i] = table[at] - 1
    return n


def _without_empty_columns(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.drop(n for n in OPTIONAL if n in rows and rows[n].null_count() == len(rows))


def _bad_time(name: str) -> pl.Expr:
    return ~pl.col(name).is_between(1, END_OF_TIME_MS - 1).fill_null(name == "until")


def _text(column: pl.Series) -> pl.Series:
    if column.dtype.is_float():  # as pandas stores whole numbers once one is missing
        column = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    column = column.cast(pl.String)
    return column.replace("", None) if column.str.len_bytes().min() == 0 else column


def _number(column: pl.Series) -> pl.Series:
    if column.dtype == pl.String:
        column = column.str.strip_chars().str.replace(",", ".", literal=True)
    column = column.cast(pl.Float64, strict=False)
    return column if column.is_finite().all() else column.set(~column.is_finite(), None)


def _time(column: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    """Epoch milliseconds, and the offsets other than zero that came with them."""
    if isinstance(column.dtype, pl.Datetime):
        if column.dtype.time_zone in (None, "UTC"):
            return column.dt.epoch("ms"), None
        offset = column.dt.base_utc_offset() + column.dt.dst_offset()
        return column.dt.epoch("ms"), offset.dt.total_minutes().cast(pl.Float64).replace(0.0, None)
    if column.dtype.is_numeric():
        numbers = _number(column)
        return pl.Series(_epochs_ms(numbers.to_numpy(writable=True))).set(
            numbers.is_null(), None
        ), None
    column = _text(column)
    texts = column.drop_nulls().unique()
    parsed = np.array(list(map(parse_time.__wrapped__, texts)), np.float64).reshape(-1, 2)
    times_ms, offsets_min = pl.Series(parsed[:, 0]), pl.Series(parsed[:, 1]).fill_nan(None)
    return (
        column.replace_strict(texts, times_ms, default=None).cast(pl.Int64),
        column.replace_strict(texts, offsets_min, default=None).cast(pl.Float64),
    )


@compiled
def _epochs_ms(numbers: Array) -> Array:
    times_ms = np.full(len(numbers), UNREADABLE)
    for i, number in enumerate(numbers):
        times_ms[i] = epoch_ms(number)
    return times_ms
