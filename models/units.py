"""Units of time. A time is a whole number of milliseconds since the Unix epoch, in UTC.

A duration is in whole milliseconds too, unless its name gives another unit.
"""

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
DAY_MIN = 24 * 60
