"""Decides which fixes of a trip are waypoints. Each waypoint causes a forecast on the way.

All other fixes of a trip touch only the tracker, as those of a stay do.
"""

from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.tracking import stays
from roamcast.models.tracking.tracker import WAYPOINT, Fix
from roamcast.models.units import MINUTE_MS, SECOND_MS

LEAST_GAP_MS = MINUTE_MS
# Until the user is this far from the last waypoint, the answer has hardly changed.
PROGRESS_M = 250.0
# A fix that comes this long after a waypoint is the next one, wherever it is. While fixes come at
# least this often, waypoints are then at most five minutes apart.
REFRESH_MS = 150 * SECOND_MS


@jit_inline
def follow_trip(tracker: Row, fix: Fix, was_at_a_stay: bool, is_visit: bool, change: Row) -> None:
    """Note in `change` if a fix, which the stay finder has just taken, is a waypoint."""
    last = tracker.waypoint
    gap_ms = fix.time_ms - last.time_ms
    if is_visit or stays.is_at_a_stay(tracker) or (gap_ms < 0 and not was_at_a_stay):
        last.time_ms = 0
    elif was_at_a_stay or (
        last.time_ms
        and gap_ms >= LEAST_GAP_MS
        and (gap_ms >= REFRESH_MS or stays.metres_between(last, fix) >= PROGRESS_M)
    ):
        last.time_ms, last.lat, last.lon = fix.time_ms, fix.lat, fix.lon
        change.flags |= WAYPOINT
