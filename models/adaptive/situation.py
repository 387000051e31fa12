"""Where and when a user is, and how much each of their past moves resembles the one to come."""

from typing import NamedTuple

import numpy as np

from roamcast.models.crowd.crowd import CrowdTables, sequel
from roamcast.models.geo import grid
from roamcast.models.geo.localtime import DAYPARTS, SATURDAY, day_and_minute
from roamcast.models.history.history import KEPT_VISITS, SPARE_VISITS
from roamcast.models.jit import f32, i64, jit_fastmath, jit_inline
from roamcast.models.tables import Array, Row, bucket
from roamcast.models.units import DAY_MIN, HOUR_MS, MINUTE_MS, SECOND_MS

# What is known of the time of the move. A past move is compared by the same moment of its own.
AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME = 0, 1, 2
NEAR_M = 700.0


def fading(half_life_visits: float) -> Array:
    """A weight for each age, in visits."""
    return (0.5 ** (np.arange(KEPT_VISITS + SPARE_VISITS) / half_life_visits)).astype(np.float32)


def bell(width_min: float) -> Array:
    """A weight for each difference between two times of day, in minutes."""
    apart_min = np.minimum(np.arange(DAY_MIN), DAY_MIN - np.arange(DAY_MIN))
    return (np.exp(-0.5 * (apart_min / width_min) ** 2) + 1e-4).astype(np.float32)


SLOWLY, STEADILY, QUICKLY = fading(120), fading(25), fading(5)
SAME_HOUR, SAME_PART = bell(45), bell(150)

SIMILARITY = np.dtype(
    [
        ("place", "i4"),
        ("origin", "i4"),
        ("day", "i4"),  # on which the move ended, and the minute of it
        ("minute", "i4"),
        ("weight", "f4"),  # by age alone; the others include it
        ("hour", "f4"),
        ("part", "f4"),  # of the same kind of day
        ("weekday", "f4"),
        ("here", "f4"),
        ("near", "f4"),
        ("category", "f4"),
        ("wait", "f4"),  # as long after the last arrival
    ]
)


class Situation(NamedTuple):
    moment: int
    time_ms: int
    waited_min: float  # since the arrival
    idle_h: float  # between that and the one before
    day: int
    minute: int
    here: int
    lat: float
    lon: float
    shrink: float
    category: int
    east_m: Array  # of each of the user's places, from here
    north_m: Array
    past: Array  # a LIKENESS for each visit
    totals: Array  # of one: their sums


@jit_inline
def offset_m(now: Situation, lat: float, lon: float) -> tuple[float, float]:
    """How far east and north of here a point is."""
    east = grid.wrap(lon - now.lon) * now.shrink
    return east * grid.M_PER_DEGREE, (lat - now.lat) * grid.M_PER_DEGREE


@jit_inline
def closeness(east_m: float, north_m: float, scale_m: float) -> float:
    """1 at no distance, a quarter at `scale_m`, and little beyond."""
    root = f32(1) / (f32(1) + (east_m * east_m + north_m * north_m) * f32(scale_m**-2))
    return root * root


@jit_inline
def share(part: float, of: float) -> float:
    """In per cent, shrunk a little where there is not much to go by."""
    return f32(100) * part / (of + f32(0.5))


@jit_inline
def timeliness(use: Row, now: Situation) -> float:
    """The share of the crowd's arrivals at a place, or at its kind, that come when this one may."""
    part = now.minute * DAYPARTS // DAY_MIN
    beside = (
        1 if now.moment != AT_GIVEN_TIME or now.minute * DAYPARTS % DAY_MIN > DAY_MIN // 2 else -1
    )
    arrivals = 2 * use.arrivals[part] + use.arrivals[(part + beside) % DAYPARTS]
    return float(20 * (arrivals + 0.5) / (use.visits + 2))


@jit_inline
def loyalty(use: Row) -> float:
    """How often those who find a place, or its kind, come back."""
    return float(4 * (max(use.visits - use.visitors, 0) + 1) / (use.visitors + 1))


