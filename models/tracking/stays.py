"""Finds stays in a user's fixes, one fix at a time, with a tracker of constant size.

A tracker follows two clusters of fixes. `here` is where the user is taken to be, and becomes a
stay once it has lasted the dwell time. `away` gathers the fixes that fall outside it. One fix back
inside discards `away`, so jitter changes nothing. If none comes, `away` takes over as `here`.

A silence is spent where it began, apart from the time that the way to the next fix needs. While it
lasts, a timer presumes a stay, which the next fixes confirm or retract.
"""

from roamcast.models.geo.grid import PLACE_M, cell_of, centre_of, distance_m, shrink_at, wrap
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.tracking import device
from roamcast.models.tracking.tracker import (
    ARRIVED,
    CONFIRMED,
    DEPARTED,
    JUMPED,
    LOST,
    PRESUMED,
    RETRACTED,
    SHARED,
    Fix,
    Rules,
)
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS

LEAVE_MS = 2 * MINUTE_MS  # Fixes outside for this long are a departure, not a burst of noise.
CLEARLY_AWAY = 2.0  # A fix that is this many times the reach from a stay is not jitter.
# A timer allows this much beyond the dwell time for the way to the next fix.
GRACE_MS = 2 * MINUTE_MS
MAX_SILENCE_MS = 7 * DAY_MS  # A longer silence is not counted as time at a place.
PARKED_M = 2000.0  # If it ends this near to a presumed stay, that stay is kept all the same.
NEW_DEVICE_EVENTS = 100
STRAY_M = 1000.0  # A fix that is further than this from `here` has strayed.
STRAY_MS = 2 * HOUR_MS  # Strays to one spot count as a series if they come within this time.
SHARED_STRAYS = 5  # A series this long suggests a second device.
# A fix that is more accurate than this, or gives no accuracy, is weighted as if it had this one.
BEST_ACCURACY_M = 20.0
SLOT_MS = 15 * MINUTE_MS  # The sampling period of Amichi et al. (2021), for `--visits cells`.


@jit_inline
def follow_stays(tracker: Row, fix: Fix, step_m: float, rules: Rules, change: Row) -> None:
    """Update a tracker with a fix, and note in `change` any stay that the fix ends or begins.

    `step_m` is the distance from the user's latest event.
    """
    here, away = tracker.here, tracker.away
    if not here.weight:
        start_here(tracker, fix)
        return

    gap_ms, from_here_m = fix.time_ms - tracker.time_ms, metres_to(here, fix)
    reach_m = device.reach_m(tracker.device, fix, rules)
    device.learn_step(tracker.device, gap_ms, step_m, step_m <= reach_m)
    if tracker.staying and from_here_m <= reach_m * _noise_range(tracker, fix, gap_ms):
        device.learn_noise(tracker.device, from_here_m, step_m, tracker.events)
    if from_here_m <= reach_m:
        _absorb(here, fix)
        tracker.inside_ms, tracker.outside = fix.time_ms, 0
    elif fix.area and fix.area == here.area:
        tracker.inside_ms, tracker.outside = fix.time_ms, 0
    else:
        if not tracker.outside:
            tracker.outside_ms = fix.time_ms
            if from_here_m > STRAY_M:
                note_stray(tracker, fix, change)
        if tracker.outside and _holds(tracker, away, fix, rules):
            _absorb(away, fix)
        else:
            _start(away, fix)
        tracker.outside = min(tracker.outside + 1, 2)
        # Where fixes are far apart, waiting for a second one outside would take too long.
        has_left = (
            gap_ms >= LEAVE_MS
            and is_at_a_stay(tracker)
            and from_here_m > CLEARLY_AWAY * reach_m
            and not (from_here_m > STRAY_M and tracker.strays > 1)
        )
        if has_left or fix.time_ms - tracker.outside_ms >= LEAVE_MS:
            _move_on(tracker, fix.time_ms, change)
    _arrive_if_dwelt(tracker, rules, change)


