"""Finds stays in a user's fixes, one fix at a time, with a tracker of constant size.

A tracker follows two clusters of fixes. `here` is where the user is taken to be, and becomes a
stay once it has lasted the dwell time. `away` gathers the fixes that fall outside it. One fix back
inside discards `away`, so jitter changes nothing. If none comes, `away` takes over as `here`.
"""

from typing import NamedTuple

import numpy as np

from roamcast.models.geo.grid import PLACE_M, cell_of, centre_of, distance_m, shrink_at, wrap
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.units import MINUTE_MS

LEAVE_MS = 2 * MINUTE_MS  # Fixes outside for this long are a departure, not a burst of noise.
WAKE_M = 500.0  # After a silence, a device can travel this far before it gets its first fix.
SILENT_CADENCES = 3  # A silence is a gap of at least the dwell and this many usual gaps.
SLOWEST_CADENCE_MS = 30 * MINUTE_MS  # A longer gap counts as this long towards the usual gap.
# A fix that is more accurate than this, or gives no accuracy, is weighted as if it had this one.
BEST_ACCURACY_M = 20.0
SLOT_MS = 15 * MINUTE_MS  # The sampling period of Amichi et al. (2021), for `--visits cells`.

CLUSTER = np.dtype(
    [
        ("lat", "f8"),  # The weighted centre of the cluster's fixes.
        ("lon", "f8"),
        ("since_ms", "i8"),  # The time of its first fix.
        ("weight", "f4"),  # The sum of its fixes' weights, which is 0 if there is no cluster.
        ("shrink", "f4"),  # `shrink_at` its first fix, kept so that later fixes need no cosine.
    ]
)
TRACKER = np.dtype(
    [
        ("time_ms", "i8"),  # The time of the last accepted event, or 0 before the first.
        ("lat", "f8"),  # The position of that event.
        ("lon", "f8"),
        ("here", CLUSTER),
        ("away", CLUSTER),
        ("inside_ms", "i8"),  # When the user was last known to be in `here`.
        ("outside_ms", "i8"),  # When the current run of fixes outside `here` began.
        ("heard_s", "u4"),  # When the last event was received, whether or not it was accepted.
        ("events", "u4"),  # The number of events that have been accepted.
        ("cadence_ms", "i4"),  # The usual gap between fixes, as a moving average.
        ("outside", "u1"),  # The length of the run of fixes outside: 0, 1, or 2 for two or more.
        ("staying", "?"),  # Whether `here` has become a stay.
        ("doubts", "u1"),  # The number of fixes in a row that were rejected as too fast or a leap.
        ("probation", "u1"),  # The number of events still needed before a leap in time is believed.
    ]
)

# These flags say what an event did to its user, and take effect in this order:
# - RESTARTED: the user's first events were misdated, so their history starts afresh.
# - UNDONE: a leap in time proved false, so the visits since it are discarded.
# - CONFIRMED: a leap is believed, so the visits since it become part of the history.
# - PROVISIONAL: this event follows a leap that is not believed yet.
# - DEPARTED and ARRIVED: the current visit ended, and a new one began.
RESTARTED, UNDONE, CONFIRMED, PROVISIONAL, DEPARTED, ARRIVED = 1, 2, 4, 8, 16, 32
CHANGE = np.dtype(
    [
        ("event", "i8"),  # The index of the event in its batch.
        ("flags", "i8"),  # A combination of the flags above.
        ("left_ms", "i8"),  # When the visit ended, if DEPARTED is set.
        ("since_ms", "i8"),  # When the new visit began, if ARRIVED is set.
        ("lat", "f8"),  # The position of the new visit.
        ("lon", "f8"),
    ]
)


class Rules(NamedTuple):
    """Holds the settings that decide what counts as a visit."""

    cells: bool  # Whether a visit is each change of grid cell, instead of a stay.
    radius_m: float
    dwell_ms: int


