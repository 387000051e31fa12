"""A batch of location events held in columns, and the parsing of their times."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import msgspec
import numpy as np

from roamcast.models.jit import jit_inline
from roamcast.models.tables import Array
from roamcast.models.tracking.loop import TICK, Columns
from roamcast.models.units import SECOND_MS

MAX_ID_LENGTH = 128
MAX_OFFSET_MIN = 18 * 60
# Numbers in this range are epoch milliseconds, from 1979 to 2286. The range leaves out dates that
# are written as digits, such as 202405010800 and 20240501080000.
EPOCH_MS_FROM, EPOCH_MS_TO = 3e11, 1e13
END_OF_TIME_MS = 253_402_300_800_000  # This is the start of the year 10000.
# This stands in for a time that cannot be parsed.
UNREADABLE = -1

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND, _MINUTE = timedelta(milliseconds=1), timedelta(minutes=1)
# An epoch time in a string needs nine digits or more, since 20240501 is a date.
_is_number = re.compile(r"\s*\d{9,}(\.\d*)?\s*").fullmatch


class Events(msgspec.Struct, frozen=True):
    """Holds a batch of events as columns, in the order in which they are to be applied."""

    users: Sequence[str]  # `columns.user` indexes these names, which may repeat.
    columns: Columns
    place: Array  # `place` and `category` are object arrays, with None where there is no value.
    category: Array

    def __len__(self) -> int:
        return len(self.columns.user)

    def take(self, rows: Array) -> Events:
        """Return the events at these indices, with one entry in `users` for each."""
        user, *others = (column[rows] for column in self.columns)
        return Events(
            list(map(self.users.__getitem__, user.tolist())),
            Columns(np.arange(len(user)), *others),
            self.place[rows],
            self.category[rows],
        )


def ticks(users: Sequence[str], times_ms: Array) -> Events:
    """Return a tick for each user, which says that they have sent nothing before its time."""
    n = len(users)
    zeros, nothing, none = np.zeros(n, np.int64), np.full(n, np.nan), np.full(n, None)
    kinds = np.full(n, TICK)
    columns = Columns(
        np.arange(n), times_ms, nothing, nothing, nothing, zeros, zeros, kinds, nothing
    )
    return Events(users, columns, none, none)


@lru_cache(maxsize=4096)  # In a live stream, most events share their second with others.
def parse_time(value: str | float) -> tuple[int, float]:
    """Parse an ISO 8601 or epoch time into epoch milliseconds and a UTC offset in minutes.

    The time is `UNREADABLE` if it cannot be parsed, and the offset is NaN if there is none. A zero
    offset counts as none, since senders write `Z` wherever they are. A time with no zone is in UTC.
    """
    try:
        # Numbers are tried first, since `fromisoformat` would find the year 1701 in 1701011200000.
        if not isinstance(value, str) or _is_number(value):
            return epoch_ms(float(value)), np.nan
        moment = datetime.fromisoformat(value.strip())
    except ValueError:
        return UNREADABLE, np.nan
    offset = moment.utcoffset()
    if offset is None:
        moment = moment.replace(tzinfo=UTC)
    return (moment - _EPOCH) // _MILLISECOND or UNREADABLE, offset / _MINUTE if offset else np.nan


@jit_inline
def epoch_ms(number: float) -> int:
    """Convert epoch seconds or milliseconds, told apart by their size, to milliseconds.

    Returns `UNREADABLE` if the number is in the range of neither.
    """
    if EPOCH_MS_FROM <= number < EPOCH_MS_TO:
        return round(number)
    return round(number * SECOND_MS) if 1 <= number * SECOND_MS < EPOCH_MS_TO else UNREADABLE
