"""From fixes to stays, one fix at a time, in a tracker of constant size.

A tracker follows two clusters of fixes. `here` is where the user is taken to be, and becomes a
stay once it has lasted the dwell. `away` gathers the fixes that fall outside it. One fix back
inside wipes `away`, so jitter changes nothing; if none comes, `away` takes over as `here`.
"""

from typing import NamedTuple

import numpy as np

from roamcast.models.geo.grid import PLACE_M, cell_of, centre_of, distance_m, shrink_at, wrap
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.units import MINUTE_MS

LEAVE_MS = 2 * MINUTE_MS  # fixes outside for this long are a departure, not a burst of noise
WAKE_M = 500.0  # a receiver can be this far down the road before its first fix
SILENT_CADENCES = 3  # a gap this many times the usual one is a silence
SLOWEST_CADENCE_MS = 30 * MINUTE_MS
BEST_ACCURACY_M = 20.0  # no fix weighs more than one this good, nor does one that does not say
SLOT_MS = 15 * MINUTE_MS  # the paper's sampling period

CLUSTER = np.dtype(
    [
        ("lat", "f8"),
        ("lon", "f8"),
        ("since_ms", "i8"),
        ("weight", "f4"),
        ("shrink", "f4"),  # at its first fix, so that the others need no cosine
    ]
)
TRACKER = np.dtype(
    [
        ("time_ms", "i8"),  # of the last accepted event; 0 before the first
        ("lat", "f8"),
        ("lon", "f8"),
        ("here", CLUSTER),
        ("away", CLUSTER),
        ("inside_ms", "i8"),  # when the user was last known to be `here`
        ("outside_ms", "i8"),  # when the current run of fixes outside began
        ("heard_s", "u4"),  # when the last event was received, accepted or not
        ("events", "u4"),  # how many were accepted
        ("cadence_ms", "i4"),  # the usual gap between fixes
        ("outside", "u1"),  # the length of that run: 0, 1, or 2 for more
        ("staying", "?"),
        ("doubts", "u1"),  # fixes in a row that were not believed
        ("probation", "u1"),  # events to go before a leap in time is believed
    ]
)

# What an event did to its user. They take effect in this order.
RESTARTED, UNDONE, CONFIRMED, PROVISIONAL, DEPARTED, ARRIVED = 1, 2, 4, 8, 16, 32
CHANGE = np.dtype(
    [
        ("event", "i8"),
        ("flags", "i8"),
        ("left_ms", "i8"),  # if DEPARTED
        ("since_ms", "i8"),  # this and the rest, if ARRIVED
        ("lat", "f8"),
        ("lon", "f8"),
    ]
)


class Rules(NamedTuple):
    """What counts as a visit."""

    cells: bool
    radius_m: float
    dwell_ms: int


class Fix(NamedTuple):
    time_ms: int
    lat: float
    lon: float
    accuracy_m: float  # 0 if unknown


@jit_inline
def follow_stays(tracker: Row, fix: Fix, rules: Rules, change: Row) -> None:
    """Take a fix into account, and note in `change` any stay that it ends or begins."""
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
    """The paper's rule: take the first fix in each 15 minutes; a change of cell is a visit."""
    here = tracker.here
    if here.weight and fix.time_ms // SLOT_MS == tracker.time_ms // SLOT_MS:
        return
    lat, lon = centre_of(cell_of(fix.lat, fix.lon, PLACE_M), PLACE_M)
    if not here.weight or lat != here.lat or lon != here.lon:
        here.lat, here.lon, here.weight = lat, lon, 1.0
        announce(change, fix.time_ms, lat, lon)


@jit_inline
def end_stay(tracker: Row, change: Row) -> None:
    """Let go of `here`, which is a departure if the user was staying."""
    if tracker.staying:
        change.flags |= DEPARTED
        change.left_ms = tracker.inside_ms
    tracker.here.weight, tracker.outside, tracker.staying = 0.0, 0, False


