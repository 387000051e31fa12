"""The options of the returns network: the user's own places, as targets of the next move.

`situation.py` explains the words that the definitions of the features use.
"""

import numpy as np

from roamcast.models.adaptive.network import feature_dtype
from roamcast.models.adaptive.situation import (
    MOMENT_FEATURES,
    QUICKLY,
    SAME_HOUR,
    STEADILY,
    Situation,
    fading,
    length_m,
    set_category_features,
    set_moment_features,
    share,
    timeliness,
)
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.jit import f32, i64, jit_inner
from roamcast.models.tables import Array, find, top
from roamcast.models.units import DAY_MIN, DAY_MS, HOUR_MS

OPTIONS = 24  # The most places that the network scores.
LATELY = fading(12)
DAWN_MIN = 4 * 60  # The minute at which a person's day is taken to begin, for the feature `late`.
RETURN_FEATURES = feature_dtype(
    slowly="Per cent of the user's visits that were to the place.",
    steadily="Visits to the place, with a half-life of 25 visits, times 4.",
    quickly="Visits to the place, with a half-life of 5 visits, times 16.",
    lately="Visits to the place, each counting 4 when fresh and half that after 5 days.",
    days="Distinct days with a visit to the place, times 2.",
    visits="All of the user's visits to the place, unweighted.",
    hour="Per cent of the moves at this hour that went to the place.",
    part="Per cent of the moves in this part of this kind of day that went to the place.",
    weekday="Per cent of the moves in this part of this day of the week that went to the place.",
    here="Per cent of the moves from here that went to the place.",
    near="Per cent of the moves from near here that went to the place.",
    category="Per cent of the moves from the current category that went to the place.",
    wait="Per cent of the moves after a similar wait that went to the place.",
    here_part="Moves from here to the place in this part of this kind of day, times 16.",
    near_wait="Moves to the place, each counting its `near` times its `wait` weight, times 16.",
    second="Moves from here to the place that followed the same previous place as now, times 8.",
    reverse="Moves from the place to here, per 100 moves from here.",
    soon_after="Per cent of the three visits after each visit here that were to the place.",
    coming="Arrivals at the place at about the time of day that is an hour from now, times 8.",
    today="Visits to the place today, unweighted, times 8.",
    visits_ago="Number of visits since the latest one to the place, unweighted.",
    hours_ago="Hours since the latest remembered visit to the place began.",
    usual_gap="`hours_ago` as a multiple of the mean gap between visits to the place, times 4.",
    first_seen="Days since the oldest remembered visit to the place began.",
    stay="Mean stay at the place, in units of 10 minutes. A visit with no departure counts as 0.",
    is_here="15 if the place is the current one.",
    is_previous="15 if the place is that of the visit before the current one.",
    distance="Distance from here, in units of 200 m.",
    speed="Distance over the time since arrival plus 5 minutes, in units of 20 m a minute.",
    crowd_moves="Number of moves from here to the place, by all users.",
    visitors="Number of other users who have visited the place.",
    loyalty="Other users' visits to the place, divided by the number of all its visitors.",
    timely="How usual this time is for the crowd's arrivals at the place, from 0 to 40.",
    kind_loyalty="The crowd's repeat visits per visitor in the place's category, times 4.",
    kind_timely="The same as `timely`, for all places of the place's category.",
    kind_sequel="Per cent of the crowd's visits in the current category that led to the place's.",
    **MOMENT_FEATURES,
    experience="The user's visits to any place, divided by 8.",
    here_known="The user's moves from here to any place, as a weighted count.",
    idle="Hours between the user's last two arrivals.",
    here_lately="The same percentage as `here`, with a half-life of 12 visits.",
    month="Visits to the place, each counting 2 when fresh and half that after 30 days.",
    weekly="Visits on this day of past weeks, from 30 minutes before this time onwards, times 8.",
    tomorrow="Visits to the place on tomorrow's day of the week, times 8.",
    day_kind="Share of the place's visits on today's kind of day (working or weekend), 0 to 16.",
    next_day_kind="Share of the place's visits on tomorrow's kind of day, from 0 to 16.",
    weekend="15 if today is a Saturday or a Sunday.",
    late="How late in the day it is, rising exponentially from 0 at 04:00 to 15 a day later.",
)


