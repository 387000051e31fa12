"""Decides which fixes of a trip are waypoints. Each waypoint causes a forecast on the way.

All other fixes of a trip touch only the tracker, as those of a stay do. Only one fix a day of a
long stay reaches the history, so that an outlook can tell it from a device that has gone for good.
"""

from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.tracking import stays
from roamcast.models.tracking.tracker import SEEN, WAYPOINT, Fix
from roamcast.models.units import DAY_MS, MINUTE_MS, SECOND_MS

LEAST_GAP_MS = MINUTE_MS
# Until the user is this far from the last waypoint, the answer has hardly changed.
PROGRESS_M = 250.0
# A fix that comes this long after a waypoint is the next one, wherever it is. While fixes come at
# least this often, waypoints are then at most five minutes apart.
REFRESH_MS = 150 * SECOND_MS


@jit_inline
def follow_trip(
    tracker: Row, fix: Fix, was_at_a_stay: bool, is_rewound: bool, is_visit: bool, change: Row
) -> None:
    """Note in `change` if an event, which the stay finder has just taken, is a waypoint.

    If the event has rewound the user's clock, a trip goes on from it. It is no waypoint itself,
    since the last may have been only seconds before.
    """
    last = tracker.waypoint
    if stays.is_at_a_stay(tracker):
        tracker.is_on_trip, last.time_ms = False, 0
        days = (fix.time_ms - tracker.here.since_ms) // DAY_MS
        if days > max((tracker.time_ms - tracker.here.since_ms) // DAY_MS, 0):
            change.flags |= SEEN
    elif is_visit or is_rewound or was_at_a_stay or _is_due(tracker, fix):
        last.time_ms, last.lat, last.lon = fix.time_ms, fix.lat, fix.lon
        tracker.is_on_trip = not is_visit
        change.flags |= 0 if is_visit or is_rewound else WAYPOINT


@jit_inline
def _is_due(tracker: Row, fix: Fix) -> bool:
    gap_ms = fix.time_ms - tracker.waypoint.time_ms
    if not tracker.waypoint.time_ms or gap_ms < LEAST_GAP_MS:
        return False
    is_stale = tracker.is_on_trip and gap_ms >= REFRESH_MS
    return bool(is_stale or stays.metres_between(tracker.waypoint, fix) >= PROGRESS_M)
