"""Local time, and where to find it when an event does not give it."""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import tzfpy

from roamcast.models.jit import jit_inline
from roamcast.models.units import DAY_MIN, MINUTE_MS, SECOND_MS

DAYPARTS = 12
SATURDAY = 5


@jit_inline
def day_and_minute(time_ms: int, utc_offset_min: int) -> tuple[int, int]:
    """The local day, counted from a Monday, and the minute of that day."""
    minutes = time_ms // MINUTE_MS + utc_offset_min + 3 * DAY_MIN
    day = minutes // DAY_MIN
    return day, minutes - day * DAY_MIN


@jit_inline
def daypart(time_ms: int, utc_offset_min: int) -> int:
    return day_and_minute(time_ms, utc_offset_min)[1] * DAYPARTS // DAY_MIN


def utc_offset_min(lat: float, lon: float, time_ms: int) -> int:
    """The offset of civil time at a place and moment, summer time included."""
    offset = datetime.fromtimestamp(time_ms / SECOND_MS, _time_zone(lat, lon)).utcoffset()
    return int(offset.total_seconds()) // 60 if offset else 0


@lru_cache(maxsize=1 << 16)
def _time_zone(lat: float, lon: float) -> ZoneInfo:
    return ZoneInfo(tzfpy.get_tz(lon, lat) or "UTC")
