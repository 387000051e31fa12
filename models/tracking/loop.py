"""The per-event loop, which rejects unusable events, fires timers and finds visits.

It touches only trackers. Whatever concerns a user's history comes out as a `CHANGE`.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from roamcast.models.jit import jit, jit_inline
from roamcast.models.tables import Array, Row
from roamcast.models.tracking import clock, device, jumps, stays, waypoints
from roamcast.models.tracking.tracker import AMEND, CHANGE, GAP, LATE, REWOUND, TIMED, Fix, Rules
from roamcast.models.units import DAY_MS, MINUTE_MS, SECOND_MS

# The kinds of event. A tick has no position: it says that the user sent nothing before its time.
FIX, VISIT, TICK = 0, 1, 2
GAP_MS = 30 * MINUTE_MS  # Late fixes can fill this long a gap, however slow the device is.
EXPECT_LATE_MS = 3 * DAY_MS  # For this long after a late event, more are expected.
# Late events have paused once none has been received for this long. In an old trace that is sent
# flat out, they have paused after this many events in order.
PAUSE_S, PAUSE_EVENTS = 60, 3
_CHANGES_PER_EVENT = 3  # An event may pass a timer, end a silence, and be a departure.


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
    TOO_OLD = 12
    TOO_DEEP = 13
    ENCRYPTED = 14


class Columns(NamedTuple):
    """Holds the numeric fields of a batch of events, as one array for each field.

    The arrays must be writable and of 64-bit numbers, or Numba would compile `track` again.
    """

    user: Array  # An index into the batch's list of users.
    time_ms: Array  # The event's time, which is negative if it could not be read.
    lat: Array
    lon: Array
    accuracy_m: Array  # The fix's accuracy, which is NaN or at most 0 if it is unknown.
    received_ms: Array  # When the event was received.
    until_ms: Array  # The end of a known stay: 0 if absent, and negative if it could not be read.
    kind: Array  # `VISIT` if the event names its place, and else `FIX` or `TICK`.
    utc_offset_min: Array  # The offset of local time, which is NaN if it is unknown.


def track(
    events: Columns, slots: Array, trackers: Array, rules: Rules, areas: Array | None = None
) -> tuple[Array, Array, int]:
    """Run events through their users' trackers, which are updated in place.

    `slots` maps each of the batch's users to a row of `trackers`, and `areas` gives the key of the
    named area that holds each event. Return each event's `Reason`, which is `NONE` if it was
    accepted, the `CHANGE` rows for the users' histories, and how many users had their first event.
    """
    reasons = np.zeros(len(events.user), np.uint8)
    areas = np.zeros(len(reasons), np.int32) if areas is None else areas
    # Only the pages that are written use memory.
    changes = np.zeros(_CHANGES_PER_EVENT * len(reasons) + 1, CHANGE)
    # Numba takes in a plain tuple more quickly than a named one.
    n, new_users = _track(tuple(events), slots, areas, trackers, tuple(rules), reasons, changes)
    return reasons, changes[:n], new_users


@jit
def screen(events: Columns) -> Array:
    """Return the `Reason` that each event alone shows, which is `NONE` if it is sound."""
    reasons = np.zeros(len(events.user), np.uint8)
    for i in range(len(reasons)):
        fix = Fix(events.time_ms[i], events.lat[i], events.lon[i], 0.0, 0)
        reasons[i] = _screen(fix, events.until_ms[i], events.received_ms[i]).value
    return reasons


@jit
def _track(
    events: tuple[Array, ...],
    slots: Array,
    areas: Array,
    trackers: Array,
    settings: tuple[Any, ...],
    reasons: Array,
    changes: Array,
) -> tuple[int, int]:
    """Fill in `reasons` and `changes`, and return the numbers of changes and of new users."""
    users, times_ms, lats, lons, accuracies_m, receipts_ms, untils_ms, kinds, offsets_min = events
    rules, n, new_users = Rules(*settings), 0, 0
    for i in range(len(users)):
        slot, received_ms = slots[users[i]], receipts_ms[i]
        tracker = trackers[slot]  # This is a view, not a copy.
        accuracy_m = accuracies_m[i] if accuracies_m[i] > 0 else 0.0
        fix = Fix(times_ms[i], lats[i], lons[i], accuracy_m, int(areas[i]))
        if kinds[i] == TICK:
            n += _pass_time(tracker, fix.time_ms, True, rules, changes[n], i, slot)
            continue
        tracker.heard_s = max(tracker.heard_s, received_ms // SECOND_MS)
        is_visit = kinds[i] == VISIT or untils_ms[i] != 0
        reason = _screen(fix, untils_ms[i], received_ms)
        if reason != Reason.NONE:
            reasons[i] = reason.value
            continue
        is_vague = not (is_visit or rules.cells) and accuracy_m > rules.radius_m

        if fix.time_ms < tracker.time_ms or not tracker.events:
            time_ms = clock.corrected_ms(tracker, fix.time_ms, received_ms)
            fix = Fix(time_ms, fix.lat, fix.lon, accuracy_m, fix.area)
        if fix.time_ms > tracker.time_ms:
            has_paused = tracker.in_order + 1 >= PAUSE_EVENTS and not tracker.is_prompt
            n += _pass_time(tracker, fix.time_ms, has_paused, rules, changes[n], i, slot)

        change, step_m = changes[n], stays.metres_from_latest(tracker, fix)
        if is_vague:
            reason = Reason.INACCURATE
        elif fix.time_ms < tracker.time_ms:
            if not clock.rewind_if_wrong(tracker, fix, is_visit, received_ms, change):
                reason = _hold(tracker, fix, is_visit, received_ms, rules, change)
        elif not is_visit:  # Only the history can tell whether a visit is a repeat.
            if fix.time_ms == tracker.time_ms and not step_m:
                reason = Reason.DUPLICATE
            elif not rules.cells and jumps.is_too_fast(tracker, fix, step_m, change):
                reason = Reason.TOO_FAST

        if reason != Reason.NONE:
            reasons[i] = reason.value
        elif not change.flags & LATE:
            was_at_a_stay, is_rewound = stays.is_at_a_stay(tracker), change.flags & REWOUND > 0
            if not rules.cells:
                _bridge_gap(tracker, fix, rules, change)
            if change.flags:
                _stamp(change, tracker, i, slot, fix.time_ms)
                n += 1
                change = changes[n]
            _follow(tracker, fix, step_m, is_visit, untils_ms[i], rules, change)
            if rules.waypoints:
                waypoints.follow_trip(tracker, fix, was_at_a_stay, is_rewound, is_visit, change)
            new_users += not tracker.events
            clock.advance(tracker, fix, is_visit, received_ms)
            tracker.has_offset = not np.isnan(offsets_min[i])
            tracker.utc_offset_min = int(offsets_min[i]) if tracker.has_offset else 0
            tracker.due_ms = 0 if rules.cells else stays.due_ms(tracker, rules)
            if tracker.due_ms:
                tracker.wake_s = (received_ms + tracker.due_ms - fix.time_ms) // SECOND_MS + 1
        if change.flags:
            _stamp(change, tracker, i, slot, fix.time_ms)
            n += 1
    return n, new_users


@jit_inline
def _screen(fix: Fix, until_ms: int, received_ms: int) -> Reason:
    """Return the reason to reject an event that can be told from it alone, or `Reason.NONE`."""
    if fix.time_ms <= 0 or (until_ms and until_ms < fix.time_ms):
        return Reason.BAD_TIME
    if not (abs(fix.lat) <= 90.0 and abs(fix.lon) <= 180.0):  # NaN fails this test too.
        return Reason.OUT_OF_RANGE
    if fix.lat == 0.0 and fix.lon == 0.0:
        return Reason.NULL_ISLAND
    if max(fix.time_ms, until_ms) > received_ms + clock.CLOCK_SKEW_MS:
        return Reason.FUTURE
    return Reason.NONE


@jit_inline
def _pass_time(
    tracker: Row, time_ms: int, has_paused: bool, rules: Rules, change: Row, event: int, slot: int
) -> bool:
    """Do what is due once time has reached `time_ms`, and tell whether that made a change."""
    is_due = 0 < tracker.due_ms < time_ms
    if not (is_due or (tracker.amend_s and has_paused)):
        return False
    if tracker.amend_s:
        change.flags |= AMEND
    if is_due:
        change.flags |= TIMED
        stays.presume(tracker, rules, change)
    _stamp(change, tracker, event, slot, tracker.due_ms if is_due else tracker.time_ms)
    tracker.amend_s, tracker.due_ms = 0, 0 if is_due else tracker.due_ms
    return True


@jit_inline
def _hold(
    tracker: Row, fix: Fix, is_visit: bool, received_ms: int, rules: Rules, change: Row
) -> Reason:
    """Pass a late event on to the history, or return the reason why it cannot amend the past."""
    tracker.late_ms, tracker.in_order = fix.time_ms, 0
    if not is_visit and (rules.cells or 0 < tracker.covered_ms <= fix.time_ms):
        return Reason.LATE
    change.flags |= LATE
    change.from_ms, change.left_ms = tracker.covered_ms or tracker.time_ms, tracker.time_ms
    first = tracker.first
    change.since_ms, change.lat, change.lon = first.time_ms, first.lat, first.lon
    tracker.amend_s = received_ms // SECOND_MS + PAUSE_S
    return Reason.NONE


@jit_inline
def _bridge_gap(tracker: Row, fix: Fix, rules: Rules, change: Row) -> None:
    """Deal with the time between the user's latest event and this one, if it is long."""
    gap_ms = fix.time_ms - tracker.time_ms
    if not tracker.here.weight:
        tracker.covered_ms = fix.time_ms
        return
    if gap_ms < min(rules.dwell_ms, GAP_MS):
        return
    # Each gap costs a write to the history, so short ones are kept only where late fixes do come.
    expects_late = fix.time_ms - tracker.late_ms < EXPECT_LATE_MS
    wait_ms = rules.dwell_ms + stays.GRACE_MS if expects_late else stays.wait_ms(tracker, rules)
    if gap_ms > min(wait_ms, GAP_MS):
        change.flags |= GAP
        change.from_ms, change.from_lat, change.from_lon = tracker.time_ms, tracker.lat, tracker.lon
        tracker.covered_ms = fix.time_ms
    if gap_ms >= device.silence_ms(tracker.device, rules):
        stays.end_silence(tracker, fix, rules, change)


@jit_inline
def _follow(
    tracker: Row, fix: Fix, step_m: float, is_visit: bool, until_ms: int, rules: Rules, change: Row
) -> None:
    """Find what an event that comes in order does to its user's visits."""
    if is_visit:
        stays.end_stay(tracker, change)
        stays.announce(change, fix.time_ms, fix.lat, fix.lon)
        if until_ms and not rules.cells:  # Fixes inside a known stay must not find it again.
            stays.start_here(tracker, fix)
            tracker.staying = True
    elif rules.cells:
        stays.follow_cells(tracker, fix, change)
    else:
        stays.follow_stays(tracker, fix, step_m, rules, change)


@jit_inline
def _stamp(change: Row, tracker: Row, event: int, slot: int, time_ms: int) -> None:
    """Fill in the fields that every change has."""
    change.event, change.slot, change.time_ms = event, slot, time_ms
    change.utc_offset_min = tracker.utc_offset_min if tracker.has_offset else np.nan
    known, copy = tracker.device, change.device
    copy.cadence_ms, copy.stride_ms = known.cadence_ms, known.stride_ms
    copy.spacing_m, copy.noise_m = known.spacing_m, known.noise_m
