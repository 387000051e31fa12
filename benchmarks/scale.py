"""This benchmark compares a worker's cost of a fix at 100,000 users and at a million.

    python -m benchmarks.scale

Each user sends three fixes, either 10 seconds or 20 minutes apart. All options are the defaults.
"""

import tempfile
from pathlib import Path

import psutil

from benchmarks import inputs, workloads
from benchmarks.costs import Cost, show
from benchmarks.worker import PERSISTENCE, draining
from tests.support import brokers, servers


def cpu_s_per_fix(name, kafka, folder):
    rows = inputs.rows_of(name)
    workloads.publish(rows, kafka, namespace := f"scale-{abs(hash(name))}")
    with (
        servers.redis_server(*PERSISTENCE) as (state, _),
        servers.Worker(kafka, state, namespace, log=folder / "worker.log") as worker,
    ):
        process = psutil.Process(worker.process.pid)
        fixes, wall_s, cpu_s = draining(state, namespace, len(rows), [process])
        show(name, int(fixes), Cost(wall_s, cpu_s, process.memory_info().rss / 2**20))
    return cpu_s / fixes


if __name__ == "__main__":
    with brokers.broker(brokers.SERVER_JVM) as kafka, tempfile.TemporaryDirectory() as scratch:
        for fixes in "3 fixes", "3 sparse fixes":
            few, many = (
                cpu_s_per_fix(f"{users:,} users, {fixes}", kafka, Path(scratch))
                for users in (100_000, 1_000_000)
            )
            print(f"With {fixes}, one costs {many / few:.2f}× as much at a million users")
