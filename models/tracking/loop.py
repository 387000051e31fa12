"""The per-event loop, which rejects unusable events, keeps each user's clock and finds visits.

A user's tracker is one row that holds their last event and two clusters of fixes: `here`, where
they are taken to be, and `away`, where they may have gone. `stays.py` describes its fields.

A long step forward in a user's time, called a leap, may be an absence or a bad clock. The leap is
applied on probation, and a copy of the tracker from before it is kept so that it can be undone.
"""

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

CLOCK_SKEW_MS = 10 * MINUTE_MS  # How long after its receipt an event may be dated.
LEAP_MS = 30 * DAY_MS  # A longer step forward in time is a leap.
PROBATION_EVENTS = 5  # A leap is believed once this many events have followed it.
STRAGGLE_MS = DAY_MS  # During probation, an event that goes back further than this undoes the leap.
# How far back a GPS receiver's clock goes when its count of weeks overflows.
ROLLOVER_MS = 1024 * 7 * DAY_MS
# Nobody is absent this long after only a few events, so those events must have been misdated.
MAX_ABSENCE_MS = 15 * 365 * DAY_MS
TOP_SPEED_M_PER_MS = 0.35  # This is faster than an airliner with the wind behind it.
SPIKE_M = 1000.0  # A jump shorter than this is accepted, however quick it is.
# A jump longer than this is rejected if nearly all of it comes from a coordinate changing its sign.
MIRROR_M = 50_000.0
# A jump is believed once this many were too fast in a row, if no fix comes from the old position.
DOUBTS = 2

NOW, BEFORE_LEAP = 0, 1  # A user's two trackers: the current one, and its copy from before a leap.


class Reason(IntEnum):
    """Says why an event was rejected. Users see the member's name, in lower case."""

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
    ENCRYPTED = 14


class Columns(NamedTuple):
    """Holds the numeric fields of a batch of events, as one array for each field."""

    user: Array  # An index into the batch's list of users.
    time_ms: Array  # The event's time, which is negative if it could not be read.
    lat: Array
    lon: Array
    accuracy_m: Array  # The fix's accuracy, which is NaN or at most 0 if it is unknown.
    received_ms: Array  # When the event was received.
    until_ms: Array  # The end of a known stay: 0 if absent, and negative if it could not be read.
    named: Array  # Whether the event names its place, and so is a check-in.


def track(events: Columns, slots: Array, trackers: Array, rules: Rules) -> tuple[Array, Array]:
    """Run events through their users' trackers, which are updated in place.

    `slots` maps each of the batch's users to a row of `trackers`. Return each event's `Reason`,
    which is `NONE` if it was accepted, and a `CHANGE` row for each event that affects a history.
    """
    reasons = np.zeros(len(events.user), np.uint8)
    # Numba compiles once for writable arrays and again for each mix with read-only ones.
    events = Columns(*map(_read_only, events))
    # This allows for a change at every event, but only the pages that are written use memory.
    changes = np.zeros(len(events.user), CHANGE)
    return reasons, changes[: _track(events, slots, trackers, rules, reasons, changes)]


def screen(events: Columns) -> Array:
    """Return each event's `Reason` as far as the event alone tells it, or 0 if it is sound."""
    reasons = np.zeros(len(events.user), np.uint8)
    _screen_all(Columns(*map(_read_only, events)), reasons)
    return reasons


@jit
def _screen_all(events: Columns, reasons: Array) -> None:
    for i in range(len(reasons)):
        fix = Fix(events.time_ms[i], events.lat[i], events.lon[i], 0.0)
        reasons[i] = _screen(fix, events.until_ms[i], events.received_ms[i]).value


def _read_only(column: Array) -> Array:
    view = column.view()
    view.setflags(write=False)
    return view


@jit
def _track(
    events: Columns, slots: Array, trackers: Array, rules: Rules, reasons: Array, changes: Array
) -> int:
    """Fill in `reasons` and `changes`, and return the number of changes."""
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
        # The event is judged against this row. `tracker` and `before` are views, not copies.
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
            tracker.probation = 0  # The copy is of a tracker that is believed.
            trackers[slot, BEFORE_LEAP] = tracker
            tracker.probation = PROBATION_EVENTS
            if tracker.events == 1 and not (tracker.staying or rules.cells):
                # A lone first fix, over a month before the rest, must not begin a stay.
                tracker.here.weight = 0.0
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
            # A leaping fix may complete an arrival or a departure that lies before the leap. If
            # its clock is wrong, that forecast would take the id of the right one to come, so it is
            # rejected. `doubts` notes that, and lets a second such fix through.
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
    """Tell whether a fix shows that the user's first events were misdated.

    The user must then start afresh, since there is no sound earlier tracker to go back to.
    """
    if not 0 < tracker.events <= PROBATION_EVENTS:
        return False
    back_ms = tracker.time_ms - fix.time_ms
    rolled_over = abs(back_ms - ROLLOVER_MS) < LEAP_MS
    return bool(
        -back_ms > MAX_ABSENCE_MS or (tracker.events == 1 and back_ms > LEAP_MS and not rolled_over)
    )


@jit_inline
def _screen(fix: Fix, until_ms: int, received_ms: int) -> Reason:
    """Return the reason to reject an event that can be told from it alone, or `Reason.NONE`."""
    if fix.time_ms <= 0 or (until_ms and until_ms < fix.time_ms):
        return Reason.BAD_TIME
    if not (abs(fix.lat) <= 90.0 and abs(fix.lon) <= 180.0):  # NaN fails this test too.
        return Reason.OUT_OF_RANGE
    if fix.lat == 0.0 and fix.lon == 0.0:
        return Reason.NULL_ISLAND
    if max(fix.time_ms, until_ms) > received_ms + CLOCK_SKEW_MS:
        return Reason.FUTURE
    return Reason.NONE


@jit_inline
def _repeats(tracker: Row, fix: Fix) -> bool:
    """Tell whether a fix has the same time and position as the last accepted event."""
    return bool(
        fix.time_ms == tracker.time_ms and fix.lat == tracker.lat and fix.lon == tracker.lon
    )


@jit_inline
def _admit(tracker: Row, fix: Fix, is_visit: bool, rules: Rules) -> Reason:
    """Return the reason to reject an event in the light of its user's tracker, or `Reason.NONE`.

    A fix that is too fast changes the tracker: it is counted in `doubts`, and it is set aside if it
    contradicts the user's only fix. If the next fix agrees with it, the two replace that first fix.
    """
    gap_ms = fix.time_ms - tracker.time_ms
    if gap_ms < 0:
        return Reason.LATE
    if is_visit:
        return Reason.NONE  # Only the history can tell whether a visit is a repeat.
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
    """Tell whether the user could have travelled to a fix in the time that has passed.

    The journey may start from the last event or, since that may have been a spike, from the
    cluster `here`. A long jump onto the last event's mirror image is never within reach.
    """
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
