"""This benchmark times every feature through each interface: commands, Python, HTTP and Kafka.

    python -m benchmarks.doors [PART ...] [--inputs PATTERN]

A command's cost is that of its whole process. A worker's cost leaves out its start and the first
tenth of its records. The slower interfaces, such as those that take one event at a time, are given
only the first events of each input.
"""

import argparse
import os
import re
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks import inputs, web
from benchmarks.costs import Cost, of_call, of_command, of_process, show
from benchmarks.worker import PERSISTENCE, draining
from roamcast import Forecaster, Publisher, frames
from roamcast.models.units import DAY_MS
from roamcast.simulation import simulate
from roamcast.traces import table
from tests.support import brokers, servers, writers
from tests.support.samples import saved

# The most events that are given one at a time, posted in batches, and written in each file format.
ONE_BY_ONE, POSTED, FORMAT_ROWS = 20_000, 200_000, 100_000
LIBRARIES = "import dateutil.parser, ijson, msgspec, numba, polars, rich.progress, typer, tzfpy; "
LIBRARIES += "from river import stats"


def start(folder, names):
    """Time short commands. The replay, help and imports take the best of five runs.

    The first replay, which includes compiling, and the simulations are run only once.
    """

    def best(*command):
        return min(of_process(*command) for _ in range(5))

    path = written(folder, inputs.rows_of("1 user, 1,000 fixes"))
    uncompiled = {**os.environ, "NUMBA_CACHE_DIR": str(folder / "numba")}
    show("the first replay", 1000, of_command("replay", path, env=uncompiled))
    show("--help", 1, best(*servers.ROAMCAST, "--help"))
    show("importing the libraries", 1, best(sys.executable, "-c", LIBRARIES))
    show("replay", 1000, best(*servers.ROAMCAST, "replay", path))
    for users in 1, 1000:
        out = "--out", folder / "simulated.parquet"
        show(
            f"simulate, {users:,} users",
            users * 10_080,
            of_command("simulate", "--users", users, "--days", 7, *out),
        )


def formats(folder, names):
    fixes = simulate.fixes_of(next(simulate.lives(1, 36, inputs.SEED)), 30)[:FORMAT_ROWS]
    stays = table.with_dates(simulate.stays_of(next(simulate.lives(1, 1000, inputs.SEED))))
    for kind, rows, forms in (
        ("", table.with_dates(fixes).select("time", "lat", "lon"), writers.FIXES),
        ("stays, ", stays.select("time", "until", "lat", "lon"), writers.STAYS),
        ("check-ins, ", stays.drop("user", "until", "utc_offset_min"), writers.CHECK_INS),
    ):
        for form, write in forms.items():
            files = saved(folder / (kind + form), write(rows.to_dicts()))
            show(kind + form, len(rows), of_command("replay", files))
    for suffix in "jsonl", "csv", "parquet", "geojson":
        show(
            f"--out .{suffix}",
            len(rows),
            of_command("replay", files, "--out", folder / f"out.{suffix}"),
        )


def offline(folder, names):
    for rows, path in each(names, folder):
        show("replay", len(rows), of_command("replay", path))
        if len(rows) > 5 * rows["user"].n_unique():
            report = "--report", folder / "report.html"
            if "place" in rows or rows["time"][-1] - rows["time"][0] > DAY_MS:
                show("evaluate --report", len(rows), of_command("evaluate", path, *report))
            show(
                "learn_many, Polars",
                len(rows),
                of_call(Forecaster().learn_many, table.with_dates(rows)),
            )
            frame, forecaster = frames.to_pandas(table.with_dates(rows)), Forecaster()
            show("learn_many, pandas", len(rows), of_call(forecaster.learn_many, frame))
            show("save", 1, of_call(forecaster.save, folder / "saved.db"))
            show("load", 1, of_call(Forecaster.load, folder / "saved.db"))
        events = rows[:ONE_BY_ONE].to_dicts()
        show("learn_one", len(events), of_call(list, map(Forecaster().learn_one, events)))
        with tempfile.TemporaryDirectory(dir=folder) as own, servers.serving(Path(own)) as http:
            over_http(http, rows)