@jit_inline
def end_silence(tracker: Row, fix: Fix, rules: Rules, change: Row) -> None:
    """Credit the silence that a fix ends to the cluster in which it was spent."""
    here = tracker.here
    if fix.time_ms - tracker.time_ms > MAX_SILENCE_MS:
        if tracker.presumed and tracker.events > 1 and metres_to(here, fix) < PARKED_M:
            tracker.inside_ms = here.since_ms + rules.dwell_ms  # The user did stop there.
            _arrive_if_dwelt(tracker, rules, change)
        end_stay(tracker, change)
        if change.flags & DEPARTED:
            change.flags ^= DEPARTED | LOST
        return
    is_here = _holds(tracker, here, fix, rules)
    if tracker.outside and not is_here and _holds(tracker, tracker.away, fix, rules):
        _move_on(tracker, tracker.time_ms, change)
    if not (is_here and is_at_a_stay(tracker)):
        _settle(tracker, rules, change)
    tracker.outside = 0
    way_m = 0.0 if _holds(tracker, here, fix, rules) else metres_to(here, fix)
    tracker.inside_ms = max(tracker.inside_ms, fix.time_ms - device.journey_ms(way_m))
    _arrive_if_dwelt(tracker, rules, change)


@jit_inline
def due_ms(tracker: Row, rules: Rules) -> int:
    """Return when a stay is to be presumed if no fix has come, or 0 if there is none to presume."""
    if is_at_a_stay(tracker) and (not tracker.outside or _is_jitter(tracker, rules)):
        return 0
    return int(tracker.time_ms + wait_ms(tracker, rules)) if tracker.here.weight else 0


@jit_inline
def wait_ms(tracker: Row, rules: Rules) -> int:
    """Return how long a timer waits for the user's next fix."""
    return max(rules.dwell_ms + GRACE_MS, device.silence_ms(tracker.device, rules))


@jit_inline
def presume(tracker: Row, rules: Rules, change: Row) -> None:
    """Presume that the user has stopped where they fell silent."""
    _settle(tracker, rules, change)
    tracker.presumed = True
    _announce_here(tracker, PRESUMED, change)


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
    """Discard the cluster `here`, and note in `change` if it was a stay or was presumed one."""
    if is_at_a_stay(tracker):
        change.flags |= DEPARTED if tracker.staying else RETRACTED
        change.left_ms = tracker.inside_ms
    tracker.here.weight, tracker.outside = 0.0, 0
    tracker.staying = tracker.presumed = False


@jit_inline
def start_here(tracker: Row, fix: Fix) -> None:
    """Make `here` a cluster of this one fix."""
    _start(tracker.here, fix)
    tracker.inside_ms = fix.time_ms


@jit_inline
def note_stray(tracker: Row, fix: Fix, change: Row) -> None:
    """Keep the first fix of a run far from `here`, and count how often such runs go there."""
    stray = tracker.stray
    is_again = fix.time_ms - stray.time_ms < STRAY_MS and metres_between(stray, fix) < STRAY_M / 2
    tracker.strays = min(tracker.strays + 1, SHARED_STRAYS + 1) if is_again else 1
    stray.time_ms, stray.lat, stray.lon = fix.time_ms, fix.lat, fix.lon
    if tracker.strays == SHARED_STRAYS:
        change.flags |= SHARED


@jit_inline
def announce(change: Row, since_ms: int, lat: float, lon: float) -> None:
    """Note in `change` that an event is itself a visit, at this time and position."""
    change.flags |= ARRIVED
    change.since_ms, change.lat, change.lon = since_ms, lat, lon


@jit_inline
def metres_from_latest(tracker: Row, fix: Fix) -> float:
    """Return the distance from the user's latest event to a fix."""
    shrink = tracker.here.shrink if tracker.here.weight else shrink_at(fix.lat)
    return distance_m(tracker.lat, tracker.lon, fix.lat, fix.lon, shrink)


@jit_inline
def metres_to(cluster: Row, fix: Fix) -> float:
    """Return the distance from a cluster's centre to a fix."""
    return distance_m(cluster.lat, cluster.lon, fix.lat, fix.lon, cluster.shrink)


@jit_inline
def metres_between(one: Row, other: Row) -> float:
    """Return the distance between any two things that have a `lat` and a `lon`."""
    return distance_m(one.lat, one.lon, other.lat, other.lon, shrink_at(one.lat))


@jit_inline
def is_at_a_stay(tracker: Row) -> bool:
    """Tell whether `here` is a stay, or is presumed to be one."""
    return bool(tracker.staying or tracker.presumed)


