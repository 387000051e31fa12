"""This benchmark times the questions with a horizon on `serve`, beside an empty handler.

    python -m benchmarks.fleet [--users N]

The users have a few days of history, which ends in the morning rush and at this very hour. Each
outlook is of another user. The fleet is kept up meanwhile, as it is in production.
"""

import argparse
import tempfile
import time
from pathlib import Path
from urllib.parse import quote

import polars as pl
import psutil

from benchmarks import inputs
from benchmarks.web import compare, empty_port, request
from roamcast import Forecaster
from roamcast.models.units import DAY_MS, HOUR_MS
from roamcast.simulation import simulate
from roamcast.stream import clock
from tests.support import servers

DAYS, REQUESTS = 3, 2000


def save_city(users, path):
    end_ms = simulate.START_MS + DAYS * DAY_MS + 7 * HOUR_MS
    stays = pl.concat(map(simulate.stays_of, simulate.lives(users, DAYS + 1, inputs.SEED)))
    moved = pl.col("time", "until") + (clock.now_ms() - end_ms)
    forecaster = Forecaster("markov")  # Outlooks are the same with every model.
    forecaster.learn_many(stays.filter(pl.col("time") < end_ms).with_columns(moved))
    forecaster.save(path)
    return stays["user"].unique().sample(REQUESTS, with_replacement=users < REQUESTS, seed=0)


def main(folder, users):
    asked = save_city(users, folder / "roamcast.db")
    with empty_port(folder) as port, servers.serving(folder) as http:

        def time_each(label, paths):
            requests = [request("GET", path) for path in paths]
            compare(label, (port, http.port), requests * (REQUESTS // len(requests)))

        time_each("an outlook of 24 hours", [f"/users/{user}/outlook" for user in asked])
        time_each("an outlook of 3 hours", [f"/users/{user}/outlook?hours=3" for user in asked])
        server, started = psutil.Process(http.process.pid), time.monotonic()
        before = server.memory_info().rss
        servers.wait_until(lambda: http.ask("GET", "/users")[0] == 200, "the count", 600)
        more_mb = (server.memory_info().rss - before) / 1e6
        print(f"{users:,} users counted in {time.monotonic() - started:.0f} s, {more_mb:.0f} MB")
        server.cpu_percent()
        print(f"keeping them up takes {server.cpu_percent(20):.0f}% of a core")
        time_each("a page of 100 areas", ["/areas"])
        time_each("a page of 100 users", [f"/users?after={user}" for user in asked])
        places = sorted(http.get("/places?limit=1000")["places"], key=lambda place: place["users"])
        for label, some in ("a place's arrivals", places), ("at the busiest", places[-1:]):
            time_each(label, [f"/places/{quote(p['place'], '')}/arrivals" for p in some])
        print(f"the busiest of the first 1,000 places has {places[-1]['users']:,} users")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=100_000)
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(Path(scratch).resolve(), parser.parse_args().users)
