"""Where and when a user is, and how much each of their past moves resembles the one to come.

The features of all five networks are built from this. Their definitions use these words:

- "Here" is the place of the user's latest visit, and "now" is `Situation.time_ms`, in local time.
- The user's visits and moves are those that their history still holds. Each is weighted by its
  age, with a half-life of 120 visits, unless the definition says "unweighted" or gives another
  rate. The crowd's counts are never weighted by age.
- "At this hour", "in this part of the day", "near here" and "after a similar wait" are matters of
  degree. Each is a further weight, which `SIMILARITY` defines.
- "Around" a point, with a distance in brackets, means weighted by `closeness` at that scale.
- Percentages come from `share`. They and most other ratios are smoothed where counts are small.
- A yes-or-no feature, such as "15 if…", is otherwise 0. `network.py` explains the multipliers.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from roamcast.models.crowd.crowd import CrowdTables, sequel
from roamcast.models.geo import grid
from roamcast.models.geo.localtime import DAYPARTS, SATURDAY, day_and_minute
from roamcast.models.history.history import KEPT_VISITS, SPARE_VISITS
from roamcast.models.jit import f32, i64, jit_inline, jit_inner
from roamcast.models.tables import Array, Row, bucket
from roamcast.models.units import DAY_MIN, HOUR_MS, MINUTE_MS, SECOND_MS

# The moments at which a move can be forecast: on arrival at the current place, on departure from
# it, or for a given start of the next visit. Each past move is compared at that same moment.
AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME = 0, 1, 2
NEAR_M = 700.0  # A move that began this far away counts a quarter as "near here".

# The features that `set_moment_features` fills in.
MOMENT_FEATURES = {
    "departed": "15 if the forecast is made on departure.",
    "given": "15 if the forecast is for a given start of the next visit.",
    "waited": "Time from the latest arrival until now, in units of 10 minutes.",
}


def fading(half_life_visits: float) -> Array:
    """Return a weight for each age in visits, which starts at 1 and halves at each half-life."""
    return (0.5 ** (np.arange(KEPT_VISITS + SPARE_VISITS) / half_life_visits)).astype(np.float32)


def bell(width_min: float) -> Array:
    """Return a weight for each difference between two times of day, in minutes.

    The weights follow a bell curve around the clock, with a peak of 1 and a standard deviation of
    `width_min`.
    """
    apart_min = np.minimum(np.arange(DAY_MIN), DAY_MIN - np.arange(DAY_MIN))
    return (np.exp(-0.5 * (apart_min / width_min) ** 2) + 1e-4).astype(np.float32)


SLOWLY, STEADILY, QUICKLY = fading(120), fading(25), fading(5)
SAME_HOUR, SAME_PART = bell(45), bell(150)

# One past move, and how much it resembles the move to come. Each field after `weight` is `weight`
# times a likeness from 0 to 1.
SIMILARITY = np.dtype(
    [
        ("place", "i4"),  # The row of the place where the move ended, or -1 if it was dropped.
        ("origin", "i4"),  # The row of the place where it began, or -1 if that is not known.
        ("day", "i4"),  # The local day on which the move ended.
        ("minute", "i4"),  # The minute of that day.
        ("weight", "f4"),  # The move's weight by age alone, which halves every 120 visits.
        ("hour", "f4"),  # It was at this hour, on a bell curve 45 minutes wide.
        # It was in this part of the day, on a bell curve 150 minutes wide, and on the same kind of
        # day (working day or weekend).
        ("part", "f4"),
        ("weekday", "f4"),  # It was in this part of the day, on the same day of the week.
        ("here", "f4"),  # It began here.
        ("near", "f4"),  # It began near here, by `closeness` at the scale of `NEAR_M`.
        ("category", "f4"),  # It began from a visit of the same category as the current one.
        # It came after a similar wait since the arrival before it. The likeness is the shorter
        # wait divided by the longer, with 10 minutes added to each.
        ("wait", "f4"),
    ]
)


class Situation(NamedTuple):
    """Describes a user at the moment of a forecast, in the terms that all five networks share."""

    moment: int  # One of `AT_ARRIVAL`, `AT_DEPARTURE` and `AT_GIVEN_TIME`.
    time_ms: int  # The time of that moment.
    waited_min: float  # The time from the latest arrival to that moment.
    idle_h: float  # The time between the last two arrivals.
    day: int  # The local day of `time_ms`, counted from a Monday.
    minute: int  # The minute of that day.
    here: int  # The row of the current place among the user's places.
    lat: float  # The position of the current place.
    lon: float
    shrink: float  # The value of `grid.shrink_at` at that position.
    category: int  # The category key of the current visit, or 0 if it has none.
    east_m: Array  # How far east of here each of the user's places is.
    north_m: Array  # How far north of here each of them is.
    past: Array  # A `SIMILARITY` row for the move that led to each visit, oldest first.
    totals: Array  # A single `SIMILARITY` row, with the sum of each weight in `past`.


class Position(NamedTuple):
    """A point, with the value of `grid.shrink_at` there, from which `offset_m` can measure."""

    lat: float
    lon: float
    shrink: float


@jit_inline
def offset_m(now: Any, lat: float, lon: float) -> tuple[float, float]:
    """Return how many metres east and north a point is of `now.lat` and `now.lon`."""
    east = grid.wrap(lon - now.lon) * now.shrink
    return east * grid.M_PER_DEGREE, (lat - now.lat) * grid.M_PER_DEGREE


@jit_inline
def length_m(east_m: float, north_m: float) -> float:
    """Return the length of an offset."""
    return math.sqrt(east_m * east_m + north_m * north_m)


@jit_inline
def closeness(east_m: float, north_m: float, scale_m: float) -> float:
    """Return a weight that is 1 at no offset, a quarter at `scale_m`, and little beyond that."""
    root = f32(1) / (f32(1) + (east_m * east_m + north_m * north_m) * f32(1 / (scale_m * scale_m)))
    return root * root


@jit_inline
def share(part: float, of: float) -> float:
    """Return `part` as a percentage of `of`, shrunk towards 0 where `of` is small."""
    return f32(100) * f32(part) / (f32(of) + f32(0.5))


@jit_inline
def timeliness(use: Row, now: Situation) -> float:
    """Return how usual it is for the crowd to arrive at a place or category at this time of day.

    `use` is the crowd's row for the place or category. Arrivals in the current two-hour part of the
    day count twice, and those in the next part once. For a given time, the nearer neighbouring part
    is taken instead of the next. The result is at most 40, and is about 5 if arrivals are spread
    evenly over the day.
    """
    part = now.minute * DAYPARTS // DAY_MIN
    beside = (
        1 if now.moment != AT_GIVEN_TIME or now.minute * DAYPARTS % DAY_MIN > DAY_MIN // 2 else -1
    )
    arrivals = 2 * use.arrivals[part] + use.arrivals[(part + beside) % DAYPARTS]
    return float(20 * (arrivals + 0.5) / (use.visits + 2))


@jit_inline
def loyalty(use: Row) -> float:
    """Return 4 times the crowd's repeat visits per visitor, for a place or a category."""
    return float(4 * (max(use.visits - use.visitors, 0) + 1) / (use.visitors + 1))


