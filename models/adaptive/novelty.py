"""The two options of the novelty network: a new place, and an unlisted one of the user's own.

A place is listed if it is among the options of the returns network, with which these two compete.
The two have the same features except for `is_new`. "Odds" are explorations per return, times 8.
`situation.py` explains the other words that the definitions of the features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    MOMENT_FEATURES,
    QUICKLY,
    SAME_PART,
    STEADILY,
    Situation,
    closeness,
    length_m,
    loyalty,
    set_moment_features,
    share,
)
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.jit import f32, jit_inline, jit_inner
from roamcast.models.tables import Array, bucket, find, total
from roamcast.models.units import DAY_MS, HOUR_MS

OTHER, NEW = 0, 1  # The indices of the two options: an unlisted place, and a new one.
NOVELTY_FEATURES = feature_dtype(
    is_new="255 for the option of a new place.",
    slowly="Odds of exploring, over all of the user's moves.",
    steadily="Odds of exploring, with a half-life of 25 visits.",
    quickly="Explorations, with a half-life of 5 visits, times 4.",
    hour="Odds of exploring at this hour.",
    part="Odds of exploring in this part of this kind of day.",
    weekday="Odds of exploring in this part of this day of the week.",
    here="Odds of exploring from here.",
    near="Odds of exploring from near here.",
    category="Odds of exploring from a visit of the current category.",
    wait="Odds of exploring after a similar wait.",
    after_alike="Odds of exploring after a move of the latest one's kind (exploration or return).",
    last="7 if the current visit is an exploration.",
    before_last="7 if the visit before the current one was an exploration.",
    since_hours="Hours since the latest remembered exploration began.",
    once="Places that the user has visited only once, per 100 visits, unweighted.",
    unlisted="Number of the user's places that are not listed.",
    experience="Number of remembered visits, unweighted, divided by 8.",
    here_known="The user's moves from here, as a weighted count.",
    near_known="The user's moves from near here, as a weighted count.",
    hour_known="Per cent of the user's moves that were at this hour.",
    away="Distance from here to the first listed place, in kilometres.",
    settled="Per cent of all the user's visits, unweighted, that were around here (5 km).",
    idle="Hours between the user's last two arrivals.",
    pace="Number of visits in the last 7 days, unweighted.",
    crowd_explores="Odds of exploring from here, over the moves of all users.",
    crowd_known="Number of other users who have visited the current place.",
    kind_loyalty="The crowd's repeat visits per visitor in the current category, times 4.",
    weekend="7 if today is a Saturday or a Sunday.",
    night="7 at 02:00, falling off on a bell curve 150 minutes wide.",
    morning="7 at 08:00, falling off in the same way.",
    noon="7 at 14:00, falling off in the same way.",
    evening="7 at 20:00, falling off in the same way.",
    **MOMENT_FEATURES,
)


@jit_inner
def options(
    places: Array, visits: Array, crowd: CrowdTables, now: Situation, listed: Array
) -> Array:
    """Return `NOVELTY_FEATURES` for the options `OTHER` and `NEW`.

    `listed` holds the rows of the places that `returns.options` chose, best first.
    """
    past, totals, n = now.past, now.totals[0], len(visits)
    both = np.zeros(2, NOVELTY_FEATURES)
    option = both[OTHER]
    alike = f32(0)
    for i in range(n):
        like, visit = past[i], visits[i]
        after_alike = like.weight * f32(visits[i - 1].explored == visits[-1].explored)
        alike += after_alike
        option.pace += f32(now.time_ms - visit.since_ms < 7 * DAY_MS)
        if visit.explored:
            option.slowly += like.weight
            option.steadily += STEADILY[n - 1 - i]
            option.quickly += 4 * QUICKLY[n - 1 - i]
            option.hour += like.hour
            option.part += like.part
            option.weekday += like.weekday
            option.here += like.here
            option.near += like.near
            option.category += like.category
            option.wait += like.wait
            option.after_alike += after_alike
            option.since_hours = (now.time_ms - visit.since_ms) / HOUR_MS
    option.steadily = _odds(option.steadily, total(STEADILY[:n]))
    option.slowly = _odds(option.slowly, totals.weight)
    option.hour = _odds(option.hour, totals.hour)
    option.part = _odds(option.part, totals.part)
    option.weekday = _odds(option.weekday, totals.weekday)
    option.here = _odds(option.here, totals.here)
    option.near = _odds(option.near, totals.near)
    option.category = _odds(option.category, totals.category)
    option.wait = _odds(option.wait, totals.wait)
    option.after_alike = _odds(option.after_alike, alike)
    option.last, option.before_last = 7 * visits[-1].explored, 7 * visits[max(n - 2, 0)].explored

    all_visits = 0
    for row in range(len(places)):
        all_visits += places[row].visits
        option.once += places[row].visits == 1
        option.settled += places[row].visits * closeness(now.east_m[row], now.north_m[row], 5000.0)
    option.once, option.settled = share(option.once, all_visits), share(option.settled, all_visits)
    option.unlisted = len(places) - len(listed)
    option.away = length_m(now.east_m[listed[0]], now.north_m[listed[0]]) / 1000
    option.experience, option.here_known = n / 8, totals.here
    option.near_known, option.hour_known = totals.near, share(totals.hour, totals.weight)
    option.idle = now.idle_h

    explorations = moves = 0
    for move in crowd.moves:
        explorations += move.explorations
        moves += move.explorations + move.returns
    option.crowd_explores = _odds(explorations, moves)
    at = find(crowd.place_slots, places[now.here].key)
    if at >= 0:
        option.crowd_known = max(crowd.places[at].visitors - 1, 0)
    if now.category:
        option.kind_loyalty = loyalty(crowd.categories[bucket(now.category, len(crowd.categories))])

    option.weekend = 7 * (now.day % 7 >= SATURDAY)
    option.night = 7 * SAME_PART[abs(now.minute - 2 * 60)]
    option.morning = 7 * SAME_PART[abs(now.minute - 8 * 60)]
    option.noon = 7 * SAME_PART[abs(now.minute - 14 * 60)]
    option.evening = 7 * SAME_PART[abs(now.minute - 20 * 60)]
    set_moment_features(option, now)
    both[NEW] = option
    both[NEW].is_new = 255
    return both


@jit_inline
def _odds(explorations: float, moves: float) -> float:
    """Return 8 times the explorations per return among some moves, smoothed for small counts."""
    return 8 * (explorations + 0.3) / (max(moves - explorations, 0) + 0.6)
