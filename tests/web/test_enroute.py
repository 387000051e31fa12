"""Forecasts on the way through `serve`, a worker, `replay` and `evaluate`."""

import html

import orjson
import polars as pl
import pytest

from roamcast import RoamcastError, subscribe
from roamcast.stream.messages.encoding import encode
from tests.support.helpers import START_S, errand, roamcast, stay
from tests.support.servers import serving, wait_until

# The user ends up ten minutes into their third trip to the same place.
TRIPS = [*errand(0, 8000), *errand(100, 8000), *errand(200, 8000)[:41]]
OPTIONS = "--model", "markov"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("trips") / "trace.jsonl"
    path.write_bytes(b"\n".join(orjson.dumps(event, default=float) for event in TRIPS))
    return path


@pytest.fixture(scope="module")
def replayed(trace):
    roamcast("replay", trace, *OPTIONS, "--enroute-out", out := trace.with_name("enroute.jsonl"))
    return out.read_bytes().splitlines()


def assert_http_equals(replayed, http):
    with http.open("GET", "/enroute?user=u") as stream:
        http.post(TRIPS)
        data = (line[6:].strip() for line in stream if line.startswith(b"data: "))
        assert [next(data) for _ in replayed] == replayed
    assert http.get("/users/u/enroute") == orjson.loads(replayed[-1])
    assert http.ask("GET", "/users/nobody/enroute")[0] == 404
    http.post(stay(241, 260, 4000))
    wait_until(lambda: http.ask("GET", "/users/u/enroute")[0] == 404, "the arrival")


def test_serve_says_what_replay_does(replayed, tmp_path):
    with serving(tmp_path, *OPTIONS) as http:
        assert_http_equals(replayed, http)


def test_a_worker_says_what_replay_does_and_keeps_it_off_the_predictions_topic(replayed, live):
    assert_http_equals(replayed, live.worker(*OPTIONS, "--partitions", 1).http())
    assert live.read("--topic", "enroute")[: len(replayed)] == replayed
    assert {orjson.loads(line)["trigger"] for line in live.read()} == {"arrived", "departed"}
    where = live.kafka, live.namespace
    assert encode(next(subscribe(*where, topic="enroute", from_start=True))) == replayed[0]
    with pytest.raises(RoamcastError, match="topic must be"):
        next(subscribe(*where, topic="visits"))


def test_a_table_has_a_column_for_each_field_of_the_first_place(trace, replayed, tmp_path):
    roamcast("replay", trace, *OPTIONS, "--enroute-out", out := tmp_path / "enroute.csv")
    row, last = pl.read_csv(out).row(-1, named=True), orjson.loads(replayed[-1])
    assert row["next_eta_p50"] == last["places"][0]["eta"]["p50"]
    assert row["from_place"] == last["from"]["place"]
    assert orjson.loads(row["places"])[0]["p"] == row["next_p"]


def test_evaluate_scores_only_trips_that_were_recorded_whole(tmp_path):
    # The user drives to the same place and back at noon each day, and once has no signal.
    days = [[*stay(day - 600, day, every=10), *errand(day, 8000)] for day in range(0, 17_280, 1440)]
    days[-2] = [fix for fix in days[-2] if not 82 < (fix["time"] - START_S) / 60 % 1440 < 94]
    pl.DataFrame(
        [fix for day in days for fix in (*day, *stay(*_evening(day), every=10))]
    ).write_csv(trace := tmp_path / "trace.csv")
    command = "evaluate", trace, "--model", "adaptive"
    figures = orjson.loads(roamcast(*command, "--json").lines[0])
    trips, half = figures["enroute"], figures["enroute"]["half"]
    assert trips["trips"] == figures["counts"]["moves scored"] - 1 == 7
    assert [rule["top1"]["value"] for rule in half["places"].values()] == [1, 1, 1]
    assert all(miss["value"] < 2 for miss in half["eta_miss_min"].values())
    home = trips["heading_home"]
    assert (home["homecomings"], home["foreseen"]["value"]) == (3, 1)
    assert home["false_alarms"]["value"] == 0 and 10 < home["median_warning_min"]["value"] < 20
    assert b"Half way: 7 trips" in roamcast(*command, "--report", page := tmp_path / "r.html").lines
    assert "Accuracy against the trip's progress" in html.unescape(page.read_text())


def _evening(day):
    end = (day[-1]["time"] - START_S) / 60
    return end + 1, end + 735
