"""Keeps each user's clock, which is the time of their latest event.

An event that is dated before it is usually late, and amends the past. This module finds the two
exceptions: a GPS receiver whose count of weeks has rolled over, and a clock that had run ahead.
"""

from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.tracking.tracker import REWOUND, Fix
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS

CLOCK_SKEW_MS = 10 * MINUTE_MS  # How far apart two clocks may be that are both right.
# How far back a GPS receiver's clock goes when its count of weeks overflows.
ROLLOVER_MS = 1024 * 7 * DAY_MS
# A date has rolled over if correcting it brings it this near before or after the user's clock.
ROLLOVER_BEFORE_MS, ROLLOVER_AFTER_MS = 7 * DAY_MS, 90 * DAY_MS
# A longer step than this is a leap, if it is a fix that makes it, or if it is a visit.
FIX_LEAP_MS, VISIT_LEAP_MS = 20 * HOUR_MS, 7 * DAY_MS
LEAD = 2  # A leap is undone once the late events in a row outnumber those since it by this many.
LEAP_EVENTS = 1000  # A leap is believed for good after this many events.


@jit_inline
def corrected_ms(tracker: Row, time_ms: int, received_ms: int) -> int:
    """Return an event's time, with a week rollover put right.

    The corrected time has to be near the user's clock, or else the very time of receipt.
    """
    rolled_ms = time_ms + ROLLOVER_MS
    is_near = -ROLLOVER_BEFORE_MS < rolled_ms - tracker.time_ms < ROLLOVER_AFTER_MS
    is_prompt = rolled_ms >= received_ms - CLOCK_SKEW_MS
    is_possible = rolled_ms <= received_ms + CLOCK_SKEW_MS
    return rolled_ms if is_possible and (is_near or is_prompt) else time_ms


@jit_inline
def advance(tracker: Row, fix: Fix, is_visit: bool, received_ms: int) -> None:
    """Make an event the user's latest."""
    if not tracker.events:
        tracker.first.time_ms, tracker.first.lat, tracker.first.lon = fix.time_ms, fix.lat, fix.lon
    if fix.time_ms - tracker.time_ms > _leap_ms(is_visit):
        tracker.leap_ms, tracker.since_leap = tracker.time_ms, 0
    tracker.since_leap, tracker.behind = min(tracker.since_leap + 1, LEAP_EVENTS), 0
    tracker.time_ms, tracker.lat, tracker.lon = fix.time_ms, fix.lat, fix.lon
    tracker.is_prompt = received_ms - fix.time_ms <= CLOCK_SKEW_MS
    tracker.events, tracker.doubted = tracker.events + 1, False
    tracker.in_order = min(tracker.in_order + 1, 255)


@jit_inline
def rewind_if_wrong(tracker: Row, fix: Fix, is_visit: bool, received_ms: int, change: Row) -> bool:
    """Count a late event against the clock's last leap, and tell whether that undid the leap.

    The late events must come in order, and outnumber the events since the leap. A user's first
    event counts as a leap until a second has followed it.
    """
    if tracker.is_prompt and received_ms >= tracker.time_ms - CLOCK_SKEW_MS:
        return False  # The time of receipt vouches for the clock.
    is_believed = tracker.since_leap >= LEAP_EVENTS or (not tracker.leap_ms and tracker.events > 1)
    if is_believed or not tracker.leap_ms < fix.time_ms < tracker.time_ms - _leap_ms(is_visit):
        return False
    if not tracker.behind or fix.time_ms < tracker.late_ms:
        tracker.behind = 1
    elif fix.time_ms > tracker.late_ms:
        tracker.behind += 1
    if tracker.behind < tracker.since_leap + LEAD:
        return False
    change.flags |= REWOUND
    change.from_ms, change.left_ms = tracker.leap_ms, tracker.time_ms
    tracker.here.weight, tracker.outside = 0.0, 0
    tracker.staying = tracker.presumed = False
    tracker.time_ms, tracker.covered_ms = fix.time_ms, fix.time_ms
    tracker.stray.time_ms = tracker.due_ms = 0
    tracker.leap_ms, tracker.since_leap = 0, LEAP_EVENTS
    return True


@jit_inline
def _leap_ms(is_visit: bool) -> int:
    return VISIT_LEAP_MS if is_visit else FIX_LEAP_MS
