"""Telling from a user's visits where they live, and at which places they are only a guest.

The crowd counts these roles to decide which places may be shown to strangers. A doubt always goes
against the role of guest, since only guests make a place public.
"""

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.jit import i64, jit, jit_inline, jit_inner
from roamcast.models.tables import Array, Row
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

# What a user is at one of their places. These numbers are stored.
UNDECIDED = 0  # It is too early to tell, or the place may be a home of the user's.
GUEST = 1  # The user has been there, and nothing suggests that they live there.
SURE_GUEST = 2  # The user has only made short visits, and has since been seen to sleep elsewhere.
LODGER = 3  # The user has slept or lived there, and will therefore never count as its guest.
RESIDENT = 4  # The user sleeps there often, or spends more time there than anywhere else.

DAY_BEGINS_MS = 4 * HOUR_MS  # A day begins at this local time, when most people are asleep.
NIGHT_MS = 3 * HOUR_MS  # A visit this long is a night's sleep if a day begins during it.
LONG_MS = 5 * HOUR_MS  # A visit this long could be sleep at any hour.
EVENING_MS = 9 * HOUR_MS  # The evening starts this long before a day begins.
# A visit with no known end lasts until the next, but for this long at most. It is no night's sleep
# if the next comes later, since the user has evidently not reported all their visits.
OPEN_VISIT_MS = 16 * HOUR_MS
# A user is too new to be anyone's guest until they have this many visits, over this many days.
KNOWN_VISITS, KNOWN_DAYS = 8, 3
SETTLED_MS = 8 * HOUR_MS  # Someone who first came more lately than this may yet sleep there.
RESIDENT_VISITS, RESIDENT_NIGHTS = 3, 2  # The least evidence that a user lives at a place.
HOME_M = 250.0  # A place this near to where a user lives may be their home under another id.

# How a user has used one place, in the visits that are remembered.
_USE = np.dtype(
    [
        ("first_ms", "i8"),  # When their first visit began, or 0 if that is not remembered.
        ("time_ms", "i8"),  # How long they have been there in all.
        ("longest_ms", "i8"),  # How long their longest visit was.
        ("nights", "i4"),  # How many nights they may have slept there.
        ("seen_nights", "i4"),  # How many of those nights they were seen there at both ends.
    ],
    align=True,
)


@jit_inline
def day_of(time_ms: int, utc_offset_min: int) -> int:
    """Return the number of the local day that holds a time. Days begin at `DAY_BEGINS_MS`."""
    return (time_ms + utc_offset_min * MINUTE_MS - DAY_BEGINS_MS) // DAY_MS


@jit
def judge(places: Array, visits: Array) -> list[tuple[int, int, int, int]]:
    """Give each of a user's places its role, and return each change as row, key, old and new."""
    roles = _roles(places, visits)
    changes = [
        (row, i64(place.key), i64(place.role), i64(roles[row]))
        for row, place in enumerate(places)
        if place.role != roles[row]
    ]
    for row, _, _, role in changes:
        places[row].role = role
    return changes


@jit_inner
def length_and_nights(visits: Array, i: int) -> tuple[int, int, bool]:
    """Return a visit's length, the nights that it may have been slept in, and if those were seen.

    A visit with no known end lasts until the next.
    """
    visit, following = visits[i], visits[min(i + 1, len(visits) - 1)]
    since_ms, has_end = visit.since_ms, visit.stay_s >= 0
    length_ms = visit.stay_s * SECOND_MS if has_end else following.since_ms - since_ms
    day = day_of(since_ms, visit.utc_offset_min)
    nights = day_of(since_ms + length_ms, visit.utc_offset_min) - day
    if not nights or length_ms < NIGHT_MS or not (has_end or length_ms <= OPEN_VISIT_MS):
        return length_ms, 0, False
    is_evening = day_of(since_ms + EVENING_MS, visit.utc_offset_min) > day
    return length_ms, nights, has_end or (is_evening and following.place == visit.place)


@jit_inner
def _roles(places: Array, visits: Array) -> Array:
    """Return a user's role at each of their places, given their remembered visits."""
    (uses, slept_ms), now_ms = _uses(len(places), visits), visits[-1].since_ms
    is_known = len(visits) >= KNOWN_VISITS and now_ms - visits[0].since_ms >= KNOWN_DAYS * DAY_MS
    most_visits = most_ms = most_nights = 0
    for row in range(len(places)):
        most_visits = max(most_visits, i64(places[row].visits))
        most_ms, most_nights = max(most_ms, uses[row].time_ms), max(most_nights, uses[row].nights)

    roles = np.empty(len(places), np.uint8)
    for row in range(len(places)):
        place, use = places[row], uses[row]
        is_main = use.time_ms == most_ms and place.visits >= RESIDENT_VISITS
        # Frequent visits suggest a home, unless they are remembered and the user sleeps elsewhere.
        is_frequent = 2 * place.visits >= most_visits
        is_explained = use.time_ms > 0 and most_nights >= RESIDENT_NIGHTS
        may_be_home = 2 * use.time_ms >= most_ms or (is_frequent and not is_explained)
        if is_main or use.seen_nights >= RESIDENT_NIGHTS:
            roles[row] = RESIDENT
        elif use.nights or place.role >= LODGER:
            roles[row] = LODGER
        elif may_be_home or not is_known or now_ms - use.first_ms < SETTLED_MS:
            roles[row] = UNDECIDED
        else:
            is_sure = use.longest_ms < LONG_MS and use.first_ms < slept_ms
            roles[row] = SURE_GUEST if is_sure else GUEST
    for home in range(len(places)):
        for row in range(len(places) if roles[home] == RESIDENT else 0):
            if roles[row] < LODGER and _may_be_one(places[home], places[row]):
                roles[row] = UNDECIDED
    return roles


@jit_inner
def _uses(n_places: int, visits: Array) -> tuple[Array, int]:
    """Return a `_USE` row for each place, and when the latest night that was seen began."""
    uses, slept_ms = np.zeros(n_places, _USE), 0
    for i in range(len(visits)):
        visit = visits[i]
        if visit.place < 0:
            continue
        use, (length_ms, nights, is_seen) = uses[visit.place], length_and_nights(visits, i)
        use.first_ms = visit.since_ms if visit.explored else use.first_ms
        use.time_ms += length_ms if visit.stay_s >= 0 else min(length_ms, OPEN_VISIT_MS)
        use.longest_ms = max(use.longest_ms, length_ms)
        use.nights += nights
        if is_seen:
            use.seen_nights, slept_ms = use.seen_nights + nights, visit.since_ms
    return uses, slept_ms


@jit_inline
def _may_be_one(home: Row, place: Row) -> bool:
    apart_m = grid.apart_m(home.lat, home.lon, place.lat, place.lon)
    return bool(apart_m < HOME_M + float(home.error_m) + float(place.error_m))
