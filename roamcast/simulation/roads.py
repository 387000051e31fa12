"""This module routes trips over the simulated city's grid of main roads, and times them.

Its choices come from hashes and not from a random generator, so a trip has the same route whenever
it is asked for.
"""

import math
from itertools import pairwise
from typing import NamedTuple
from zlib import crc32

HOUR_S, DAY_S = 3600, 86_400
BLOCK_M = 800  # Main roads run north and east, this far apart.
WALK_M, WALKING_M_S = 1200, 1.4  # A shorter trip is walked, on side streets.
DETOUR_CHANCE = 0.08
RUSH_HOURS, RUSH_WIDTH_H = (8.25, 17.5), 0.75
RUSH_DELAY = 0.6  # At the peak of a rush hour, a trip takes this much longer.
SPREAD = 0.1  # Luck makes a trip up to this much longer or shorter.

type Corner = tuple[float, float]  # Metres east and north of the city's centre.


class Spot(NamedTuple):
    """A venue or a home, with its position in metres from the centre of the city."""

    name: str
    category: str
    east_m: float
    north_m: float


def route(origin: Spot, target: Spot, leave_s: float) -> list[Corner]:
    """Return the corners of a trip, from one end to the other.

    A ride goes to the nearest junction, and along three main roads to the junction that is nearest
    to the target. The middle road is always the same between two places, except on a detour.
    """
    start, end = (origin.east_m, origin.north_m), (target.east_m, target.north_m)
    if _is_walked(origin, target):
        return [start, (target.east_m, origin.north_m), end]
    (west, south), (east, north) = ([round(m / BLOCK_M) for m in xy] for xy in (start, end))
    middle = round(west + (east - west) * _chance(origin.name, target.name))
    if _chance(origin.name, leave_s, "detour") < DETOUR_CHANCE:
        middle = max(west, east) + 1
    junctions = (west, south), (middle, south), (middle, north), (east, north)
    return [start, *((BLOCK_M * x, BLOCK_M * y) for x, y in junctions), end]


def duration_s(origin: Spot, target: Spot, leave_s: float, speed_m_s: float) -> float:
    """Return how long a trip takes someone who rides at this speed when the roads are clear."""
    way_m = sum(math.dist(*leg) for leg in pairwise(route(origin, target, leave_s)))
    if _is_walked(origin, target):
        return 30 + way_m / WALKING_M_S
    day, time_s = divmod(leave_s, DAY_S)
    peaks = (math.exp(-0.5 * ((time_s / HOUR_S - h) / RUSH_WIDTH_H) ** 2) for h in RUSH_HOURS)
    rush = RUSH_DELAY * sum(peaks) * (day % 7 < 5)
    luck = SPREAD * (2 * _chance(origin.name, leave_s, "luck") - 1)
    return 30 + way_m / speed_m_s * (1 + rush) * (1 + luck)


def _is_walked(origin: Spot, target: Spot) -> bool:
    return abs(target.east_m - origin.east_m) + abs(target.north_m - origin.north_m) < WALK_M


def _chance(*facts: object) -> float:
    """Return a number from 0 to 1 that looks random, and depends only on the facts."""
    # A checksum is linear, so alike facts would give related numbers without the product.
    return crc32(" ".join(map(str, facts)).encode()) ** 2 % 1_000_003 / 1_000_003
