"""This benchmark measures how well stays are found from real devices' sparse and late events.

    python -m benchmarks.devices [--geolife DIR] [--studentlife FILE] [--seed N]
                                 [--kafka HOST:PORT --state redis://…]

Simulated devices are scored against the true stays of 30 minutes or more that lie a kilometre from
the stays before and after. Only what no stay finder could know is left out: the time before a
device's first event and after its last. Geolife is scored against itself, thinned to one fix in
500 m. StudentLife is delivered in each disorder and scored against its sorted self, on `serve` and,
with --kafka, on a worker. Each worker's namespace is new, and is left behind.

tests/support/stay_scores.py defines each measure.
"""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import redis

from benchmarks import inputs, workloads
from roamcast.simulation import simulate
from roamcast.simulation.delivery import DISORDERS, delivered
from roamcast.simulation.devices import DEVICES, reports_of, thinned
from roamcast.stream.kafka.sending import partition_of
from roamcast.traces import table
from roamcast.traces.read import read
from tests.support import servers
from tests.support.helpers import roamcast
from tests.support.posting import posts_of, stays_from
from tests.support.stay_scores import device_scores, disorder_scores, thinning_scores

PEOPLE, DAYS, THINNED_M = 12, 14, 500
MODEL = "--model", "markov"  # Stays do not depend on the model, and this one is quick.
WORKER_TIMEOUT_S = 900


def replayed(rows):
    """Return the stays that `roamcast replay` finds, and how many visits it retracts."""
    with tempfile.TemporaryDirectory() as folder:
        events, forecasts, stays, corrections = (
            Path(folder, name) for name in ("in.parquet", "f.jsonl", "s.parquet", "c.parquet")
        )
        table.with_dates(rows).write_parquet(events)
        outputs = "--out", forecasts, "--stays-out", stays, "--corrections-out", corrections
        roamcast("replay", events, *MODEL, *outputs)
        return pl.read_parquet(stays), len(pl.read_parquet(corrections).filter(kind="retracted"))


@contextmanager
def on_serve(rows, folder):
    """Yield a client of a new `serve`, once it has taken the rows in their order."""
    with servers.serving(folder, *MODEL, "--state", folder / "state.db") as http:
        for body in posts_of(rows):
            http.post(body)
        yield http


@contextmanager
def on_a_worker(kafka, state, rows, folder):
    """Yield a client of a new worker, once it has applied the rows in their order."""
    namespace = f"bench-devices-{time.time_ns()}"
    workloads.publish(rows, kafka, namespace)
    ends = Counter()
    for user, n in rows["user"].value_counts().rows():
        ends[partition_of(user.encode(), workloads.PARTITIONS)] += n
    options = *MODEL, "--port", 0
    with (
        redis.Redis.from_url(state) as client,
        servers.Worker(kafka, state, namespace, *options, log=folder / "worker.log") as worker,
    ):
        # A total would not do, as a worker may add records of its own to a partition it has read.
        def has_applied_all():
            assert worker.process.poll() is None, worker.log.read_text()
            offsets = {p: client.hget(f"{namespace}:{{{p}}}:meta", "offset") for p in ends}
            return all(int(offsets[p] or 0) >= end for p, end in ends.items())

        servers.wait_until(has_applied_all, "the worker to apply the events", WORKER_TIMEOUT_S)
        yield worker.http()


def devices(seed):
    true = pl.concat(map(simulate.stays_of, simulate.lives(PEOPLE, DAYS, seed)))
    for device in DEVICES:
        rows = pl.concat(reports_of(life, device) for life in simulate.lives(PEOPLE, DAYS, seed))
        yield device, device_scores(true, rows, *replayed(rows))


def geolife(folder):
    rows = rows_in(folder)
    (whole, _), (sparse, _) = replayed(rows), replayed(thinned(rows, THINNED_M))
    yield f"{rows['user'].n_unique()} users", thinning_scores(whole, sparse)


def disorders(rows, service, seed):
    def stays_of(events):
        with tempfile.TemporaryDirectory() as folder, service(events, Path(folder)) as http:
            return stays_from(http, rows["user"].unique())

    expected = stays_of(rows)
    for disorder in DISORDERS:
        yield disorder, disorder_scores(expected, stays_of(delivered(rows, disorder, seed)))


def rows_in(path):
    return pl.concat(read([path]), how="diagonal").drop(table.ORIGIN, strict=False)


def show(title, results):
    """Print a table, a row at a time as each is measured."""
    for i, (name, scores) in enumerate(results):
        if not i:
            print(f"\n{title:<24}", *(f"{measure.replace('_', ' '):>9}" for measure in scores))
        cells = (f"{n:>9,}" if isinstance(n, int) else f"{n:>9.1%}" for n in scores.values())
        print(f"{name:<24}", *cells, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--geolife", type=Path, metavar="DIR")
    parser.add_argument("--studentlife", type=Path, metavar="FILE")
    parser.add_argument("--seed", type=int, default=inputs.SEED)
    parser.add_argument("--kafka", metavar="HOST:PORT")
    parser.add_argument("--state", metavar="redis://…")
    given = parser.parse_args()
    if (given.kafka or given.state) and not (given.kafka and given.state and given.studentlife):
        parser.error("--kafka and --state go together, and with --studentlife")

    show("Simulated devices", devices(given.seed))
    if given.geolife:
        show("Geolife", geolife(given.geolife))
    if given.studentlife:
        rows = rows_in(given.studentlife)
        show("StudentLife, on serve", disorders(rows, on_serve, given.seed))
        if given.kafka:
            service = partial(on_a_worker, given.kafka, given.state)
            show("StudentLife, on a worker", disorders(rows, service, given.seed))


if __name__ == "__main__":
    main()
