"""The user's own places as options for the next move."""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    QUICKLY,
    SAME_HOUR,
    STEADILY,
    Situation,
    fading,
    set_category_features,
    set_moment_features,
    share,
    timeliness,
)
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.jit import f32, jit_fastmath
from roamcast.models.tables import Array, find, top
from roamcast.models.units import DAY_MIN, DAY_MS, HOUR_MS

OPTIONS = 24
LATELY = fading(12)
DAWN_MIN = 4 * 60  # when one day of a life ends and the next begins
RETURN_FEATURES = feature_dtype("""
    slowly steadily quickly lately days visits
    hour part weekday here near category wait here_part near_wait second reverse soon_after
    coming today visits_ago hours_ago usual_gap first_seen stay is_here is_previous
    distance speed crowd_moves visitors loyalty timely
    kind_loyalty kind_timely kind_sequel
    departed given waited experience here_known idle
    here_lately month weekly tomorrow day_kind next_day_kind weekend late
""")


@jit_fastmath
def options(
    places: Array, visits: Array, crowd: CrowdTables, now: Situation
) -> tuple[Array, Array]:
    """The rows of the likeliest places, and a RETURN for each."""
    past, totals, n = now.past, now.totals[0], len(visits)
    seen = np.zeros(len(places) + 1, RETURN_FEATURES)  # the last takes what was dropped
    last_days = np.zeros(len(places) + 1, np.int32)
    previous = past[-1].origin
    weekday, next_weekday = now.day % 7, (now.day + 1) % 7
    since_here, left_lately = n, f32(0)
    for i in range(n):
        like, visit = past[i], visits[i]
        option = seen[like.place]
        ago_days = f32(now.time_ms - visit.since_ms) * f32(1 / DAY_MS)
        option.slowly += like.weight
        option.steadily += STEADILY[n - 1 - i]
        option.quickly += QUICKLY[n - 1 - i]
        option.lately += f32(100) / (f32(25) + ago_days * ago_days)
        option.days += like.weight * f32(last_days[like.place] != like.day)
        last_days[like.place] = like.day
        option.hour += like.hour
        option.part += like.part
        option.weekday += like.weekday
        option.near += like.near
        option.category += like.category
        option.wait += like.wait
        option.near_wait += like.near * like.wait
        option.coming += like.weight * SAME_HOUR[abs((now.minute + 60) % DAY_MIN - like.minute)]
        option.today += f32(8 * (like.day == now.day))
        option.hours_ago = ago_days * f32(DAY_MS / HOUR_MS)
        option.first_seen = max(option.first_seen, ago_days)
        option.stay += like.weight * f32(max(visit.stay_s, 0))
        option.month += f32(1800) / (f32(900) + ago_days * ago_days)
        then = like.day % 7
        still_ahead = like.day != now.day and like.minute > now.minute - 30
        option.weekly += like.weight * f32(then == weekday and still_ahead)
        option.tomorrow += like.weight * f32(then == next_weekday)
        option.day_kind += like.weight * f32(then >= SATURDAY)
        since_here += 1
        if like.here:
            option.here += like.here
            option.here_lately += LATELY[n - 1 - i]
            left_lately += LATELY[n - 1 - i]
            option.here_part += like.part
            option.second += 8 * like.weight * (past[i - 1].origin == previous)
            since_here = 0
        if since_here < 3:
            option.soon_after += like.weight
        if like.place == now.here:
            seen[like.origin].reverse += like.weight

    promise = np.empty(len(places))
    for row in range(len(places)):
        option = seen[row]
        promise[row] = (
            option.steadily + 0.2 * option.slowly + option.part + 2 * option.here + option.near
        )
    rows = top(promise, OPTIONS)

    # So far the evidence is sums. Most of it now becomes shares, or is scaled.
    chosen = np.empty(len(rows), RETURN_FEATURES)
    late = 16 ** ((now.minute - DAWN_MIN) % DAY_MIN / DAY_MIN) - 1
    for i, row in enumerate(rows):
        chosen[i] = seen[row]
        option, place = chosen[i], places[row]
        option.visits = place.visits
        option.visits_ago = places[now.here].last - place.last
        option.usual_gap = option.hours_ago * option.visits / (6 * option.first_seen + 6)
        option.stay /= 600 * option.slowly + 1
        on_weekends = 16 * (option.day_kind + 0.5) / (option.slowly + 1)
        option.day_kind = on_weekends if weekday >= SATURDAY else 16 - on_weekends
        option.next_day_kind = on_weekends if next_weekday >= SATURDAY else 16 - on_weekends
        option.weekend, option.late = 15 * (weekday >= SATURDAY), late
        option.weekly *= 8
        option.tomorrow *= 8
        option.slowly = share(option.slowly, totals.weight)
        option.steadily *= 4
        option.quickly *= 16
        option.days *= 2
        option.hour = share(option.hour, totals.hour)
        option.part = share(option.part, totals.part)
        option.weekday = share(option.weekday, totals.weekday)
        option.here = share(option.here, totals.here)
        option.here_lately = share(option.here_lately, left_lately)
        option.near = share(option.near, totals.near)
        option.category = share(option.category, totals.category)
        option.wait = share(option.wait, totals.wait)
        option.reverse = share(option.reverse, totals.here)
        option.soon_after = share(option.soon_after, 3 * totals.here)
        option.here_part *= 16
        option.near_wait *= 16
        option.coming *= 8
        option.is_here, option.is_previous = 15 * (row == now.here), 15 * (row == previous)
        option.distance = np.sqrt(now.east_m[row] ** 2 + now.north_m[row] ** 2) / 200
        option.speed = 10 * option.distance / (now.waited_min + 5)
        option.experience, option.here_known = totals.weight / 8, totals.here
        option.idle = now.idle_h
        set_moment_features(option, now)
    _ask_the_crowd(places, rows, chosen, crowd, now)
    return rows, chosen


@jit_fastmath
def _ask_the_crowd(
    places: Array, rows: Array, chosen: Array, crowd: CrowdTables, now: Situation
) -> None:
    moves = crowd.moves
    for i, row in enumerate(rows):
        option, at = chosen[i], find(crowd.place_slots, places[row].key)
        if at < 0:
            continue
        place = crowd.places[at]
        option.visitors = place.visitors - 1
        option.loyalty = max(place.visits - places[row].visits, 0) / max(place.visitors, 1)
        option.timely = timeliness(place, now)
        for j in range(len(moves)):
            if moves[j].target == at:
                option.crowd_moves = moves[j].returns + moves[j].explorations
        set_category_features(option, place.category, crowd, now)