@jit_inline
def hold_stay(tracker: Row, fix: Fix) -> None:
    """Take up a stay that an event has declared, so that fixes inside it do not find it again."""
    _start(tracker.here, fix)
    tracker.inside_ms, tracker.staying = fix.time_ms, True


@jit_inline
def set_aside(tracker: Row, fix: Fix) -> None:
    """Keep a second fix that contradicts the first, until a third says which was right."""
    _start(tracker.away, fix)


@jit_inline
def start_from_aside(tracker: Row) -> None:
    away = tracker.away
    _take_up_away(tracker, away.since_ms)
    tracker.time_ms, tracker.lat, tracker.lon = away.since_ms, away.lat, away.lon


@jit_inline
def announce(change: Row, since_ms: int, lat: float, lon: float) -> None:
    change.flags |= ARRIVED
    change.since_ms, change.lat, change.lon = since_ms, lat, lon


@jit_inline
def step_m(tracker: Row, fix: Fix) -> float:
    """How far a fix is from the last event."""
    shrink = tracker.here.shrink if tracker.here.weight else shrink_at(fix.lat)
    return distance_m(tracker.lat, tracker.lon, fix.lat, fix.lon, shrink)


@jit_inline
def metres_to(cluster: Row, fix: Fix) -> float:
    return distance_m(cluster.lat, cluster.lon, fix.lat, fix.lon, cluster.shrink)


@jit_inline
def _wake(tracker: Row, fix: Fix, rules: Rules, change: Row) -> None:
    """A silence that ends near where it began was spent there."""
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
            # So young a cluster trails along the road in. The van is at the end of it.
            here.lat, here.lon = tracker.lat, tracker.lon
        _arrive(tracker, change)
    tracker.inside_ms = fix.time_ms


@jit_inline
def _began_with_jitter(tracker: Row, from_here_m: float, from_last_m: float, rules: Rules) -> bool:
    """Whether a silence was spent `here`, although the fixes just before it were outside."""
    lone = tracker.outside == 1
    if from_here_m <= rules.radius_m:
        return bool(lone or tracker.staying)
    if from_here_m > WAKE_M or from_last_m <= rules.radius_m:
        return False
    return bool(lone and (tracker.staying or from_last_m > WAKE_M))


@jit_inline
def _arrive(tracker: Row, change: Row) -> None:
    tracker.staying = True
    announce(change, tracker.here.since_ms, tracker.here.lat, tracker.here.lon)


@jit_inline
def _move_on(tracker: Row, time_ms: int, change: Row) -> None:
    end_stay(tracker, change)
    _take_up_away(tracker, time_ms)


@jit_inline
def _take_up_away(tracker: Row, time_ms: int) -> None:
    here, away = tracker.here, tracker.away
    here.lat, here.lon, here.since_ms = away.lat, away.lon, away.since_ms
    here.weight, here.shrink = away.weight, away.shrink
    tracker.inside_ms = time_ms


@jit_inline
def _holds(cluster: Row, fix: Fix, rules: Rules) -> bool:
    return metres_to(cluster, fix) <= rules.radius_m + fix.accuracy_m


@jit_inline
def _weight(fix: Fix) -> float:
    return 1.0 / max(fix.accuracy_m, BEST_ACCURACY_M) ** 2


@jit_inline
def _start(cluster: Row, fix: Fix) -> None:
    cluster.lat, cluster.lon, cluster.since_ms = fix.lat, fix.lon, fix.time_ms
    cluster.weight, cluster.shrink = _weight(fix), shrink_at(fix.lat)


@jit_inline
def _absorb(cluster: Row, fix: Fix) -> None:
    cluster.weight += _weight(fix)
    share = _weight(fix) / cluster.weight
    cluster.lat += share * (fix.lat - cluster.lat)
    cluster.lon = wrap(cluster.lon + share * wrap(fix.lon - cluster.lon))
