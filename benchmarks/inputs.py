"""This module simulates traces of many sizes for the benchmarks, from a seed not used in tuning.

Beyond a thousand users, copies of the same people live in further cities. A larger input therefore
differs only in its number of users.
"""

from functools import cache

import polars as pl

from roamcast.simulation import simulate
from roamcast.simulation.roads import DAY_S, HOUR_S
from roamcast.traces import table

# `CITY` is the number of users in each city.
SEED, CITY = 23, 1000
# All times are moved back by this much, or most of a ten-year trace would be rejected as `future`.
EARLIER_MS = 530 * 7 * DAY_S * 1000
MORNING_S = DAY_S + 8 * HOUR_S


def gps(interval_s, fixes):
    def of(life):
        rows = simulate.fixes_of(life, interval_s, MORNING_S, MORNING_S + fixes * interval_s)
        return rows.drop("category", "utc_offset_min")

    return of


def check_ins(n):
    return lambda life: simulate.stays_of(life).drop("until").head(n)


# Each input has its number of users, the days that are simulated, and a function that turns one
# person's life into events.
INPUTS = {
    "1 user, 1,000 fixes": (1, 3, gps(60, 1000)),
    "1 user, a year": (1, 367, gps(1200, 72 * 365)),
    "1 user, ten years": (1, 3652, gps(1200, 72 * 3650)),
    "1,000 users, dense": (1000, 2, gps(10, 240)),
    "10,000 users, dense": (10_000, 2, gps(10, 240)),
    "1,000 users, sparse": (1000, 3, gps(1200, 36)),
    "10,000 users, sparse": (10_000, 3, gps(1200, 36)),
    "1,000 users, check-ins": (1000, 4, check_ins(6)),
    "10,000 users, check-ins": (10_000, 4, check_ins(6)),
    "100,000 users, 3 fixes": (100_000, 2, gps(10, 3)),
    "1,000,000 users, 3 fixes": (1_000_000, 2, gps(10, 3)),
    "100,000 users, 3 sparse fixes": (100_000, 2, gps(1200, 3)),
    "1,000,000 users, 3 sparse fixes": (1_000_000, 2, gps(1200, 3)),
    "100,000 users, a check-in": (100_000, 1, check_ins(1)),
    "1,000,000 users, a check-in": (1_000_000, 1, check_ins(1)),
}


@cache
def _city(users, days, sends):
    return pl.concat(map(sends, simulate.lives(users, days, SEED)))


def rows_of(name):
    users, days, sends = INPUTS[name]
    cities = pl.DataFrame({"city": range(max(users // CITY, 1))})
    rows = _city(min(users, CITY), days, sends).join(cities, how="cross", maintain_order="left")
    rows = rows.with_columns(
        pl.format("{}-{}", "user", "city").alias("user"),
        pl.col("time") - EARLIER_MS,
        (pl.col("lat") + pl.col("city") % 10).round(6),
        (pl.col("lon") + pl.col("city") // 10).round(6),
    )
    return table.in_time_order(rows.drop("city"))
