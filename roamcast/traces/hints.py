"""What a user can say about their files, where the files do not. Light to import."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo

from roamcast.models.errors import RoamcastError

DateOrder: TypeAlias = Literal["dmy", "mdy", "ymd"]

REQUIRED = ("user", "time", "lat", "lon")
OPTIONAL = ("accuracy_m", "utc_offset_min", "place", "category", "until")
PARTS = ("date", "geometry")  # of a time, and of a position


@dataclass(frozen=True)
class Hints:
    columns: Mapping[str, str] = field(default_factory=dict)  # by field; "" for none
    user: str | None = None  # of the rows that name none
    timezone: str | None = None  # of the times that name none
    date_order: DateOrder | None = None
    crs: str | None = None

    def __post_init__(self) -> None:
        fields = (*REQUIRED, *OPTIONAL, *PARTS)
        if unknown := [name for name in self.columns if name not in fields]:
            raise RoamcastError(
                f"--column takes FIELD=COLUMN, where FIELD is one of {', '.join(fields)}, "
                f"not {unknown[0]}"
            )
        if self.date_order not in (None, *get_args(DateOrder)):
            raise RoamcastError(f"--date-order must be one of {', '.join(get_args(DateOrder))}")
        try:
            ZoneInfo(self.timezone or "UTC")
        except (KeyError, ValueError, OSError):
            raise RoamcastError(
                f"--timezone must be a name such as Europe/Paris, not {self.timezone}"
            ) from None
