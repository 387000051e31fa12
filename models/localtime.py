"""Local time where an event does not give it."""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import tzfpy

from roamcast.models.units import SECOND_MS


def utc_offset_min(lat: float, lon: float, time_ms: int) -> int:
    """The offset of civil time at a place and moment, summer time included."""
    offset = datetime.fromtimestamp(time_ms / SECOND_MS, _time_zone(lat, lon)).utcoffset()
    return int(offset.total_seconds()) // 60 if offset else 0


@lru_cache(maxsize=1 << 16)
def _time_zone(lat: float, lon: float) -> ZoneInfo:
    return ZoneInfo(tzfpy.get_tz(lon, lat) or "UTC")