@jit_inline
def _noise_range(tracker: Row, fix: Fix, gap_ms: int) -> float:
    """Return how many times the reach from a stay a fix may be, and still count as its noise.

    A new device that states no accuracy may be far noisier than the radius allows for.
    """
    is_unknown = tracker.events < NEW_DEVICE_EVENTS and not fix.accuracy_m
    is_routine = not tracker.outside and gap_ms < 2 * tracker.device.cadence_ms
    return CLEARLY_AWAY if is_unknown and is_routine else 1.0


@jit_inline
def _is_jitter(tracker: Row, rules: Rules) -> bool:
    """Tell whether the user is still in `here`, if the fixes outside it are the last to come."""
    here, away, is_lone = tracker.here, tracker.away, tracker.outside == 1
    apart_m = distance_m(here.lat, here.lon, away.lat, away.lon, here.shrink)
    if is_at_a_stay(tracker):
        return bool(is_lone or apart_m <= CLEARLY_AWAY * rules.radius_m)
    # The user had stopped, and one fix then jumped further than this device goes between two.
    has_stopped = tracker.inside_ms - here.since_ms >= LEAVE_MS
    has_jumped = apart_m > rules.radius_m + 3 * tracker.device.spacing_m
    return bool(is_lone and has_stopped and has_jumped)


@jit_inline
def _settle(tracker: Row, rules: Rules, change: Row) -> None:
    """Make `here` the spot at which the user fell silent."""
    here = tracker.here
    if tracker.outside and not _is_jitter(tracker, rules):
        _move_on(tracker, tracker.time_ms, change)
    is_young = tracker.inside_ms == tracker.time_ms < here.since_ms + rules.dwell_ms // 2
    if is_young and not is_at_a_stay(tracker):
        # Such a cluster is strung along the approach, so the user is at its last fix.
        here.lat, here.lon = tracker.lat, tracker.lon


@jit_inline
def _arrive_if_dwelt(tracker: Row, rules: Rules, change: Row) -> None:
    """Make the cluster `here` a stay if it has lasted the dwell time, and note that in `change`."""
    if not tracker.staying and tracker.inside_ms - tracker.here.since_ms >= rules.dwell_ms:
        _announce_here(tracker, CONFIRMED if tracker.presumed else ARRIVED, change)
        tracker.staying, tracker.presumed = True, False


@jit_inline
def _announce_here(tracker: Row, flag: int, change: Row) -> None:
    here = tracker.here
    change.flags |= flag | (JUMPED if tracker.stray.time_ms == here.since_ms else 0)
    change.since_ms, change.lat, change.lon = here.since_ms, here.lat, here.lon
    change.error_m = device.error_m(tracker.device)


@jit_inline
def _move_on(tracker: Row, time_ms: int, change: Row) -> None:
    """End any stay in `here`, and make `away` the cluster that the user was in at `time_ms`."""
    end_stay(tracker, change)
    here, away = tracker.here, tracker.away
    here.lat, here.lon, here.since_ms = away.lat, away.lon, away.since_ms
    here.weight, here.shrink, here.area = away.weight, away.shrink, away.area
    tracker.inside_ms = time_ms


@jit_inline
def _holds(tracker: Row, cluster: Row, fix: Fix, rules: Rules) -> bool:
    """Tell whether a fix is within reach of a cluster's centre, or in the same named area."""
    is_near = metres_to(cluster, fix) <= device.reach_m(tracker.device, fix, rules)
    return is_near or bool(fix.area and fix.area == cluster.area)


@jit_inline
def _weight(fix: Fix) -> float:
    return 1.0 / max(fix.accuracy_m, BEST_ACCURACY_M) ** 2


@jit_inline
def _start(cluster: Row, fix: Fix) -> None:
    """Reset a cluster so that it holds only this fix."""
    cluster.lat, cluster.lon, cluster.since_ms = fix.lat, fix.lon, fix.time_ms
    cluster.weight, cluster.shrink, cluster.area = _weight(fix), shrink_at(fix.lat), fix.area


@jit_inline
def _absorb(cluster: Row, fix: Fix) -> None:
    """Add a fix to a cluster, and move the cluster's centre towards it by the fix's weight."""
    cluster.weight += _weight(fix)
    share = _weight(fix) / cluster.weight
    cluster.lat += share * (fix.lat - cluster.lat)
    cluster.lon = wrap(cluster.lon + share * wrap(fix.lon - cluster.lon))
    if fix.area != cluster.area:
        cluster.area = 0