class Fix(NamedTuple):
    """One position of a user at one time."""

    time_ms: int
    lat: float
    lon: float
    accuracy_m: float  # The fix's accuracy, or 0 if it is unknown.


@jit_inline
def follow_stays(tracker: Row, fix: Fix, rules: Rules, change: Row) -> None:
    """Update a tracker with a fix, and note in `change` any stay that the fix ends or begins."""
    here, away = tracker.here, tracker.away
    if not here.weight:
        _start(here, fix)
        tracker.inside_ms = fix.time_ms
        return

    gap_ms = fix.time_ms - tracker.time_ms
    if gap_ms >= rules.dwell_ms and gap_ms >= SILENT_CADENCES * tracker.cadence_ms:
        _wake(tracker, fix, rules, change)
    drift_ms = min(gap_ms, SLOWEST_CADENCE_MS) - tracker.cadence_ms
    tracker.cadence_ms += drift_ms // 4 if tracker.cadence_ms else drift_ms

    if _holds(here, fix, rules):
        _absorb(here, fix)
        tracker.inside_ms, tracker.outside = fix.time_ms, 0
    else:
        if not tracker.outside:
            tracker.outside_ms = fix.time_ms
        if tracker.outside and _holds(away, fix, rules):
            _absorb(away, fix)
        else:
            _start(away, fix)
        tracker.outside = min(tracker.outside + 1, 2)
        if fix.time_ms - tracker.outside_ms >= LEAVE_MS:
            _move_on(tracker, fix.time_ms, change)

    if not tracker.staying and tracker.inside_ms - here.since_ms >= rules.dwell_ms:
        _arrive(tracker, change)


@jit_inline
def follow_cells(tracker: Row, fix: Fix, change: Row) -> None:
    """Update a tracker by the rule of Amichi et al. (2021), and note any visit in `change`.

    Only the first fix in each quarter of an hour counts. It begins a visit if its cell differs
    from that of the last fix that counted.
    """
    here = tracker.here
    if here.weight and fix.time_ms // SLOT_MS == tracker.time_ms // SLOT_MS:
        return
    lat, lon = centre_of(cell_of(fix.lat, fix.lon, PLACE_M), PLACE_M)
    if not here.weight or lat != here.lat or lon != here.lon:
        here.lat, here.lon, here.weight = lat, lon, 1.0
        announce(change, fix.time_ms, lat, lon)


@jit_inline
def end_stay(tracker: Row, change: Row) -> None:
    """Discard the cluster `here`, and note a departure in `change` if it was a stay."""
    if tracker.staying:
        change.flags |= DEPARTED
        change.left_ms = tracker.inside_ms
    tracker.here.weight, tracker.outside, tracker.staying = 0.0, 0, False


@jit_inline
def hold_stay(tracker: Row, fix: Fix) -> None:
    """Begin a stay that an event has declared, so that fixes inside it do not find it again."""
    _start(tracker.here, fix)
    tracker.inside_ms, tracker.staying = fix.time_ms, True


@jit_inline
def set_aside(tracker: Row, fix: Fix) -> None:
    """Keep a second fix that contradicts the first, until a third shows which was right."""
    _start(tracker.away, fix)


@jit_inline
def start_from_aside(tracker: Row) -> None:
    """Replace the user's first fix with the one that `set_aside` kept."""
    away = tracker.away
    _take_up_away(tracker, away.since_ms)
    tracker.time_ms, tracker.lat, tracker.lon = away.since_ms, away.lat, away.lon


@jit_inline
def announce(change: Row, since_ms: int, lat: float, lon: float) -> None:
    """Note in `change` that a visit began at this time and position."""
    change.flags |= ARRIVED
    change.since_ms, change.lat, change.lon = since_ms, lat, lon


