"""The tables for research, and importing history into a state file."""

import math

import orjson
import polars as pl
import pytest

from roamcast import Forecaster
from tests.support.helpers import event, roamcast
from tests.support.vans import at_s, depot_file, rounds, until


@pytest.mark.parametrize("origin", [(45.764, 4.8357), (-17.0, 179.99)])
def test_the_tables_have_the_values_that_their_definitions_give(origin):
    forecaster = Forecaster("markov")
    for hour, east_m in enumerate([0, 4000, 0, 0]):
        place, end_s = "ab"[bool(east_m)], event(60 * hour + 40)["time"]
        forecaster.learn_one(event(60 * hour, east_m, origin=origin, place=place, until=end_s))
    forecaster.learn_one(event(30, user="v", place="a"))
    trips = forecaster.trips().select("from_place", "to_place", "duration_s", "distance_m", "move")
    assert trips.rows()[:2] == [("a", "b", 1200, 4000, "explore"), ("b", "a", 1200, 4000, "return")]
    places = forecaster.places().select("user", "place", "visits", "stayed_s").rows()
    assert len(trips) == 3 and places == [
        ("u", "a", 3, 7200),
        ("u", "b", 1, 2400),
        ("v", "a", 1, None),
    ]
    entropy = round(-0.75 * math.log2(0.75) - 0.25 * math.log2(0.25), 4)
    assert forecaster.users().drop("first", "last").rows() == [
        ("u", 4, 2, 0.5, "scouter", round(math.sqrt((3 * 1000**2 + 3000**2) / 4)), entropy),
        ("v", 1, 1, 1.0, "scouter", 0, 0),
    ]


def test_nobody_gives_empty_tables_with_the_same_columns():
    empty, one = Forecaster("markov"), Forecaster("markov")
    one.learn_one(event(0, place="a"))
    for name in "trips", "places", "users":
        assert getattr(empty, name)().equals(getattr(one, name)().clear())


def test_an_import_in_two_parts_gives_the_state_and_the_tables_of_one_replay(tmp_path):
    events, state = rounds(2, 6), tmp_path / "state.db"
    first = until(events, at_s(3, 12))
    for name, part in ("all", events), ("first", first), ("rest", events[len(first) :]):
        pl.DataFrame(part).write_csv(tmp_path / f"{name}.csv")
    settings = "--model", "markov", "--places", depot_file(tmp_path)
    roamcast("replay", tmp_path / "none.csv", "--state", state, "--visits", "cells", fails=True)
    assert not roamcast("replay", tmp_path / "first.csv", "--state", state, *settings).lines
    roamcast("replay", tmp_path / "rest.csv", "--state", state)  # The settings are remembered.
    names = "stays", "trips", "places", "users"
    outputs = [part for name in names for part in (f"--{name}-out", tmp_path / f"{name}.parquet")]
    lines = roamcast("replay", tmp_path / "all.csv", *settings, *outputs).lines
    loaded = Forecaster.load(state, places=settings[-1])
    assert loaded.predict_one("van-1").id == orjson.loads(lines[-1])["id"]
    for name in names:
        assert getattr(loaded, name)().equals(pl.read_parquet(tmp_path / f"{name}.parquet"))
    again = roamcast("replay", tmp_path / "all.csv", "--state", state, fails=True)
    assert "nothing was stored" in again.said


@pytest.mark.exhaustive
def test_trackintel_reads_the_stays(simulated, tmp_path):
    trackintel = pytest.importorskip("trackintel", reason="`make bench` installs it")
    roamcast("replay", simulated, "--stays-out", path := tmp_path / "stays.csv")
    stays = trackintel.read_staypoints_csv(path, index_col=False, crs="EPSG:4326")
    assert len(stays.generate_locations()[0]) == len(pl.read_csv(path))
