"""The Python API, and the manual's examples of it."""

import doctest
import re
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

import msgspec
import numpy as np
import orjson
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast import Event, Forecaster, Publisher, RoamcastError, subscribe
from roamcast.stream.engine import stateful
from tests.support.helpers import days_of, event, roamcast, run
from tests.support.strategies import STREAMS, cut

ROOT = Path(__file__).parents[2]


def plain(forecasts):
    return [(f.id, f.p_explore, msgspec.to_builtins(f.places)) for f in forecasts]


def essentials(forecasts):
    return [(f["id"], f["p_explore"], f["places"]) for f in forecasts]


@settings(max_examples=25)
@given(events=STREAMS, data=st.data())
def test_saving_loading_and_asking_change_nothing(events, data, tmp_path_factory):
    path, forecaster, made = tmp_path_factory.mktemp("api") / "state.db", Forecaster(zone_m=800), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stateful, "CACHED_TRACKERS", 2)
        patch.setattr(stateful, "CACHED_HISTORIES", 2)
        for part in cut(events, data):
            for each in part:
                made += forecaster.learn_one(each)
                forecaster.predict_one(each["user"], at="2200-01-01")
            forecaster.save(path)
            forecaster = Forecaster.load(path)
    assert plain(made) == essentials(run(events, zone_m=800).forecasts)


def test_frames_of_either_kind_give_what_replay_does(town):
    expected = essentials(map(orjson.loads, roamcast("replay", town).lines))
    rows = pl.read_parquet(town).rename({"user": "uid", "lon": "lng"})
    assert essentials(Forecaster().learn_many(rows).to_dicts()) == expected
    frame = pd.DataFrame(rows.to_dict(as_series=False)).astype({"category": "category"})
    frame["time"] = frame["time"].dt.tz_convert("Europe/Paris")
    forecasts = Forecaster().learn_many(frame.set_index("time"))
    assert essentials(forecasts.to_dict("records")) == expected
    assert str(forecasts["time"].dt.tz) == "UTC"


def test_an_event_may_hold_the_scalars_of_numpy_and_pandas():
    row = {"user": np.int64(7), "time": pd.Timestamp("2024-05-01 08:00+02:00"), "place": "a"}
    row |= {"lat": np.float32(45.5), "lon": np.float64(4), "until": pd.NaT, "category": np.nan}
    (forecast,) = Forecaster().learn_one(pd.Series(row))
    assert (forecast.user, forecast.time) == ("7", datetime(2024, 5, 1, 6, tzinfo=UTC))


def test_a_malformed_event_raises_and_a_late_one_is_counted():
    forecaster = Forecaster()
    with pytest.raises(RoamcastError, match="missing required field `time`"):
        forecaster.learn_one({"user": "u"})
    assert [forecaster.learn_one(event(minute)) for minute in (0, 5, 3)] == [[]] * 3
    assert forecaster.summary.rejections == {"late": 1} and forecaster.predict_one("u") is None


def test_a_forecast_from_a_bad_clock_goes_when_that_is_undone():
    forecaster = Forecaster()
    for each in *days_of("u"), event(600_000, place="misdated"):
        forecaster.learn_one(each)
    assert forecaster.predict_one("u").at.place == "misdated"
    for minute in range(9000, 9003):
        forecaster.learn_one(event(minute))
    assert forecaster.predict_one("u").at.place == days_of("u")[-1]["place"]


def test_a_forgotten_user_leaves_nothing_in_the_file(tmp_path):
    forecaster, others = Forecaster(), Forecaster()
    for each in days_of("other"):
        forecaster.learn_one(each), others.learn_one(each)
    for each in days_of("secret"):
        forecaster.learn_one(each)
    forecaster.save(path := tmp_path / "state.db")
    others.save(tmp_path / "others.db")
    assert b"secret" in path.read_bytes()
    roamcast("forget", "secret", "--state", path)
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.iterdir())
    counts = [
        sqlite3.connect(p).execute("SELECT * FROM counts").fetchall()
        for p in (path, tmp_path / "others.db")
    ]
    assert counts[0] == counts[1] != []


def test_another_file_is_neither_loaded_nor_saved_over(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    sqlite3.connect(tmp_path / "other.db").execute("CREATE TABLE mine (a)")
    for path in tmp_path.iterdir():
        before = path.read_bytes()
        for use in Forecaster().save, Forecaster.load:
            with pytest.raises(RoamcastError, match="cannot use"):
                use(path)
        assert path.read_bytes() == before


def test_hgarn_forecasts_beside_the_model(town, model_folder):
    forecasts = Forecaster(hgarn=model_folder).learn_many(pl.read_parquet(town))
    expected = roamcast("replay", town, "--hgarn", model_folder).lines
    assert forecasts["id"].to_list() == [orjson.loads(line)["id"] for line in expected]


def test_typed_clients(live):
    events = days_of("u")
    live.worker("--model", "markov")
    with Publisher(live.kafka, live.namespace) as publisher:
        with pytest.raises(RoamcastError, match="event 2 is malformed"):
            publisher.publish_many([event(-9), {}])
        publisher.publish_many(Event(**each) for each in events)
    live.wait_for(len(events))
    forecasts = subscribe(live.kafka, live.namespace, from_start=True, idle_s=1)
    assert plain(forecasts) == essentials(run(events, model="markov").forecasts) != []


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/outlook.md"])
def test_the_manuals_examples_run(page, kafka, tmp_path):
    roamcast("simulate", "--users", 5, "--days", 5, "--out", tmp_path / "city.csv")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    code = "\n".join(examples).replace("127.0.0.1:9092", kafka)
    assert b"user-1" in subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)


@pytest.mark.parametrize("module", ["forecaster", "models.base", "testing"])
def test_the_examples_in_docstrings_run(module):
    failed, attempted = doctest.testmod(import_module(f"roamcast.{module}"))
    assert attempted and not failed


def test_a_row_may_have_missing_values_and_fields_that_json_cannot_hold():
    plain = event(0, place="depot")
    row = plain | {"accuracy_m": pd.NA, "geometry": object(), "embedding": np.arange(3)}
    assert Forecaster("markov").learn_one(row) == Forecaster("markov").learn_one(plain) != []
    with pytest.raises(RoamcastError, match="lat"):
        Forecaster("markov").learn_one(plain | {"lat": object()})