@jit_inline
def set_category_features(option: Row, category: int, crowd: CrowdTables, now: Situation) -> None:
    """Fill in `kind_loyalty`, `kind_timely` and `kind_sequel`, if the option has a category."""
    if category:
        kinds, sequels = crowd.categories, crowd.sequels
        kind, here = kinds[bucket(category, len(kinds))], kinds[bucket(now.category, len(kinds))]
        option.kind_loyalty, option.kind_timely = loyalty(kind), timeliness(kind, now)
        option.kind_sequel = share(
            sequels[sequel(sequels, now.category, category)], here.visits + 10
        )


@jit_inline
def set_moment_features(option: Row, now: Situation) -> None:
    """Fill in an option's `MOMENT_FEATURES`."""
    option.departed = 15 * (now.moment == AT_DEPARTURE)
    option.given = 15 * (now.moment == AT_GIVEN_TIME)
    option.waited = now.waited_min / 10


@jit_inline
def _moment_ms(before: Row, visit: Row, moment: int) -> int:
    """Return the time of one moment of the move from the visit `before` to `visit`."""
    if moment == AT_GIVEN_TIME:
        return int(visit.since_ms)
    stay_s = max(before.stay_s, 0) if moment == AT_DEPARTURE else 0
    return int(before.since_ms + stay_s * SECOND_MS)


@jit_inner
def situate(places: Array, visits: Array, moment: int, start_ms: int) -> Situation:
    """Work out a user's `Situation` from their tables of places and visits.

    `start_ms` is when the next visit begins. It is read only if `moment` is `AT_GIVEN_TIME`.
    """
    n, last = len(visits), visits[-1]
    time_ms = (
        max(start_ms, last.since_ms) if moment == AT_GIVEN_TIME else _moment_ms(last, last, moment)
    )
    waited_min = (time_ms - last.since_ms) / MINUTE_MS
    day, minute = day_and_minute(time_ms, last.utc_offset_min)
    here = places[last.place]
    past = np.zeros(n + 1, SIMILARITY)
    east_m, north_m = np.zeros(len(places), np.float32), np.zeros(len(places), np.float32)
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
    # The extra last entry, at index -1, stands for any place that has been dropped.
    nearness = np.zeros(len(places) + 1, np.float32)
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