@jit_inline
def set_category_features(option: Row, category: int, crowd: CrowdTables, now: Situation) -> None:
    """What the crowd knows of an option's category."""
    if category:
        kinds, sequels = crowd.categories, crowd.sequels
        kind, here = kinds[bucket(category, len(kinds))], kinds[bucket(now.category, len(kinds))]
        option.kind_loyalty, option.kind_timely = loyalty(kind), timeliness(kind, now)
        option.kind_sequel = share(
            sequels[sequel(sequels, now.category, category)], here.visits + 10
        )


@jit_inline
def set_moment_features(option: Row, now: Situation) -> None:
    option.departed = 15 * (now.moment == AT_DEPARTURE)
    option.given = 15 * (now.moment == AT_GIVEN_TIME)
    option.waited = now.waited_min / 10


@jit_inline
def _moment_ms(before: Row, visit: Row, moment: int) -> int:
    if moment == AT_GIVEN_TIME:
        return int(visit.since_ms)
    stay_s = max(before.stay_s, 0) if moment == AT_DEPARTURE else 0
    return int(before.since_ms + stay_s * SECOND_MS)


@jit_fastmath
def situate(places: Array, visits: Array, moment: int, start_ms: int) -> Situation:
    """`start_ms` is that of the next visit, and is read only if the moment is GIVEN."""
    n, last = len(visits), visits[-1]
    time_ms = (
        max(start_ms, last.since_ms) if moment == AT_GIVEN_TIME else _moment_ms(last, last, moment)
    )
    waited_min = (time_ms - last.since_ms) / MINUTE_MS
    day, minute = day_and_minute(time_ms, last.utc_offset_min)
    here = places[last.place]
    past = np.zeros(n + 1, SIMILARITY)
    east_m, north_m = np.empty(len(places), np.float32), np.empty(len(places), np.float32)
    totals = past[n]
    now = Situation(
        moment,
        time_ms,
        waited_min,
        (last.since_ms - visits[max(n - 2, 0)].since_ms) / HOUR_MS,
        day,
        minute,
        i64(last.place),
        here.lat,
        here.lon,
        grid.shrink_at(here.lat),
        i64(last.category),
        east_m,
        north_m,
        past[:n],
        past[n:],
    )
    nearness = np.zeros(len(places) + 1, np.float32)  # the last is for a dropped place
    for i in range(len(places)):
        east_m[i], north_m[i] = offset_m(now, places[i].lat, places[i].lon)
        nearness[i] = closeness(east_m[i], north_m[i], NEAR_M)

    wait_ms = f32(time_ms - last.since_ms + 10 * MINUTE_MS)
    weekday = day % 7
    for i in range(n):
        before, visit, like = visits[max(i - 1, 0)], visits[i], past[i]
        like.place, like.origin = visit.place, before.place if i else -1
        like.day, like.minute = day_and_minute(visit.since_ms, visit.utc_offset_min)
        then_ms = _moment_ms(before, visit, moment)
        then_day, then_minute = day_and_minute(then_ms, before.utc_offset_min)
        then_weekday, apart_min = then_day % 7, abs(then_minute - minute)
        weight = like.weight = SLOWLY[n - 1 - i]
        part = weight * SAME_PART[apart_min]
        like.hour = weight * SAME_HOUR[apart_min]
        like.part = part * f32((then_weekday >= SATURDAY) == (weekday >= SATURDAY))
        like.weekday = part * f32(then_weekday == weekday)
        like.here = weight * f32(like.origin == last.place)
        like.near = weight * nearness[like.origin]
        like.category = weight * f32(before.category == last.category)
        then_wait_ms = f32(then_ms - before.since_ms + 10 * MINUTE_MS)
        like.wait = weight * min(wait_ms, then_wait_ms) / max(wait_ms, then_wait_ms)
        totals.weight += weight
        totals.hour += like.hour
        totals.part += like.part
        totals.weekday += like.weekday
        totals.here += like.here
        totals.near += like.near
        totals.category += like.category
        totals.wait += like.wait
    return now
