"""Tells a wild fix from a journey, by how fast the user would have had to go."""

from roamcast.models.geo.grid import distance_m, shrink_at
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.tracking import stays
from roamcast.models.tracking.tracker import Fix
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS

TOP_SPEED_M_PER_MS = 0.35  # This is faster than an airliner with the wind behind it.
# For this long after a stay, nobody averages more than this speed, which is that of a fast train.
START_MS, START_SPEED_M_PER_MS = 30 * MINUTE_MS, 0.1
SPRINT_M, ROAD_SPEED_M_PER_MS = 6000.0, 0.04  # Nor do they get this far ahead of a fast car.
SPIKE_M = 1000.0  # A jump shorter than this is accepted, however quick it is.
# A jump longer than this is wild if nearly all of it comes from a coordinate changing its sign.
MIRROR_M = 50_000.0
RUN_M = 5000.0  # Fixes this near to a wild one belong to its run.
STILL_M = 300.0  # A run stands still while its fixes are this near to its first.
DRIVING_M_PER_MS = 0.025
MIN_WILD_MS, MAX_WILD_MS = 30 * MINUTE_MS, 2 * HOUR_MS


@jit_inline
def is_too_fast(tracker: Row, fix: Fix, step_m: float, change: Row) -> bool:
    """Tell whether a fix is wild, and if so note that in the tracker.

    `step_m` is the distance from the user's latest event. Any accepted fix ends a run of wild ones,
    so a second device far away never takes over while the first still reports. A run that is
    believed counts from its first fix, if it has stood still.
    """
    if step_m <= SPIKE_M or not tracker.events:
        return False
    stray, is_mirrored = tracker.stray, _is_mirrored(tracker, fix, step_m)
    from_stray_m = stays.metres_between(stray, fix)
    if tracker.doubted and from_stray_m < min(RUN_M, step_m):
        is_still = from_stray_m < STILL_M
        if fix.time_ms - stray.time_ms >= _doubt_ms(tracker, step_m, is_still, is_mirrored):
            first = Fix(stray.time_ms, stray.lat, stray.lon, 0.0, fix.area) if is_still else fix
            stays.end_stay(tracker, change)
            stays.start_here(tracker, first)
            tracker.time_ms, tracker.lat, tracker.lon = first.time_ms, first.lat, first.lon
            return False
    elif not is_mirrored and _is_within_reach(tracker, fix, step_m):
        return False
    elif not (tracker.doubted and is_mirrored) or tracker.events == 1:
        stays.note_stray(tracker, fix, change)
    tracker.doubted = True
    return bool(fix.time_ms - stray.time_ms < DAY_MS)


@jit_inline
def _doubt_ms(tracker: Row, step_m: float, is_still: bool, is_mirrored: bool) -> float:
    """Return how long a run of wild fixes has to last to be believed.

    A receiver that restarts often gives one stale fix, after which the true ones look wild. So the
    doubt is short, except where a mistake would split a stay and invent a place.
    """
    if tracker.events == 1 and not tracker.staying:
        return 0.0  # Two fixes outvote the user's first.
    if is_mirrored:
        return float(DAY_MS)
    least_ms = MIN_WILD_MS if is_still and tracker.staying and not tracker.outside else 0
    return min(max(step_m / DRIVING_M_PER_MS, least_ms), MAX_WILD_MS)


@jit_inline
def _is_mirrored(tracker: Row, fix: Fix, step_m: float) -> bool:
    if step_m <= MIRROR_M:
        return False
    unsigned = abs(tracker.lat), abs(tracker.lon), abs(fix.lat), abs(fix.lon)
    return step_m > 20 * distance_m(*unsigned, shrink_at(fix.lat))


@jit_inline
def _is_within_reach(tracker: Row, fix: Fix, step_m: float) -> bool:
    """Tell whether the user could have travelled to a fix in the time that has passed.

    The journey may start from the latest event or, since that may have been a spike, from `here`.
    """
    here = tracker.here
    if _can_go(tracker, step_m, fix.time_ms - tracker.time_ms):
        return True
    from_here_m = stays.metres_to(here, fix)
    return bool(here.weight) and _can_go(tracker, from_here_m, fix.time_ms - tracker.inside_ms)


@jit_inline
def _can_go(tracker: Row, distance_m: float, within_ms: int) -> bool:
    if tracker.staying and within_ms < START_MS:
        range_m = min(START_SPEED_M_PER_MS * within_ms, SPRINT_M + ROAD_SPEED_M_PER_MS * within_ms)
        return distance_m <= SPIKE_M + range_m
    return distance_m <= SPIKE_M + TOP_SPEED_M_PER_MS * within_ms
