"""Learns how each user's device reports, so that no option has to say it.

- Its *cadence* is the usual time between its fixes while it is still. It stays 0 for a device that
  reports only while it moves.
- Its *stride* is the usual time between two fixes that differ. A position that is repeated after
  longer than that is a heartbeat, and not a new measurement.
- Its *spacing* is how far it goes between two fixes when it goes slowly. A stay may be that far
  from the last fix before it.
- Its *noise* is how far its fixes scatter during a stay.
"""

import math

from roamcast.models.jit import jit_inline
from roamcast.models.tables import Row
from roamcast.models.tracking.tracker import Fix, Rules
from roamcast.models.units import MINUTE_MS

SLOWEST_CADENCE_MS = 35 * MINUTE_MS  # A device that is slower than this counts as silent.
SILENT_CADENCES = 2.5  # One missed fix is no silence, and two are.
# A position that is repeated after this many strides is a heartbeat, or after this long if the
# device has not moved yet.
HEARTBEAT_STRIDES, HEARTBEAT_MS = 1.5, 10 * MINUTE_MS
NOISE_REACH = 3.3  # About one fix in a thousand lies beyond this many times the noise.
MAX_REACH_M = 500.0
MIN_ERROR_M, MAX_ERROR_M = 15.0, 600.0  # The bounds on how far off a stay is taken to be.
TOWN_SPEED_M_PER_MS = 0.004  # The speed of a short journey from door to door, as the crow flies.


@jit_inline
def learn_step(device: Row, gap_ms: int, step_m: float, is_still: bool) -> None:
    """Learn the cadence, stride and spacing from the time and distance between two fixes."""
    if gap_ms < device.cadence_ms or (is_still and gap_ms <= SLOWEST_CADENCE_MS):
        device.cadence_ms += (gap_ms - device.cadence_ms) * (0.25 if device.cadence_ms else 1.0)
    if step_m:
        stride_ms = device.stride_ms or gap_ms
        device.stride_ms = stride_ms + min(gap_ms - stride_ms, stride_ms) / 4
    if step_m or gap_ms < (HEARTBEAT_STRIDES * device.stride_ms or HEARTBEAT_MS):
        spacing_m = device.spacing_m
        if not spacing_m:
            device.spacing_m = min(max(step_m, 1.0), MAX_ERROR_M)
        elif step_m < spacing_m:
            device.spacing_m += (max(step_m, 1.0) - spacing_m) / 4
        else:  # It rises slowly, so that one journey does not blur the stay at its end.
            device.spacing_m += min(step_m - spacing_m, spacing_m + 50) / 16


@jit_inline
def learn_noise(device: Row, from_centre_m: float, step_m: float, events: int) -> None:
    """Learn the noise from a fix of a stay. A stroll has short steps, and so is not noise."""
    device.noise_m += (min(from_centre_m, step_m) - device.noise_m) / min(events, 8)


@jit_inline
def reach_m(device: Row, fix: Fix, rules: Rules) -> float:
    """Return how far from a cluster's centre a fix may be, and still belong to it."""
    return max(rules.radius_m + fix.accuracy_m, min(NOISE_REACH * device.noise_m, MAX_REACH_M))


@jit_inline
def error_m(device: Row) -> float:
    """Return how far a stay may be from where the device's fixes put it."""
    return min(max(device.spacing_m, MIN_ERROR_M), MAX_ERROR_M)


@jit_inline
def silence_ms(device: Row, rules: Rules) -> int:
    """Return the shortest time without a fix that is a silence of this device."""
    return max(rules.dwell_ms, int(SILENT_CADENCES * device.cadence_ms))


@jit_inline
def journey_ms(distance_m: float) -> int:
    """Return how long a journey takes at a modest pace.

    Long journeys are made by faster means: this allows 42 minutes for 10 km, two and a half hours
    for 100 km, and eight hours for 1,000 km.
    """
    return int(min(distance_m / TOWN_SPEED_M_PER_MS, 15 * MINUTE_MS * math.sqrt(distance_m / 1000)))
