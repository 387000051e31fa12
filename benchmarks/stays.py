"""This benchmark times how fast roamcast and fastmob find stays in fixes that are in memory.

    python -m benchmarks.stays [FILE.parquet ...]

Both start from the same Polars frame, with text user ids, a radius of 150 m and a dwell of ten
minutes. fastmob stops at stays. roamcast is timed to that point too, and also as far as visits, for
which it names their places, labels their moves and keeps each user's history.
"""

import sys
import time

import fastmob
import numpy as np
import polars as pl

from benchmarks.workloads import NOW_S
from roamcast.models.settings import Settings
from roamcast.models.tracking.tracker import ARRIVED, CONFIRMED
from roamcast.simulation import simulate
from roamcast.simulation.roads import HOUR_S
from roamcast.stream.engine.core import Engine
from roamcast.traces import table

REPEATS = 5


def batches_of(frame):
    now_ms = int(time.time() * 1000)
    return (table.to_events(rows, now_ms) for rows in table.batches(table.normalise(frame)))


def stays_only(frame):
    engine, batches = Engine(Settings(), models=[]), batches_of(frame)
    tracked = (engine.track(events, engine.users.admit(events.users)) for events in batches)
    return sum(
        np.count_nonzero(batch.changes["flags"] & (ARRIVED | CONFIRMED)) for batch in tracked
    )


def ours(frame):
    engine = Engine(Settings(), models=[])
    return sum(len(engine.process(events).visits) for events in batches_of(frame))


def theirs(frame):
    columns = {"uid_col": "user", "datetime_col": "time", "lat_col": "lat", "lng_col": "lon"}
    return len(fastmob.stay_locations(frame, 10, 0.15, **columns))


def compare(name, frame):
    """Print the best of a few runs of each, in wall time because fastmob may use several cores."""
    best = dict.fromkeys((theirs, ours, stays_only), float("inf"))
    found = {}
    for _ in range(REPEATS):
        for find in best:
            started = time.perf_counter()
            found[find] = find(frame)
            best[find] = min(best[find], time.perf_counter() - started)
    print(f"{name}: {len(frame):,} fixes")
    for find, label in (theirs, "fastmob"), (ours, "visits"), (stays_only, "stays only"):
        rate, ratio = len(frame) / best[find] / 1e6, best[theirs] / best[find]
        print(f"  {label:12}{found[find]:>9,} found {rate:6.1f} M fixes/s {ratio:6.2f}×")


def main():
    lives = simulate.lives(10_000, 31, seed=1)
    city = pl.concat(simulate.fixes_of(life, 10, NOW_S, NOW_S + 4 * HOUR_S) for life in lives)
    frames = {"10,000 users": table.with_dates(city)}
    frames |= {path.rsplit("/")[-1]: pl.read_parquet(path) for path in sys.argv[1:]}
    for name, frame in frames.items():
        frame = frame.select("user", "time", "lat", "lon").drop_nulls()
        compare(f"{name}, interleaved", frame.sort("time", maintain_order=True).rechunk())
        compare(f"{name}, by user", frame.sort("user", "time").rechunk())


if __name__ == "__main__":
    main()
