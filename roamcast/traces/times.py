"""This module parses columns of times, however they are spelt.

Each text is split into its hour (with the date and time zone) and its minutes and seconds. A file
has few distinct hours, so each can go through a slow, lenient parser. Adding the minutes and
seconds is then fast arithmetic on whole columns.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import compress
from typing import cast

import numpy as np
import polars as pl
from dateutil import parser

from roamcast.models.jit import jit
from roamcast.models.tables import Array
from roamcast.models.units import MINUTE_MS, SECOND_MS
from roamcast.stream.messages.events import EPOCH_MS_TO, UNREADABLE, epoch_ms
from roamcast.traces.factorise import factorise
from roamcast.traces.hints import DateOrder

HINT = "write times in ISO 8601, such as 2024-05-01T08:00:00+02:00, or as epoch seconds or ms"
HINT += "; in a spreadsheet, format them as dates"
FORMAT_HINT = "; or say how they are spelt with --time-format"
MAX_CHARACTERS = 80  # Longer texts are not given to the lenient parser.
FIRST_EPOCH_S = 1e8  # A smaller number in a text column is read as a date, such as 20240501.

_AFTER_THE_HOUR = r"^([0-5]?\d)(?::([0-5]?\d)(?:[.,](\d{1,3})\d*)?)?([^\d:].*)?$"
_OFFSET_WITHOUT_MINUTES = r"(T[\d.,]+[+-]\d\d)"
_DAY_AND_MONTH = re.compile(
    r"(?<![\w.:/-])(?<!\d{4} )(\d\d?)([./ -]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:/-])"
)
# This matches a date such as 110524, with the same groups as `_DAY_AND_MONTH`.
_PACKED_DATE = re.compile(r"^(\d\d)()(\d\d)((?:19|20)?\d\d)(?=[ T]\d)")
# dateutil guesses the order of each date afresh, so it is given only those that leave no choice.
_PLAIN_DATE = re.compile(
    r"(?i)(?<![\d:.])\d{4}(?:[./ -] ?(?:0?[1-9]|1[0-2])[./ -] ?\d|(?:0[1-9]|1[0-2])[0-3]\d)"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
)
_YEAR_DAY_MONTH = re.compile(r"\d{4}([./-])(1[3-9]|2\d|3[01])\1(1[0-2]|0?[1-9])(?!\d)")
_RESPELLINGS = {
    r"^(\S{6}.*[ T]\d\d?)\.(\d\d)\.(\d\d)\b": "$1:$2:$3",
    r"^(\S{6}.*[ T]\d\d?)\.(\d\d)($|[ Z+-])": "$1:$2$3",
    r"^((?:19|20)\d{6}) ?(\d{4}|\d{6})$": "${1}T$2",
    r"^(\d[.,]\d{1,6}E\+\d\d)$": "rounded $1",  # A spreadsheet lost digits, so make it unreadable.
}
_ODD = "|".join(_RESPELLINGS)
# A zone's name adds nothing to an offset, and dateutil would read GMT+2 as two hours behind.
_ZONE_NAME = re.compile(r"(?:GMT|UTC)(?=[+-]\d)| ?\(.*\)$|\[.*\]$|(?<=[+-]\d{4}) [A-Z]{3,5}$")
_ZONES_H = {"UTC": 0, "GMT": 0, "Z": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2}
_ZONES_H |= {"EEST": 3, "JST": 9, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6}
_ZONES_H |= {"PST": -8, "PDT": -7}  # CST, BST and IST are left out, as each names several zones.
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Undecided(Exception):
    """Raised when a date could be read in more than one order. The message is that date."""


class DayBeforeMonth(Exception):
    """Raised when dates have their year first and their month last. The message is one of them."""


class TimeParser:
    """Parses the time columns of one file.

    `timezone` applies to times that have no zone of their own. Without it they are read as UTC,
    and `assumed_utc` is set. `order` is the order of day, month and year in ambiguous dates.
    With `time_format`, only times that are spelt in that way are read.
    """

    def __init__(
        self,
        timezone: str | None = None,
        order: DateOrder | None = None,
        time_format: str | None = None,
    ) -> None:
        self.timezone, self.order, self.time_format = timezone, order, time_format
        self.assumed_utc = False

    def read(self, column: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        """Return a column's times in epoch milliseconds, and their UTC offsets in minutes.

        A time that cannot be parsed becomes `UNREADABLE`, and a missing one stays null. An offset
        of zero counts as unknown and is null. If no offset is known, None may replace the column.
        Raises `Undecided` if a date is ambiguous and `order` is not set.
        """
        if isinstance(column.dtype, pl.Datetime):
            if column.dtype.time_zone:
                return _with_offsets(column)
            return self._localised(column.dt.epoch("ms"))
        if self.time_format:
            texts = as_text(column).str.strip_chars().replace("", None)
            times_ms, is_text = pl.Series(dtype=pl.Int64).clear(len(texts)), texts.is_not_null()
            if not is_text.any():
                return times_ms, None
            return _with_some(times_ms, None, is_text, *self._from_texts(texts.filter(is_text)))
        if column.dtype.is_numeric():
            return _from_numbers(column.cast(pl.Float64).fill_nan(None)), None
        texts = column.cast(pl.String)
        if texts.str.contains(":", literal=True).all() and not texts.has_nulls():
            return self._from_texts(texts)
        texts = _respelt(texts.str.strip_chars().replace("", None))
        numbers = texts.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
        is_text = texts.is_not_null() & (numbers < FIRST_EPOCH_S).fill_null(True)
        times_ms = _from_numbers(numbers)
        if not is_text.any():
            return times_ms, None
        read_ms, offsets_min = self._from_texts(texts.filter(is_text))
        return _with_some(times_ms, None, is_text, read_ms, offsets_min)

    def _from_texts(self, texts: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        hours, hour_of, within_ms = _whole(texts) if self.time_format else _by_hour(texts)
        parsed = [_parse(hour, self.order, self.time_format) for hour in hours]
        hours_ms, offsets_min = np.array(parsed).reshape(-1, 2).T
        if not self.time_format:
            _refuse_day_before_month(compress(hours, np.isnan(hours_ms)))
        readable = ~np.isnan(hours_ms)[hour_of] & (within_ms >= 0)
        ms = np.nan_to_num(hours_ms).astype(np.int64)[hour_of] + within_ms
        times_ms, offsets = pl.Series(np.where(readable, ms, UNREADABLE)), None
        if np.nan_to_num(offsets_min).any():
            offsets = pl.Series(offsets_min).fill_nan(None).replace(0.0, None).gather(hour_of)
        naive = pl.Series(np.isnan(offsets_min)[hour_of] & readable)
        if naive.any():
            return _with_some(times_ms, offsets, naive, *self._localised(times_ms.filter(naive)))
        return times_ms, offsets

    def _localised(self, wall_ms: pl.Series) -> tuple[pl.Series, pl.Series | None]:
        """Convert wall-clock times in `timezone` to epoch milliseconds and UTC offsets.

        Where the clocks change, a time that occurs twice is read as the earlier one, and a time
        that is skipped becomes `UNREADABLE`.
        """
        if self.timezone is None:
            self.assumed_utc = True
            return wall_ms, None
        moments = wall_ms.cast(pl.Datetime("ms")).dt.replace_time_zone(
            self.timezone, ambiguous="earliest", non_existent="null"
        )
        times_ms, offsets_min = _with_offsets(moments)
        return times_ms.set(times_ms.is_null() & wall_ms.is_not_null(), UNREADABLE), offsets_min


def as_text(column: pl.Series) -> pl.Series:
    """Convert a column to strings, with null in place of an empty one."""
    if column.dtype.is_float():  # pandas stores integers as floats once one is missing.
        column = column.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    column = column.cast(pl.String)
    return column.replace("", None) if column.str.len_bytes().min() == 0 else column


def order_in(columns: Iterable[pl.Series]) -> DateOrder | None:
    """Return the one order of day, month and year that all the dates show, or else None."""
    dates = {
        (int(date[1]), date[2], int(date[3]), date[4])
        for column in columns
        for hour in _by_hour(_respelt(column.cast(pl.String).drop_nulls()))[0]
        if (date := _DAY_AND_MONTH.search(hour))
    }
    is_dmy = any(second <= 12 < first <= 31 for first, _, second, _ in dates)
    if any(first <= 12 < second <= 31 for first, _, second, _ in dates):
        return None if is_dmy else "mdy"
    marks = {mark for _, mark, _, _ in dates}
    firsts, lasts = {date[0] for date in dates}, {date[3] for date in dates}
    # A short year may come first: it often does between dashes, and it changes less than a day.
    if all(len(last) == 2 for last in lasts) and (marks - {".", "/"} or len(firsts) < len(lasts)):
        return None
    return "dmy" if is_dmy or marks == {"."} else None


def _refuse_day_before_month(unreadable: Iterable[str]) -> None:
    """Raise if some dates are year, day and month, since the others would pass for ISO 8601."""
    dates = list(filter(None, map(_YEAR_DAY_MONTH.match, unreadable)))
    if len(dates) > 1:  # One may be a slip.
        raise DayBeforeMonth(dates[0][0])


def _respelt(texts: pl.Series) -> pl.Series:
    """Rewrite the spellings that the parsers would misread."""
    if texts.str.contains(_ODD).any():
        for odd, usual in _RESPELLINGS.items():
            texts = texts.str.replace(odd, usual)
    return texts


def _whole(texts: pl.Series) -> tuple[list[str], Array, Array]:
    """Return what `_by_hour` does, but without splitting the times."""
    distinct, index = factorise(texts)
    return distinct.to_list(), index, np.zeros(len(texts), np.int64)


def _by_hour(texts: pl.Series) -> tuple[list[str], Array, Array]:
    """Split times into hours and the milliseconds within them.

    Returns the distinct hours as text, each row's index among those, and each row's milliseconds
    into its hour, which are -1 if they cannot be read.
    """
    before, after = texts.str.splitn(":", 2).struct.unnest()
    starts, start_of = factorise(before)
    if starts.str.contains(_OFFSET_WITHOUT_MINUTES + "$").any() and not after.is_null().all():
        mended = texts.str.replace(_OFFSET_WITHOUT_MINUTES + ":", "$1")
        if not mended.equals(texts):
            return _by_hour(mended)
    rests, rest_of = factorise(after)
    minutes, seconds, fraction, tail = rests.str.extract_groups(_AFTER_THE_HOUR).struct.unnest()
    within_ms = (
        minutes.cast(pl.Int64, strict=False) * MINUTE_MS
        + seconds.cast(pl.Int64, strict=False).fill_null(0) * SECOND_MS
        + fraction.str.pad_end(3, "0").cast(pl.Int64, strict=False).fill_null(0)
    )
    within_ms = within_ms.fill_null(-1).set(rests.is_null(), 0)
    ends, end_of = factorise((":00" + tail.fill_null("")).set(rests.is_null(), ""))
    pairs, hour_of = factorise(pl.Series(start_of * len(ends) + end_of[rest_of]))
    hours = starts.gather(pairs // len(ends)) + ends.gather(pairs % len(ends))
    return hours.to_list(), hour_of, within_ms.to_numpy()[rest_of]


@lru_cache(maxsize=1 << 17)
def _parse(text: str, order: DateOrder | None, time_format: str | None) -> tuple[float, float]:
    """Return a time's epoch milliseconds and its UTC offset in minutes.

    A time without a zone is read as UTC, and its offset is NaN. Both are NaN if it is unreadable.
    """
    try:
        moment = _as_spelt(text, time_format) if time_format else _moment(text.strip(), order)
        offset = moment.utcoffset()
    except ValueError, ArithmeticError:
        return np.nan, np.nan
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH
    offset_min = np.nan if offset is None else offset / timedelta(minutes=1)
    return since // timedelta(milliseconds=1), offset_min


def _as_spelt(text: str, time_format: str) -> datetime:
    """Parse a time in a format of `strptime`. Raises ValueError if it does not fit."""
    moment = datetime.strptime(text, time_format)
    # Digits that run together cannot be told apart once a leading zero is lost, as in 10524.
    is_packed = re.fullmatch(r"((%[YymdjHMS]){2,}[^%]?)+", time_format)
    if is_packed and len(moment.strftime(time_format)) != len(text):
        raise ValueError(text)
    return moment


def _moment(text: str, order: DateOrder | None) -> datetime:
    """Parse a time as ISO 8601, or else leniently. Raises ValueError if its date is incomplete."""
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        if len(text) > MAX_CHARACTERS or re.fullmatch(r"[-+]?\d*[.,]?\d*", text):
            raise
    text = _ZONE_NAME.sub("", text)
    if date := _PACKED_DATE.match(text) or _DAY_AND_MONTH.search(text):
        text = text.replace(date[0], _year_first(date, order), 1)
    if not _PLAIN_DATE.search(text):
        raise ValueError(text)
    # dateutil fills in missing parts from a default, so two defaults reveal an incomplete date.
    one, other = (
        parser.parse(text, default=datetime(*day), tzinfos=_offset_s, yearfirst=order == "ymd")
        for day in ((2000, 1, 1), (2004, 3, 2))
    )
    if one != other:
        raise ValueError(text)
    return cast(datetime, one)


def _year_first(date: re.Match[str], order: DateOrder | None) -> str:
    """Rewrite a numeric date as year-month-day. Raises `Undecided` if its order is unknown."""
    first, mark, second, last = date.groups()
    # Both orders agree on 05/05/24, but with dashes 05-05-01 may be from 2005.
    certain = int(first) == int(second) and (mark in ("/", ".") or len(last) == 4)
    if order is None and not certain:
        raise Undecided(date[0])
    parts = dict(zip(order or "dmy", (first, second, last), strict=True))
    year = parts["y"] if len(parts["y"]) == 4 else datetime.strptime(parts["y"], "%y").year
    return f"{year}-{parts['m']:0>2}-{parts['d']:0>2}"


def _offset_s(name: str | None, offset_s: int | None) -> int | None:
    """Return a time zone's UTC offset for dateutil. Raises ValueError for an unknown name."""
    if offset_s is not None or name is None:
        return offset_s
    if name not in _ZONES_H:
        raise ValueError(name)
    return _ZONES_H[name] * 3600


