"""The rows that the per-event loop works on: a user's tracker, and a change to their history."""

from typing import NamedTuple

import numpy as np

CLUSTER = np.dtype(
    [
        ("lat", "f8"),  # The weighted centre of the cluster's fixes.
        ("lon", "f8"),
        ("since_ms", "i8"),  # The time of its first fix.
        ("weight", "f4"),  # The sum of its fixes' weights, which is 0 if there is no cluster.
        ("shrink", "f4"),  # `shrink_at` its first fix, kept so that later fixes need no cosine.
        ("area", "i4"),  # The key of the named area that holds all its fixes, or 0.
    ]
)
POINT = np.dtype([("time_ms", "i8"), ("lat", "f8"), ("lon", "f8")])
# What has been learned of how a user's device reports. `device.py` explains the four numbers.
DEVICE = np.dtype([(name, "f4") for name in ("cadence_ms", "stride_ms", "spacing_m", "noise_m")])
TRACKER = np.dtype(
    [
        ("time_ms", "i8"),  # The user's clock: the time of their latest event, or 0 if none.
        ("lat", "f8"),  # The position of that event.
        ("lon", "f8"),
        ("here", CLUSTER),
        ("away", CLUSTER),
        ("inside_ms", "i8"),  # When the user was last known to be in `here`.
        ("outside_ms", "i8"),  # When the current run of fixes outside `here` began.
        ("due_ms", "i8"),  # When an arrival is presumed if no fix has come, or 0 for never.
        ("device", DEVICE),
        ("heard_s", "u4"),  # When the last event was received, whether or not it was accepted.
        ("wake_s", "u4"),  # When `due_ms` comes by the clock of a live service.
        ("amend_s", "u4"),  # When held late events have paused by that clock, or 0.
        ("events", "u4"),  # The number of events that have moved the user's clock.
        ("utc_offset_min", "i2"),  # The latest event's offset, if it `has_offset`.
        ("has_offset", "?"),
        ("is_prompt", "?"),  # Whether the latest event was received at about its own time.
        ("outside", "u1"),  # The length of the run of fixes outside: 0, 1, or 2 for two or more.
        ("staying", "?"),  # Whether `here` has become a stay.
        ("presumed", "?"),  # Whether `here` is presumed to be one.
        ("doubted", "?"),  # Whether a fix has been too fast since the latest event.
        ("strays", "u1"),  # How many times in a row a fix has strayed to where `stray` is.
        ("since_leap", "u2"),  # The number of events since `leap_ms`.
        ("behind", "u2"),  # The number of late events in a row that were dated after `leap_ms`.
        ("stray", POINT),  # The first fix of the latest run that was far from `here`.
        ("first", POINT),  # The user's first event, which imported history is joined to.
        ("covered_ms", "i8"),  # The end of the latest gap. Fixes cover all the time since.
        ("leap_ms", "i8"),  # The clock before it last leapt, or 0.
        ("late_ms", "i8"),  # The time of the last late event.
        ("in_order", "u1"),  # The number of events that have moved the clock since, up to 255.
        ("is_on_trip", "?"),  # Whether a trip is under way, and has had a waypoint.
        # That waypoint or a check-in that a trip may begin at, to about a metre, or else zeros.
        ("waypoint", [("time_ms", "i8"), ("lat", "f4"), ("lon", "f4")]),
    ]
)

# These flags say what has happened to a user. Those of one change take effect in this order.
# The event is older than the user's clock, which is `left_ms`. Fixes cover all since `from_ms`,
# and the first event was at `since_ms`, `lat` and `lon`.
LATE = 1
REWOUND = 2  # The clock was wrongly at `left_ms`, and what follows `from_ms` is taken back.
AMEND = 4  # Late events have paused, so the history can be amended.
GAP = 8  # No fix came between `from_ms` and the event, so late ones may fill that time.
RETRACTED = 16  # The presumed stay was none.
DEPARTED = 32  # The stay ended at `left_ms`.
CONFIRMED = 64  # The presumed stay is certain.
LOST = 128  # The stay was last seen at `left_ms`, and too long a silence followed.
PRESUMED = 256  # A stay is presumed to have begun at `since_ms`.
ARRIVED = 512  # A visit began at `since_ms`.
SHARED = 1024  # Two devices seem to share the user's id.
TIMED = 2048  # A timer caused the change, and no event has a part in it.
JUMPED = 4096  # The first fix of the stay was far from where the user had just been.
WAYPOINT = 8192  # The event is a waypoint of a trip, at which a forecast is due.
SEEN = 16384  # The user is still at their stay, which has lasted another day.
CHANGE = np.dtype(
    [
        ("event", "i8"),  # The index of the event in its batch.
        ("slot", "i8"),  # The row of the user's tracker.
        ("flags", "i8"),  # A combination of the flags above.
        ("time_ms", "i8"),  # The time of the event or of the timer.
        ("left_ms", "i8"),
        ("since_ms", "i8"),
        ("lat", "f8"),  # The position of the new visit.
        ("lon", "f8"),
        ("error_m", "f8"),  # How far off that may be, or 0 if the visit was not found in fixes.
        ("utc_offset_min", "f8"),  # The offset of local time, or NaN if it is unknown.
        ("from_ms", "i8"),
        ("from_lat", "f8"),  # The position at `from_ms`.
        ("from_lon", "f8"),
        ("device", DEVICE),
    ]
)


class Rules(NamedTuple):
    """Holds the settings that decide what counts as a visit."""

    cells: bool  # Whether a visit is each change of grid cell, instead of a stay.
    radius_m: float
    dwell_ms: int
    waypoints: bool  # Whether the waypoints of trips are reported.


class Fix(NamedTuple):
    """One position of a user at one time."""

    time_ms: int
    lat: float
    lon: float
    accuracy_m: float  # The fix's accuracy, or 0 if it is unknown.
    area: int  # The key of the named area that holds it, or 0.