def over_http(http, rows):
    process, user = psutil.Process(http.process.pid), f"/users/{rows['user'][0]}"

    def timed(label, n, requests):
        cpu_s = sum(process.cpu_times()[:2])
        wall_s = web.seconds_for(http.port, requests, 1)
        show(label, n, Cost(wall_s, sum(process.cpu_times()[:2]) - cpu_s))

    posted = rows[: ONE_BY_ONE if "place" in rows else POSTED]
    timed("POST /locations, 100 each", len(posted), web.posts(posted))
    if http.ask("GET", f"{user}/forecast")[0] == 200:
        timed("GET a forecast", 1000, [web.request("GET", f"{user}/forecast")] * 1000)
    timed("GET a user", 20, [web.request("GET", user)] * 20)
    timed("DELETE a user", 1, [web.request("DELETE", user)])


def live(folder, names):
    of_command(
        "simulate", "--users", 50, "--kind", "checkins", "--out", town := folder / "town.csv"
    )
    of_command("hgarn", "train", town, "--epochs", 1, "--out", model := folder / "model")
    for rows, path in each(names, folder):
        with (
            brokers.broker(brokers.SERVER_JVM) as kafka,
            servers.redis_server(*PERSISTENCE) as (state, redis),
        ):
            _live(rows, path, kafka, state, psutil.Process(redis.pid), model)


def _live(rows, path, kafka, state, redis, model):
    def on(namespace):
        return "--kafka", kafka, "--namespace", namespace

    def drain(label, stack, namespace, n, *options, count=1, hgarn=None):
        logs = (path.with_name(f"{label}-{i}.log") for i in range(count))
        workers = [
            stack.enter_context(
                servers.Worker(kafka, state, namespace, *options, log=log, hgarn=hgarn)
            )
            for log in logs
        ]
        processes = [redis, *(psutil.Process(worker.process.pid) for worker in workers)]
        events, wall_s, redis_s, *cpu_s = draining(
            state, namespace + ":hgarn" * bool(hgarn), n, processes
        )
        if events > 1000:
            show(
                label, int(events), Cost(wall_s, sum(cpu_s), processes[1].memory_info().rss / 2**20)
            )
            show("  Redis", int(events), Cost(wall_s, redis_s, redis.memory_info().rss / 2**20))
        return workers[0]

    n, user, stored = len(rows), rows["user"][0], ("--state", state, "--namespace", "one")
    show("replay --kafka", n, of_command("replay", path, *on("one")))
    table.with_dates(rows).write_ndjson(lines := path.with_suffix(".jsonl"))
    with lines.open() as stdin:
        show("publish", n, of_command("publish", *on("two"), stdin=stdin))
    with Publisher(kafka, "three") as publisher:
        show(
            "publish_many",
            min(n, POSTED),
            of_call(publisher.publish_many, rows[:POSTED].to_dicts()),
        )
    with ExitStack() as stack:
        worker = drain("worker", stack, "one", n)
        show("export", 1, of_command("export", user, *stored))
        metrics = dict(re.findall(r"roamcast_(\w+)_total (\S+)", worker.http().get("/metrics")))
        if forecasts := int(float(metrics["forecasts"])):
            cost = of_command("subscribe", *on("one"), "--from-start", "--idle-s", 1)
            show("subscribe", forecasts, cost._replace(wall_s=cost.wall_s - 1))
            with ExitStack() as own:
                drain(
                    "HGARN worker",
                    own,
                    "one",
                    min(int(float(metrics["visits"])), POSTED),
                    hgarn=model,
                )
        show("forget", 1, of_command("forget", rows["user"][-1] + "-not", *stored))
        over_http(worker.http(), rows)
    with ExitStack() as stack:
        drain("two workers", stack, "two", n, count=2)


def written(folder, rows):
    table.with_dates(rows).write_parquet(path := folder / "trace.parquet")
    return path


def each(names, folder):
    for name in names:
        print(name, flush=True)
        yield (rows := inputs.rows_of(name)), written(folder, rows)


PARTS = {part.__name__: part for part in (start, formats, offline, live)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--inputs", default="", metavar="PATTERN", help="; ".join(inputs.INPUTS))
    given = parser.parse_args()
    of_command("demo", "--users", 3)  # This run fills Numba's cache, so compiling is not timed.
    for part in given.parts or PARTS:
        print(f"== {part} ==", flush=True)
        # The folder is made here because the system's temporary folder may be in memory.
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            PARTS[part](
                Path(scratch).resolve(), [n for n in inputs.INPUTS if re.search(given.inputs, n)]
            )
