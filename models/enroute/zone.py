"""The options of the zone network: squares ahead, in which a trip to a new place might end.

They come from the user's own path alone. `trip.py` explains the words that the definitions of the
features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import SLOWLY, closeness, length_m, share
from roamcast.models.enroute.trip import TRIP_FEATURES, Trip, set_trip_features
from roamcast.models.jit import jit_inner
from roamcast.models.tables import Array

AHEAD_SIDES = (0.2, 0.4, 0.7, 1.2, 2.0, 3.2)  # How far ahead the squares' centres are.
ZONE_FEATURES = feature_dtype(
    sides="How far ahead the centre is, in eighths of a side.",
    ahead="How far ahead the centre is, in units of 100 m.",
    reach="Time to the centre at the speed since the last waypoint, in units of 30 s.",
    further="How far ahead the centre is, in sixteenths of the distance from the origin.",
    explored="Per cent of the user's explorations that ended around the centre (one side).",
    **TRIP_FEATURES,
)


@jit_inner
def options(trip: Trip, side_m: int) -> tuple[Array, Array]:
    """Return each square's centre, in metres east and north of here, and its `ZONE_FEATURES`."""
    centres = np.zeros((len(AHEAD_SIDES), 2), np.float32)
    described = np.zeros(len(AHEAD_SIDES), ZONE_FEATURES)
    # Streets turn, so the direction from the origin counts too.
    gone_m = length_m(trip.path[0, 0], trip.path[0, 1]) + 1
    east = trip.heading_east - 0.5 * trip.path[0, 0] / gone_m
    north = trip.heading_north - 0.5 * trip.path[0, 1] / gone_m
    norm = length_m(east, north) + 1e-6
    for i, sides in enumerate(AHEAD_SIDES):
        option, ahead_m = described[i], sides * side_m
        centres[i, 0], centres[i, 1] = east * ahead_m / norm, north * ahead_m / norm
        option.sides, option.ahead = 8 * sides, ahead_m / 100
        option.reach, option.further = ahead_m / (trip.speed_m_s + 0.5) / 30, 16 * ahead_m / gone_m
        set_trip_features(option, trip)
    explorations = 0.0
    for earlier in trip.past:
        row, weight = earlier.place, SLOWLY[earlier.age]
        if earlier.explored and row >= 0:
            explorations += weight
            for i in range(len(centres)):
                off = trip.places[row, 0] - centres[i, 0], trip.places[row, 1] - centres[i, 1]
                described[i].explored += weight * closeness(*off, float(side_m))
    for option in described:
        option.explored = share(option.explored, explorations)
    return centres, described
