"""The per-event loop: refuse what cannot be used, keep each user's clock, and find visits."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from roamcast.models.geo.grid import distance_m, shrink_at
from roamcast.models.jit import jit, jit_inline
from roamcast.models.tables import Array, Row
from roamcast.models.tracking import stays
from roamcast.models.tracking.stays import (
    ARRIVED,
    CHANGE,
    CONFIRMED,
    DEPARTED,
    PROVISIONAL,
    RESTARTED,
    UNDONE,
    Fix,
    Rules,
)
from roamcast.models.units import DAY_MS, MINUTE_MS, SECOND_MS

CLOCK_SKEW_MS = 10 * MINUTE_MS  # how far past its receipt an event may be dated
LEAP_MS = 30 * DAY_MS  # a longer step forward may be a bad clock...
PROBATION_EVENTS = 5  # ...until this many events have followed it
STRAGGLE_MS = DAY_MS  # an event further back than this disproves the leap
ROLLOVER_MS = 1024 * 7 * DAY_MS  # how far back a receiver goes when its count of weeks overflows
AGE_MS = 15 * 365 * DAY_MS  # nobody is absent this long after so few events
TOP_SPEED_M_PER_MS = 0.35  # faster than an airliner with the wind behind it
SPIKE_M = 1000.0  # a shorter jump is left to the stay rule, however quick
MIRROR_M = 50_000.0  # a longer one that lands on its own mirror image is a flipped sign
DOUBTS = 2  # after this many refusals in a row, and a silence, the earlier position was wrong

NOW, BEFORE_LEAP = 0, 1  # a user's two trackers


class Reason(IntEnum):
    """Why an event was rejected. Its name, in lower case, is what users see."""

    NONE = 0
    NOT_JSON = 1
    TOO_LARGE = 2
    BAD_FIELD = 3
    BAD_TIME = 4
    OUT_OF_RANGE = 5
    NULL_ISLAND = 6
    FUTURE = 7
    LATE = 8
    DUPLICATE = 9
    INACCURATE = 10
    TOO_FAST = 11
    LEAP = 12
    TOO_DEEP = 13


class Columns(NamedTuple):
    """The numbers of a batch of events, an array each."""

    user: Array  # an index into the batch's users
    time_ms: Array  # negative if it could not be read
    lat: Array
    lon: Array
    accuracy_m: Array  # NaN or at most 0 if unknown
    received_ms: Array
    until_ms: Array  # 0 if absent, negative if it could not be read
    named: Array  # whether the event names its place


def track(events: Columns, slots: Array, trackers: Array, rules: Rules) -> tuple[Array, Array]:
    """Run events through their users' trackers, where `slots` maps a user to a row.

    Returns each event's `Reason`, and a `CHANGE` for each event that concerns a history.
    """
    reasons = np.zeros(len(events.user), np.uint8)
    # Numba compiles once for writable arrays and again for each mix with read-only ones.
    events = Columns(*map(_read_only, events))
    changes = np.zeros(len(events.user), CHANGE)  # only the pages that are written cost anything
    return reasons, changes[: _track(events, slots, trackers, rules, reasons, changes)]


def _read_only(column: Array) -> Array:
    view = column.view()
    view.setflags(write=False)
    return view


@jit
def _track(
    events: Columns, slots: Array, trackers: Array, rules: Rules, reasons: Array, changes: Array
) -> int:
    users, times_ms, lats, lons, accuracies_m, received_ms, untils_ms, named = events
    blank = np.zeros(1, trackers.dtype)[0]
    n = 0
    for i in range(len(users)):
        accuracy_m = accuracies_m[i] if accuracies_m[i] > 0 else 0.0
        fix = Fix(times_ms[i], lats[i], lons[i], accuracy_m)
        is_visit = named[i] or untils_ms[i] != 0
        slot = slots[users[i]]
        tracker, before = trackers[slot, NOW], trackers[slot, BEFORE_LEAP]
        heard_s = tracker.heard_s = max(tracker.heard_s, received_ms[i] // SECOND_MS)
        undoes = tracker.probation and before.time_ms < fix.time_ms < tracker.time_ms - STRAGGLE_MS
        restarts = not undoes and _began_misdated(tracker, fix)
        believed = before if undoes else blank if restarts else tracker

        reason = _screen(fix, untils_ms[i], received_ms[i])
        if reason == Reason.NONE:
            reason = _admit(believed, fix, is_visit, rules)
        if reason != Reason.NONE:
            reasons[i] = reason.value
            continue

        change = changes[n]
        change.event = i
        if undoes or restarts:
            trackers[slot, NOW] = believed
            tracker.heard_s = heard_s
            change.flags = UNDONE if undoes else RESTARTED
        leaps = tracker.time_ms and fix.time_ms - tracker.time_ms > LEAP_MS
        if leaps:
            if tracker.probation:
                change.flags |= CONFIRMED
            tracker.probation = 0
            trackers[slot, BEFORE_LEAP] = tracker
            tracker.probation = PROBATION_EVENTS
            if tracker.events == 1 and not (tracker.staying or rules.cells):
                tracker.here.weight = 0.0  # a lone fix, months before the rest, began no stay
        elif tracker.probation and not _repeats(tracker, fix):
            tracker.probation -= 1
            if not tracker.probation:
                change.flags |= CONFIRMED

        accepted = True
        if is_visit:
            stays.end_stay(tracker, change)
            stays.announce(change, fix.time_ms, fix.lat, fix.lon)
            if untils_ms[i] and not rules.cells:
                stays.hold_stay(tracker, fix)
        elif rules.cells:
            stays.follow_cells(tracker, fix, change)
        else:
            stays.follow_stays(tracker, fix, rules, change)
            # A forecast about the time before the leap would take the id of the true one to come.
            accepted = not (leaps and change.flags & (ARRIVED | DEPARTED) and not tracker.doubts)
        if accepted:
            tracker.time_ms, tracker.lat, tracker.lon = fix.time_ms, fix.lat, fix.lon
            tracker.events, tracker.doubts = tracker.events + 1, 0
        else:
            trackers[slot, NOW] = before
            tracker.doubts, reasons[i] = 1, Reason.LEAP.value
            change.flags &= ~(ARRIVED | DEPARTED)
            change.left_ms = change.since_ms = 0

        if change.flags:
            if tracker.probation:
                change.flags |= PROVISIONAL
            n += 1
    return n


@jit_inline
def _began_misdated(tracker: Row, fix: Fix) -> bool:
    """Whether to start the user afresh: there is nothing sound before their first event."""
    if not 0 < tracker.events <= PROBATION_EVENTS:
        return False
    back_ms = tracker.time_ms - fix.time_ms
    rolled_over = abs(back_ms - ROLLOVER_MS) < LEAP_MS
    return bool(
        back_ms < -AGE_MS or (tracker.events == 1 and back_ms > LEAP_MS and not rolled_over)
    )


@jit_inline
def _screen(fix: Fix, until_ms: int, received_ms: int) -> Reason:
    """Judge an event on its own."""
    if fix.time_ms <= 0 or (until_ms and until_ms < fix.time_ms):
        return Reason.BAD_TIME
    if not (abs(fix.lat) <= 90.0 and abs(fix.lon) <= 180.0):  # NaN fails too
        return Reason.OUT_OF_RANGE
    if fix.lat == 0.0 and fix.lon == 0.0:
        return Reason.NULL_ISLAND
    if max(fix.time_ms, until_ms) > received_ms + CLOCK_SKEW_MS:
        return Reason.FUTURE
    return Reason.NONE


@jit_inline
def _repeats(tracker: Row, fix: Fix) -> bool:
    return bool(
        fix.time_ms == tracker.time_ms and fix.lat == tracker.lat and fix.lon == tracker.lon
    )


@jit_inline
def _admit(tracker: Row, fix: Fix, is_visit: bool, rules: Rules) -> Reason:
    """Judge an event against its user's last one."""
    gap_ms = fix.time_ms - tracker.time_ms
    if gap_ms < 0:
        return Reason.LATE
    if is_visit:
        return Reason.NONE  # only the history can tell a repeat
    if _repeats(tracker, fix):
        return Reason.DUPLICATE
    if rules.cells:
        return Reason.NONE
    if fix.accuracy_m > rules.radius_m:
        return Reason.INACCURATE
    if not tracker.events or _is_within_reach(tracker, fix):
        return Reason.NONE
    if tracker.events == 1 and not tracker.staying:
        aside = tracker.away
        waited_ms = fix.time_ms - aside.since_ms
        if aside.weight and waited_ms >= 0 and _can_go(stays.metres_to(aside, fix), waited_ms):
            stays.start_from_aside(tracker)
            return Reason.NONE
        stays.set_aside(tracker, fix)
    # While the first device still reports, a second one on the same id never takes over.
    silence_ms = max(stays.LEAVE_MS, stays.SILENT_CADENCES * tracker.cadence_ms)
    if tracker.doubts >= DOUBTS and gap_ms >= silence_ms:
        return Reason.NONE
    tracker.doubts = min(tracker.doubts + 1, DOUBTS)
    return Reason.TOO_FAST


@jit_inline
def _is_within_reach(tracker: Row, fix: Fix) -> bool:
    """Of the last event, or, since that may have been a spike, of where the user was before."""
    step_m, here = stays.step_m(tracker, fix), tracker.here
    if step_m <= SPIKE_M:
        return True
    if step_m > MIRROR_M:
        unsigned = abs(tracker.lat), abs(tracker.lon), abs(fix.lat), abs(fix.lon)
        if step_m > 20 * distance_m(*unsigned, shrink_at(fix.lat)):
            return False
    if _can_go(step_m, fix.time_ms - tracker.time_ms):
        return True
    return bool(here.weight) and _can_go(
        stays.metres_to(here, fix), fix.time_ms - tracker.inside_ms
    )


@jit_inline
def _can_go(distance_m: float, within_ms: int) -> bool:
    return distance_m <= SPIKE_M + TOP_SPEED_M_PER_MS * within_ms
