"""The per-event loop: refuse what cannot be used, keep each user's clock, and find visits."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from roamcast.models import stays
from roamcast.models.arrays import Array, Record, compiled, inlined
from roamcast.models.stays import CHANGE, CONFIRMED, PROVISIONAL, UNDONE, Fix, Rules
from roamcast.models.units import DAY_MS, MINUTE_MS

CLOCK_SKEW_MS = 10 * MINUTE_MS  # how far past its receipt an event may be dated
LEAP_MS = 30 * DAY_MS  # a longer step forward may be a bad clock...
PROBATION_EVENTS = 5  # ...until this many events have followed it
STRAGGLE_MS = DAY_MS  # an event further back than this disproves the leap
TOP_SPEED_M_PER_MS = 0.35  # faster than an airliner with the wind behind it
SPIKE_M = 1000.0  # a shorter jump is left to the stay rule, however quick
DOUBTS = 2  # after this many refusals in a row, it was the earlier position that was wrong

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


@compiled
def _track(
    events: Columns, slots: Array, trackers: Array, rules: Rules, reasons: Array, changes: Array
) -> int:
    users, times_ms, lats, lons, accuracies_m, received_ms, untils_ms, named = events
    n = 0
    for i in range(len(users)):
        accuracy_m = accuracies_m[i] if accuracies_m[i] > 0 else 0.0
        fix = Fix(times_ms[i], lats[i], lons[i], accuracy_m)
        is_visit = named[i] or untils_ms[i] != 0
        slot = slots[users[i]]
        tracker, before = trackers[slot, NOW], trackers[slot, BEFORE_LEAP]
        undoes = tracker.probation and before.time_ms < fix.time_ms < tracker.time_ms - STRAGGLE_MS

        reason = _screen(fix, untils_ms[i], received_ms[i])
        if reason == Reason.NONE:
            reason = _admit(before if undoes else tracker, fix, is_visit, rules)
        if reason != Reason.NONE:
            reasons[i] = reason.value
            continue

        change = changes[n]
        change.event = i
        if undoes:
            trackers[slot, NOW] = before
            change.flags = UNDONE
        if tracker.time_ms and fix.time_ms - tracker.time_ms > LEAP_MS:
            if tracker.probation:
                change.flags |= CONFIRMED
            tracker.probation = 0
            trackers[slot, BEFORE_LEAP] = tracker
            tracker.probation = PROBATION_EVENTS
        elif tracker.probation and not _repeats(tracker, fix):
            tracker.probation -= 1
            if not tracker.probation:
                change.flags |= CONFIRMED

        if is_visit:
            stays.end_stay(tracker, change)
            stays.announce(change, fix.time_ms, fix.lat, fix.lon)
            if untils_ms[i] and not rules.cells:
                stays.hold_stay(tracker, fix)
        elif rules.cells:
            stays.follow_cells(tracker, fix, change)
        else:
            stays.follow_stays(tracker, fix, rules, change)
        tracker.time_ms, tracker.lat, tracker.lon = fix.time_ms, fix.lat, fix.lon
        tracker.doubts = 0

        if change.flags:
            if tracker.probation:
                change.flags |= PROVISIONAL
            n += 1
    return n


@inlined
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


@inlined
def _repeats(tracker: Record, fix: Fix) -> bool:
    return bool(
        fix.time_ms == tracker.time_ms and fix.lat == tracker.lat and fix.lon == tracker.lon
    )


@inlined
def _admit(tracker: Record, fix: Fix, is_visit: bool, rules: Rules) -> Reason:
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
    too_fast = stays.step_m(tracker, fix) > SPIKE_M + TOP_SPEED_M_PER_MS * gap_ms
    if too_fast and tracker.doubts < DOUBTS:
        tracker.doubts += 1
        return Reason.TOO_FAST
    return Reason.NONE
