"""The commands that need no server."""

import os
import subprocess
import sys
from importlib.metadata import version

import orjson
import pytest

from tests.support.helpers import roamcast
from tests.support.servers import free_port


def test_version():
    assert roamcast("--version").lines == [f"roamcast {version('roamcast')}".encode()]


def test_demo():
    done = roamcast("demo", "--users", 5, "--days", 5)
    assert orjson.loads(b"".join(done.lines))["places"]
    assert "18,000 events" in done.said and "accuracy" in done.said


def test_replay_writes_where_it_is_told_and_takes_settings_from_the_environment(
    simulated, tmp_path
):
    out, visits = tmp_path / "forecasts.jsonl", tmp_path / "visits.jsonl"
    environment = {**os.environ, "ROAMCAST_MODEL": "markov", "ROAMCAST_KAFKA": "localhost:1"}
    done = roamcast("replay", simulated, "--out", out, "--visits-out", visits, env=environment)
    forecasts, visits = (path.read_bytes().splitlines() for path in (out, visits))
    assert not done.lines
    assert f"{len(visits):,} visits, {len(forecasts):,} forecasts" in done.said
    assert orjson.loads(forecasts[0])["model"] == "markov"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("replay missing.csv", "cannot read missing.csv: No such file"),
        ("evaluate {trace} --rows-out {trace}", "already an input"),
        ("replay {trace} --out forecasts.xlsx", "use one of .csv"),
        ("replay {trace} --column lat", "such as lat=Y"),
        ("replay {trace} --timezone Mars", "a name such as Europe/Paris"),
        ("replay {trace} --out no/such/folder.jsonl", "cannot write"),
        ("replay {trace} --zone-m 900", "--zone-m must be one of 800, 1000, 2000, 4000"),
        ("replay {trace} --speed 2", "goes with --kafka"),
        ("subscribe --kafka localhost", "must be HOST:PORT"),
        ("subscribe --kafka 127.0.0.1:{closed}", "no Kafka broker answers"),
        ("worker --kafka 127.0.0.1:{closed} --state localhost", "--state must be a URL"),
        ("simulate --users 100000 --days 100 --out a.csv", "use fewer"),
    ],
)
def test_an_error_is_one_line_that_says_what_to_do(arguments, message, simulated, tmp_path):
    arguments = arguments.format(trace=simulated, closed=free_port()).split()
    (line,) = roamcast(*arguments, fails=True, cwd=tmp_path).said.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_the_command_line_loads_nothing_heavy():
    code = "import sys, roamcast.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "numba", "polars", "river", "faust", "redis"} & set(loaded)
