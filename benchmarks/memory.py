"""This benchmark measures how a worker's memory grows with the number of users.

    python -m benchmarks.memory [--users 1000000]

Each user checks in once, at a place of their own, so that the caches and the crowd all fill up.
"""

import argparse
import tempfile
from pathlib import Path

import polars as pl
import psutil

from benchmarks.workloads import publish
from roamcast.simulation.simulate import START_MS
from tests.support import brokers, servers

STAGES = 10


def newcomers(start, end):
    n = pl.int_range(start, end)
    return pl.select(
        user=n.cast(pl.String),
        time=START_MS + n,
        lat=45 + n % 1000 / 500,
        lon=4 + n // 1000 / 500,
        place=pl.format("home {}", n),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=1_000_000)
    step = parser.parse_args().users // STAGES
    with (
        brokers.broker(brokers.SERVER_JVM) as kafka,
        servers.redis_server() as (state, _),
        tempfile.TemporaryDirectory() as scratch,
        servers.Worker(kafka, state, "memory", log=Path(scratch, "log")) as worker,
    ):
        for users in range(step, STAGES * step + 1, step):
            publish(newcomers(users - step, users), kafka, "memory")
            servers.wait_until(lambda n=users: servers.applied(state, "memory") >= n, "the worker")
            resident = psutil.Process(worker.process.pid).memory_info().rss
            print(f"{users:>10,} users {resident / 1e6:6,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
