"""This module holds the options that say how to read a file. It is kept quick to import."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, get_args
from zoneinfo import ZoneInfo

from roamcast.models.errors import RoamcastError

DateOrder = Literal["dmy", "mdy", "ymd"]

REQUIRED = ("user", "time", "lat", "lon")
OPTIONAL = ("accuracy_m", "utc_offset_min", "place", "category", "until")
PARTS = ("date", "geometry")  # These columns supply part of a time, or a whole position.


@dataclass(frozen=True)
class Hints:
    """What the caller says about the input, where the files themselves do not say it.

    Raises `RoamcastError` for an unknown field, date order, time format or time zone.
    """

    columns: Mapping[str, str] = field(default_factory=dict)  # Each field's column, or "" for none.
    user: str | None = None  # The user to assign to files that have no user column.
    timezone: str | None = None  # The time zone of times that have none, such as Europe/Paris.
    date_order: DateOrder | None = None  # The order of day, month and year in ambiguous dates.
    crs: str | None = None  # The coordinate reference system of the positions, such as EPSG:3857.
    time_format: str | None = None  # How times are spelt, in the codes of `datetime.strptime`.

    def __post_init__(self) -> None:
        fields = (*REQUIRED, *OPTIONAL, *PARTS)
        if unknown := [name for name in self.columns if name not in fields]:
            raise RoamcastError(
                f"--column takes FIELD=COLUMN, where FIELD is one of {', '.join(fields)}, "
                f"not {unknown[0]}"
            )
        if self.date_order not in (None, *get_args(DateOrder)):
            raise RoamcastError(f"--date-order must be one of {', '.join(get_args(DateOrder))}")
        if self.time_format is not None and not _spells_a_date(self.time_format):
            raise RoamcastError(
                "--time-format must give the year, month and day in strptime's codes, and any "
                f"zone as %z, such as '%d%m%y %H%M%S', not '{self.time_format}'"
            )
        try:
            ZoneInfo(self.timezone or "UTC")
        except KeyError, ValueError, OSError:
            raise RoamcastError(
                f"--timezone must be a name such as Europe/Paris, not {self.timezone}"
            ) from None


def _spells_a_date(time_format: str) -> bool:
    """Return whether a date that is written in a format can be read back from it."""
    day = datetime(2024, 5, 13, tzinfo=UTC)
    # strptime reads the name of a zone, but then ignores it.
    if "%Y" in time_format.upper() and "%Z" not in time_format:
        with suppress(ValueError, re.PatternError):
            return datetime.strptime(day.strftime(time_format), time_format).date() == day.date()
    return False
