"""Location events: a batch of them in columns, and their times."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache

import numpy as np

from roamcast.models.jit import jit_inline
from roamcast.models.tables import Array
from roamcast.models.tracking.loop import Columns
from roamcast.models.units import SECOND_MS

MAX_ID_LENGTH = 128
MAX_OFFSET_MIN = 18 * 60
# From 1979 to 2286, which leaves out 202405010800 and 20240501080000: they are not epoch times.
EPOCH_MS_FROM, EPOCH_MS_TO = 3e11, 1e13
END_OF_TIME_MS = 253_402_300_800_000  # the year 10000
UNREADABLE = -1

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND, _MINUTE = timedelta(milliseconds=1), timedelta(minutes=1)
_is_number = re.compile(r"\s*\d{9,}(\.\d*)?\s*").fullmatch  # 20240501 is a date


@dataclass(frozen=True, slots=True)
class Events:
    """A batch, in the order that it is to be applied."""

    users: Sequence[str]  # `columns.user` indexes it; a name may stand more than once
    columns: Columns
    utc_offset_min: Array  # NaN if unknown
    place: Array  # of objects, like `category`; None if absent
    category: Array

    def __len__(self) -> int:
        return len(self.columns.user)

    def take(self, rows: Array) -> "Events":
        """Some of the events, with an entry in `users` for each."""
        user, *others = (column[rows] for column in self.columns)
        return Events(
            list(map(self.users.__getitem__, user.tolist())),
            Columns(np.arange(len(user)), *others),
            self.utc_offset_min[rows],
            self.place[rows],
            self.category[rows],
        )


@lru_cache(maxsize=4096)  # in a live stream, most events share their second with others
def parse_time(value: str | float) -> tuple[int, float]:
    """Epoch milliseconds or UNREADABLE, and the offset in minutes or NaN.

    A zero offset counts as none: senders write `Z` wherever they are. No zone at all is UTC.
    """
    try:
        # Numbers first, since `fromisoformat` would find the year 1701 in 1701011200000.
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
    """Epoch seconds or milliseconds, told apart by their size."""
    if EPOCH_MS_FROM <= number < EPOCH_MS_TO:
        return round(number)
    return round(number * SECOND_MS) if 1 <= number * SECOND_MS < EPOCH_MS_TO else UNREADABLE