def _with_offsets(moments: pl.Series) -> tuple[pl.Series, pl.Series | None]:
    """Return zone-aware times as epoch milliseconds and UTC offsets in minutes."""
    if isinstance(moments.dtype, pl.Datetime) and moments.dtype.time_zone == "UTC":
        return moments.dt.epoch("ms"), None
    offset = moments.dt.base_utc_offset() + moments.dt.dst_offset()
    return moments.dt.epoch("ms"), offset.dt.total_minutes().cast(pl.Float64).replace(0.0, None)


def _with_some(
    times_ms: pl.Series,
    offsets_min: pl.Series | None,
    where: pl.Series,
    some_ms: pl.Series,
    some_min: pl.Series | None,
) -> tuple[pl.Series, pl.Series | None]:
    """Return the times and offsets, with the rows in `where` set to `some_ms` and `some_min`."""
    if where.all():
        return some_ms, some_min
    if some_min is not None:
        if offsets_min is None:
            offsets_min = some_min.clear(len(times_ms))
        offsets_min.scatter(where.arg_true(), some_min)
    return times_ms.scatter(where.arg_true(), some_ms), offsets_min


def _from_numbers(numbers: pl.Series) -> pl.Series:
    return pl.Series(_epochs_ms(numbers.to_numpy(writable=True))).set(numbers.is_null(), None)


@jit
def _epochs_ms(numbers: Array) -> Array:
    """Convert epoch seconds or milliseconds to milliseconds, telling the unit by the size.

    Data frames often hold microseconds or nanoseconds, so those are recognised too, for times
    from 2001 to 2286.
    """
    times_ms = np.full(len(numbers), UNREADABLE)
    for i, number in enumerate(numbers):
        for finer in (1e3, 1e6):
            if EPOCH_MS_TO / 10 <= number / finer < EPOCH_MS_TO:
                number /= finer
        times_ms[i] = epoch_ms(number)
    return times_ms
