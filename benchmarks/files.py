"""This benchmark measures the time and peak memory of whole replays of large files.

    python -m benchmarks.files [GEOLIFE/Data]

It replays a large simulated Google export, and shuffled simulated fixes: as many as Geolife has,
and ten times that. Given Geolife's folder, it also replays that folder and Parquet and CSV copies
of it, and times trackintel and fastmob on the same fixes.
"""

import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.costs import of_command, of_process, show
from roamcast.simulation import simulate
from roamcast.traces import table
from roamcast.traces.read import read

USERS, DAYS, INTERVAL_S = 182, 47, 30
GOOGLE_FIXES = 3_000_000
FASTMOB = """import sys, fastmob, polars
fastmob.stay_locations(polars.read_parquet(sys.argv[1]), 10, 0.15,
    uid_col="user", datetime_col="time", lat_col="lat", lng_col="lon")"""
# trackintel is given only this many users. Its time is in proportion to the input, and all of
# Geolife would take it minutes.
TRACKINTEL_USERS = 30


def replay(label, path, fixes):
    with tempfile.TemporaryDirectory() as folder:
        cost = of_command("replay", path, "--out", f"{folder}/forecasts.jsonl")
    show(label, fixes, cost)
    return fixes / cost.wall_s


def shuffled(folder):
    lives, fixes = simulate.lives(10 * USERS, DAYS, seed=7), 0
    for part in range(10):
        rows = pl.concat(simulate.fixes_of(next(lives), INTERVAL_S) for _ in range(USERS))
        rows = table.with_dates(rows.select("user", "time", "lat", "lon"))
        rows.sample(fraction=1, shuffle=True, seed=part).write_parquet(folder / f"{part}.parquet")
        fixes += len(rows)
    replay("simulated, shuffled", folder / "0.parquet", len(rows))
    replay("ten times that", folder, fixes)


def google(folder):
    rows = simulate.fixes_of(next(simulate.lives(1, 1050, seed=7)), INTERVAL_S)[:GOOGLE_FIXES]
    guess = pl.concat_list(
        pl.struct(type=pl.lit(kind), confidence=30) for kind in ("STILL", "ON_FOOT")
    )
    records = table.with_dates(rows).select(
        latitudeE7=(pl.col("lat") * 1e7).cast(pl.Int64),
        longitudeE7=(pl.col("lon") * 1e7).cast(pl.Int64),
        accuracy="accuracy_m",
        activity=pl.concat_list(pl.struct(activity=guess, timestamp="time")),
        source=pl.lit("WIFI"),
        deviceTag=pl.lit(1234567890),
        timestamp="time",
    )
    with (path := folder / "Records.json").open("wb") as file:
        file.write(b'{"locations": ')
        records.write_json(file)
        file.write(b"}")
    replay(f"Google, {path.stat().st_size / 1e6:.0f} MB", path, len(rows))


def trackintel_rate(rows):
    import geopandas
    import trackintel

    some = rows.filter(pl.col("user").cast(int) < TRACKINTEL_USERS, pl.col("lat") <= 90)
    frame = some.select(
        user_id="user", tracked_at="time", latitude="lat", longitude="lon"
    ).to_pandas()
    points = geopandas.points_from_xy(frame.longitude, frame.latitude, crs=4326)
    fixes = trackintel.Positionfixes(frame[["user_id", "tracked_at"]], geometry=points)
    started = time.perf_counter()
    fixes.generate_staypoints(dist_threshold=150, time_threshold=10)
    rate = len(some) / (time.perf_counter() - started)
    print(f"{'trackintel, stays alone':24}{len(some):>12,} fixes {rate:>19,.0f}/s")
    return rate


def geolife(tree, folder):
    rows = table.with_dates(read([tree]).rows)
    rows.write_parquet(folder / "geolife.parquet")
    rows.write_csv(folder / "geolife.csv")
    theirs = trackintel_rate(rows)
    parquet = replay("Geolife, Parquet", folder / "geolife.parquet", len(rows))
    csv = replay("Geolife, CSV", folder / "geolife.csv", len(rows))
    replay("Geolife, .plt", tree, len(rows))
    fastmob = of_process(sys.executable, "-c", FASTMOB, folder / "geolife.parquet")
    show("fastmob, stays alone", len(rows), fastmob)
    print(f"Parquet is {parquet / theirs:.1f}× trackintel; CSV takes {parquet / csv:.2f}× as long")
    print(f"Parquet takes {len(rows) / parquet / fastmob.wall_s:.1f}× as long as fastmob")


if __name__ == "__main__":
    of_command("demo", "--users", 3)  # This run fills Numba's cache, so compiling is not timed.
    measures = [lambda folder, tree=Path(tree): geolife(tree, folder) for tree in sys.argv[1:]]
    for measure in *measures, google, shuffled:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch))
