"""Telling from a user's visits where they live, and at which places they are only a guest.

The crowd counts these roles to decide which places may be shown to strangers. A doubt always goes
against the role of guest, since only guests make a place public.
"""

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.jit import i64, jit, jit_inline
from roamcast.models.tables import Array, Row
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

# What a user is at one of their places. These numbers are stored.
UNDECIDED = 0  # It is too early to tell, or the place may be part of the user's home.
GUEST = 1  # The user has been there, and evidently lives elsewhere.
LODGER = 2  # The user has slept or lived there, and will therefore never count as its guest.
RESIDENT = 3  # The user sleeps there often, or goes there more than anywhere else.

DAY_BEGINS_MS = 4 * HOUR_MS  # A day begins at this local time, when most people are asleep.
SLEEP_MS = 3 * HOUR_MS  # A visit this long is a night's sleep if a day begins during it.
# A visit with no known end lasts until the next, but for this long at most. It is no night's sleep
# if the next comes later, since the user has evidently not reported all their visits.
OPEN_VISIT_MS = 16 * HOUR_MS
# A user is too new to be anyone's guest until they have this many visits, over this many days.
KNOWN_VISITS, KNOWN_DAYS = 8, 3
# Someone who has just come to a place may be about to sleep there.
SETTLED_MS = 8 * HOUR_MS
RESIDENT_VISITS, RESIDENT_NIGHTS = 3, 2  # The least evidence that a user lives at a place.
HOME_M = 250.0  # A place this near to where a user lives may be their home under another id.

_USE = np.dtype(
    [
        ("time_ms", "i8"),  # How long the user has been at the place.
        ("nights", "i4"),  # How many nights they may have slept there.
        ("seen_nights", "i4"),  # How many of those ended with a departure that was seen.
        ("is_recent", "?"),  # Whether they came for the first time within `SETTLED_MS`.
    ],
    align=True,
)


@jit_inline
def day_of(time_ms: int, utc_offset_min: int) -> int:
    """Return the number of the local day that holds a time. Days begin at `DAY_BEGINS_MS`."""
    return (time_ms + utc_offset_min * MINUTE_MS - DAY_BEGINS_MS) // DAY_MS


@jit
def judged(places: Array, visits: Array) -> Array:
    """Return a user's role at each of their places, given their remembered visits."""
    uses, roles = _uses(len(places), visits), np.empty(len(places), np.uint8)
    most_visits = most_ms = seen_nights = 0
    for row in range(len(places)):
        most_visits = max(most_visits, i64(places[row].visits))
        most_ms, seen_nights = max(most_ms, uses[row].time_ms), seen_nights + uses[row].seen_nights
    is_known = len(visits) >= KNOWN_VISITS and (
        visits[-1].since_ms - visits[0].since_ms >= KNOWN_DAYS * DAY_MS
    )
    for row in range(len(places)):
        place, use = places[row], uses[row]
        is_first = place.visits == most_visits or use.time_ms == most_ms
        # Unless its stays show otherwise, a place that is visited often may be a home too.
        is_frequent = 2 * place.visits >= most_visits and not (seen_nights and use.time_ms)
        is_second = is_frequent or 2 * use.time_ms >= most_ms
        if use.seen_nights >= RESIDENT_NIGHTS or (is_first and place.visits >= RESIDENT_VISITS):
            roles[row] = RESIDENT
        elif use.nights or place.role >= LODGER:
            roles[row] = LODGER
        else:
            roles[row] = GUEST if is_known and not (is_second or use.is_recent) else UNDECIDED
    for home in np.flatnonzero(roles == RESIDENT):
        for row in range(len(places)):
            if roles[row] == GUEST and _may_be_one(places[home], places[row]):
                roles[row] = UNDECIDED
    return roles


@jit_inline
def _uses(n_places: int, visits: Array) -> Array:
    """Return how the user has used each of their places, up to the start of the latest visit."""
    uses = np.zeros(n_places, _USE)
    for i in range(len(visits)):
        visit = visits[i]
        if visit.place < 0:
            continue
        use, is_seen = uses[visit.place], visit.stay_s >= 0
        length_ms = visits[min(i + 1, len(visits) - 1)].since_ms - visit.since_ms
        if is_seen:
            length_ms = visit.stay_s * SECOND_MS
        if visit.explored and visits[-1].since_ms - visit.since_ms < SETTLED_MS:
            use.is_recent = True
        use.time_ms += length_ms if is_seen else min(length_ms, OPEN_VISIT_MS)
        first_day = day_of(visit.since_ms, visit.utc_offset_min)
        nights = day_of(visit.since_ms + length_ms, visit.utc_offset_min) - first_day
        if length_ms >= SLEEP_MS and (is_seen or length_ms <= OPEN_VISIT_MS):
            use.nights += nights
            use.seen_nights += nights * is_seen
    return uses


@jit_inline
def _may_be_one(home: Row, place: Row) -> bool:
    apart_m = grid.apart_m(home.lat, home.lon, place.lat, place.lon)
    return bool(apart_m < HOME_M + float(home.error_m) + float(place.error_m))