@jit_inner
def options(
    places: Array, visits: Array, crowd: CrowdTables, now: Situation
) -> tuple[Array, Array]:
    """Return the rows of the user's likeliest places, and `RETURN_FEATURES` for each.

    A rough score, `promise`, chooses up to `OPTIONS` places and puts the best first.
    """
    past, totals, n = now.past, now.totals[0], len(visits)
    # The extra last entry, at index -1, stands for the places that have been dropped.
    promise = np.zeros(len(places) + 1)
    for i in range(n):
        like = past[i]
        lately = STEADILY[n - 1 - i] + f32(0.2) * like.weight
        promise[like.place] += lately + like.part + f32(2) * like.here + like.near
    rows = top(promise[:-1], i64(OPTIONS))
    rank = np.zeros(len(places) + 1, np.int32)  # It counts from 1, and is 0 unless chosen.
    for i in range(len(rows)):
        rank[rows[i]] = i + 1

    seen = np.zeros(len(rows) + 1, RETURN_FEATURES)  # It is indexed by `rank`.
    last_days = np.zeros(len(seen), np.int32)
    previous = past[-1].origin
    weekday, next_weekday = now.day % 7, (now.day + 1) % 7
    in_an_hour = (now.minute + 60) % DAY_MIN
    since_here, left_lately = n, f32(0)
    for i in range(n):
        like, visit = past[i], visits[i]
        at = rank[like.place]
        option = seen[at]
        since_here += 1
        if like.here:
            option.here += like.here
            option.here_lately += LATELY[n - 1 - i]
            left_lately += LATELY[n - 1 - i]
            option.here_part += like.part
            option.second += f32(8) * like.weight * f32(past[i - 1].origin == previous)
            since_here = 0
        if like.place == now.here:
            seen[rank[like.origin]].reverse += like.weight
        if not at:
            continue
        ago_days = f32(now.time_ms - visit.since_ms) * f32(1 / DAY_MS)
        option.slowly += like.weight
        option.steadily += STEADILY[n - 1 - i]
        option.quickly += QUICKLY[n - 1 - i]
        option.lately += f32(100) / (f32(25) + ago_days * ago_days)
        option.days += like.weight * f32(last_days[at] != like.day)
        last_days[at] = like.day
        option.hour += like.hour
        option.part += like.part
        option.weekday += like.weekday
        option.near += like.near
        option.category += like.category
        option.wait += like.wait
        option.near_wait += like.near * like.wait
        option.soon_after += like.weight * f32(since_here < 3)
        option.coming += like.weight * SAME_HOUR[abs(in_an_hour - like.minute)]
        option.today += f32(8 * (like.day == now.day))
        option.hours_ago = ago_days * f32(DAY_MS / HOUR_MS)
        option.first_seen = max(option.first_seen, ago_days)
        option.stay += like.weight * f32(max(visit.stay_s, 0))
        option.month += f32(1800) / (f32(900) + ago_days * ago_days)
        then = like.day % 7
        still_ahead = (like.day != now.day) & (like.minute > now.minute - 30)
        option.weekly += like.weight * f32((then == weekday) & still_ahead)
        option.tomorrow += like.weight * f32(then == next_weekday)
        option.day_kind += like.weight * f32(then >= SATURDAY)

    # Up to this point the features are sums. Most are turned into percentages or scaled below.
    chosen = seen[1:]
    late = 16 ** ((now.minute - DAWN_MIN) % DAY_MIN / DAY_MIN) - 1
    for i, row in enumerate(rows):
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
        option.distance = length_m(now.east_m[row], now.north_m[row]) / 200
        option.speed = 10 * option.distance / (now.waited_min + 5)
        option.experience, option.here_known = totals.weight / 8, totals.here
        option.idle = now.idle_h
        set_moment_features(option, now)
    _ask_the_crowd(places, rows, chosen, crowd, now)
    return rows, chosen


@jit_inner
def _ask_the_crowd(
    places: Array, rows: Array, chosen: Array, crowd: CrowdTables, now: Situation
) -> None:
    """Fill in the features of `chosen` that come from the crowd, for the places that it knows."""
    crowd_rows, moves_to = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.int32)
    for i, row in enumerate(rows):
        crowd_rows[i] = find(crowd.place_slots, places[row].key)
    for move in crowd.moves:  # A station has thousands, so they are read only once.
        target, n = move.target, np.int32(move.returns + move.explorations)
        for i in range(len(rows)):
            moves_to[i] = n if crowd_rows[i] == target else moves_to[i]
    for i, row in enumerate(rows):
        option, at = chosen[i], crowd_rows[i]
        option.crowd_moves = moves_to[i]
        if at < 0:
            continue
        place = crowd.places[at]
        option.visitors = place.visitors - 1
        option.loyalty = max(place.visits - places[row].visits, 0) / max(place.visitors, 1)
        option.timely = timeliness(place, now)
        set_category_features(option, place.category, crowd, now)