@jit_inline
def step_m(tracker: Row, fix: Fix) -> float:
    """Return the distance from the user's last accepted event to a fix."""
    shrink = tracker.here.shrink if tracker.here.weight else shrink_at(fix.lat)
    return distance_m(tracker.lat, tracker.lon, fix.lat, fix.lon, shrink)


@jit_inline
def metres_to(cluster: Row, fix: Fix) -> float:
    """Return the distance from a cluster's centre to a fix."""
    return distance_m(cluster.lat, cluster.lon, fix.lat, fix.lon, cluster.shrink)


@jit_inline
def _wake(tracker: Row, fix: Fix, rules: Rules, change: Row) -> None:
    """Handle the first fix after a silence, which was a stay if it ends near where it began."""
    here = tracker.here
    from_last_m = step_m(tracker, fix)
    if tracker.outside and _began_with_jitter(tracker, metres_to(here, fix), from_last_m, rules):
        tracker.outside = 0
    elif from_last_m > WAKE_M:
        return
    elif tracker.outside:
        _move_on(tracker, tracker.time_ms, change)
    if not tracker.staying:
        if tracker.inside_ms == tracker.time_ms < here.since_ms + LEAVE_MS:
            # Such a young cluster is strung along the approach, so the user is at its last fix.
            here.lat, here.lon = tracker.lat, tracker.lon
        _arrive(tracker, change)
    tracker.inside_ms = fix.time_ms


@jit_inline
def _began_with_jitter(tracker: Row, from_here_m: float, from_last_m: float, rules: Rules) -> bool:
    """Tell whether a silence was spent in `here`, although the fixes before it were outside."""
    lone = tracker.outside == 1
    if from_here_m <= rules.radius_m:
        return bool(lone or tracker.staying)
    if from_here_m > WAKE_M or from_last_m <= rules.radius_m:
        return False
    return bool(lone and (tracker.staying or from_last_m > WAKE_M))


@jit_inline
def _arrive(tracker: Row, change: Row) -> None:
    """Make the cluster `here` a stay, and note the arrival in `change`."""
    tracker.staying = True
    announce(change, tracker.here.since_ms, tracker.here.lat, tracker.here.lon)


@jit_inline
def _move_on(tracker: Row, time_ms: int, change: Row) -> None:
    """End any stay in `here`, and make `away` the cluster that the user is in."""
    end_stay(tracker, change)
    _take_up_away(tracker, time_ms)


@jit_inline
def _take_up_away(tracker: Row, time_ms: int) -> None:
    """Copy `away` into `here`, where the user was last known to be at `time_ms`."""
    here, away = tracker.here, tracker.away
    here.lat, here.lon, here.since_ms = away.lat, away.lon, away.since_ms
    here.weight, here.shrink = away.weight, away.shrink
    tracker.inside_ms = time_ms


@jit_inline
def _holds(cluster: Row, fix: Fix, rules: Rules) -> bool:
    """Tell whether a fix is within the radius of a cluster, allowing for the fix's accuracy."""
    return metres_to(cluster, fix) <= rules.radius_m + fix.accuracy_m


@jit_inline
def _weight(fix: Fix) -> float:
    return 1.0 / max(fix.accuracy_m, BEST_ACCURACY_M) ** 2


@jit_inline
def _start(cluster: Row, fix: Fix) -> None:
    """Reset a cluster so that it holds only this fix."""
    cluster.lat, cluster.lon, cluster.since_ms = fix.lat, fix.lon, fix.time_ms
    cluster.weight, cluster.shrink = _weight(fix), shrink_at(fix.lat)


@jit_inline
def _absorb(cluster: Row, fix: Fix) -> None:
    """Add a fix to a cluster, and move the cluster's centre towards it by the fix's weight."""
    cluster.weight += _weight(fix)
    share = _weight(fix) / cluster.weight
    cluster.lat += share * (fix.lat - cluster.lat)
    cluster.lon = wrap(cluster.lon + share * wrap(fix.lon - cluster.lon))
