"""Local days and times of day, and the UTC offset for an event that does not give one."""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import tzfpy

from roamcast.models.jit import jit_inline
from roamcast.models.units import DAY_MIN, MINUTE_MS, SECOND_MS

DAYPARTS = 12  # The crowd counts arrivals in this many equal parts of the day.
SATURDAY = 5  # The number of Saturday in a week where Monday is 0.


@jit_inline
def day_and_minute(time_ms: int, utc_offset_min: int) -> tuple[int, int]:
    """Return the local day and the minute of that day. Day 0 is Monday, 29 December 1969."""
    minutes = time_ms // MINUTE_MS + utc_offset_min + 3 * DAY_MIN
    day = minutes // DAY_MIN
    return day, minutes - day * DAY_MIN


@jit_inline
def daypart(time_ms: int, utc_offset_min: int) -> int:
    """Return the index of the two-hour part of the local day that holds a time."""
    return day_and_minute(time_ms, utc_offset_min)[1] * DAYPARTS // DAY_MIN


def utc_offset_min(lat: float, lon: float, time_ms: int) -> int:
    """Return the UTC offset of civil time at a position and a time, summer time included."""
    offset = datetime.fromtimestamp(time_ms / SECOND_MS, time_zone(lat, lon)).utcoffset()
    return int(offset.total_seconds()) // 60 if offset else 0


def time_zone(lat: float, lon: float) -> ZoneInfo:
    """Return the time zone at a position."""
    # A place's position shifts a little with each stay, which must not defeat the cache.
    return _time_zone(round(lat, 3), round(lon, 3))


@lru_cache(maxsize=1 << 16)
def _time_zone(lat: float, lon: float) -> ZoneInfo:
    return ZoneInfo(tzfpy.get_tz(lon, lat) or "UTC")
