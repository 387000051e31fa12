"""Two options beside the user's likeliest places: a new one, and any other of theirs."""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    QUICKLY,
    SAME_PART,
    STEADILY,
    Situation,
    closeness,
    loyalty,
    set_moment_features,
    share,
)
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.jit import f32, jit_fastmath
from roamcast.models.tables import Array, bucket, find
from roamcast.models.units import DAY_MS, HOUR_MS

OTHER, NEW = 0, 1
NOVELTY_FEATURES = feature_dtype("""
    is_new slowly steadily quickly hour part weekday here near category wait after_alike
    last before_last since_hours once unlisted experience here_known near_known hour_known
    away settled idle pace crowd_explores crowd_known kind_loyalty
    weekend night morning noon evening departed given waited
""")


@jit_fastmath
def options(
    places: Array, visits: Array, crowd: CrowdTables, now: Situation, listed: Array
) -> Array:
    """A NOVELTY for OTHER and for NEW, given the rows of the places that are options themselves."""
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
    option.steadily = _odds(option.steadily, STEADILY[:n].sum())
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
    option.away = np.hypot(now.east_m[listed[0]], now.north_m[listed[0]]) / 1000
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


@jit_fastmath
def _odds(explorations: float, moves: float) -> float:
    return 8 * (explorations + 0.3) / (max(moves - explorations, 0) + 0.6)
