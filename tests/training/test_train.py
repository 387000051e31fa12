"""From traces to a model folder, and the commands that read one."""

import subprocess
import sys
import tracemalloc

import numpy as np
import orjson
import polars as pl
import pytest
import torch

from roamcast.evaluation import hgarn_protocol, results
from roamcast.evaluation.protocol import stream_trial, visits_in
from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn import folder, training
from roamcast.models.hgarn.config import PAPER, Config
from roamcast.models.settings import Settings
from roamcast.simulation import simulate
from roamcast.traces import table
from roamcast.traces.places import read_points
from roamcast.traces.read import read
from roamcast.training import activities, dataset, graph
from roamcast.training.fit import CHECKPOINT_FILE, Fit
from roamcast.training.inspection import attention_between_activities
from tests.support.helpers import START_S, event, metres, roamcast
from tests.support.networks import TINY


@pytest.fixture(scope="module")
def data(town):
    return dataset.number(dataset.training_visits(read([town]).rows, Settings(), None), TINY, "")


def fitted(data, out, *runs, seed=0):
    """The model's id, after a process of so many epochs for each of `runs`."""
    out.mkdir()
    for epochs in runs:
        fit = Fit(data, TINY, seed, out)
        for _ in range(epochs):
            fit.epoch(lambda _: None)
    fit.finish(lambda _: None)
    assert not (out / CHECKPOINT_FILE).exists()
    return folder.load(out).id


def test_training_is_seeded_and_resumes_as_if_never_interrupted(data, tmp_path):
    whole = fitted(data, tmp_path / "whole", 2)
    assert fitted(data, tmp_path / "resumed", 1, 1) == whole
    assert fitted(data, tmp_path / "other", 2, seed=1) != whole


def test_another_runs_checkpoint_is_not_taken_up(data, tmp_path):
    Fit(data, TINY, 0, tmp_path).epoch(lambda _: None)
    assert [Fit(data, TINY, seed, tmp_path).progress.epochs for seed in (0, 1)] == [1, 0]


def test_locations_are_linked_if_they_are_within_the_radius():
    rng = np.random.default_rng(0)
    spots = [event(0, *rng.uniform(-2000, 2000, 2), origin=(70, 180)) for _ in range(60)]
    locations = pl.DataFrame(spots).with_columns(activity=1, hour=0)
    edges = graph.build(locations, locations, 2, PAPER).locations
    linked = set(zip(*(side.tolist() for side in edges.into(torch.arange(61))), strict=True))
    numbered = list(enumerate(spots, 1))
    assert linked == {(i, j) for i, a in numbered for j, b in numbered if 1 < metres(a, b) < 1000}


def test_locations_share_more_groups_the_more_alike_they_are():
    spots = [event(0, east_m) for east_m in (0, 0, 2000, 900_000)]
    locations = pl.DataFrame(spots).with_columns(activity=pl.Series([1, 1, 1, 2]), hour=0)
    groups = graph.build(locations, locations, 3, Config()).groups.sources.view(5, -1)
    unknown, _, twin, nearby, far = (groups == groups[1]).sum(1).tolist()
    assert unknown == far == 0 < nearby < twin == groups.shape[1]


def test_a_graph_of_100_000_places_is_small():
    lat, lon = np.random.default_rng(0).uniform(45, 45.1, (2, 100_000))
    locations = pl.DataFrame({"lat": lat, "lon": lon, "activity": 1, "user": "u", "hour": 0})
    tracemalloc.start()
    edges = graph.build(locations, locations, 2, Config()).locations
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(edges.sources) > 1_500_000 and peak < 200 << 20


def test_plain_stays_get_an_activity_from_their_use_or_the_nearest_point(tmp_path):
    def stay(hour, hours, east_m):  # Lyon's clocks say 08:00 on a Wednesday at the start
        return event(60 * (hour - 8), east_m, until=START_S + 3600 * (hour + hours - 8))

    stays = [stay(9, 8, 0), stay(17.5, 0.25, 2000), stay(18, 2, 4000), stay(21, 10, 6000)]
    trace, points = tmp_path / "stays.jsonl", tmp_path / "points.csv"
    trace.write_bytes(b"\n".join(map(orjson.dumps, stays)))
    near = [event(0, 4100, category="gym"), event(0, 2300, category="too far")]
    pl.DataFrame(near).write_csv(points)
    visits = visits_in(read([trace]).rows, Settings())[0]
    for given, third in (None, "other"), (read_points(points), "gym"):
        found = activities.with_activities(visits, given)["activity"].to_list()
        assert found == ["working hours", "short stop", third, "night"]


def test_it_is_scored_beside_the_others(town, model_folder):
    (line,) = roamcast(
        "evaluate", town, "--model", "markov", "--hgarn", model_folder, "--json"
    ).lines
    models = orjson.loads(line)["moments"]["arrived"]
    hgarn, markov = (models[name]["places"]["all"] for name in ("hgarn", "markov"))
    assert hgarn["moves"] == markov["moves"] > 300
    assert hgarn["recall@1"]["value"] > 0.9 * markov["recall@1"]["value"]
    assert models["hgarn"]["activity"]["accuracy"]["value"] > 0.3


def test_no_model_is_scored_on_what_hgarn_was_trained_on(town, model_folder):
    events, trained = read([town]).rows, folder.load(model_folder)
    with pytest.raises(RoamcastError, match="trained on every visit"):
        results.evaluate(
            "stream", stream_trial(events, Settings(), early=True), ["markov"], trained
        )
    trial = stream_trial(events, Settings())
    until_ms = trial.visits.filter("scored")["time"].median()
    trained.vocabulary.trained_until_ms[:] = [int(until_ms)] * len(trained.vocabulary.users)
    figures, rows, *_ = results.evaluate("stream", trial, ["markov"], trained)
    assert rows["next_time"].min() > until_ms and set(rows["model"]) == {"hgarn", "markov"}
    assert figures["counts"]["not scored, as HGARN knew them"] > 100


def test_the_papers_hold_out_ends_before_each_users_test_sessions(check_ins):
    events = read([check_ins]).rows
    tested = hgarn_protocol.prepare(events, Settings())[0].filter(split="test")
    learned = dataset.training_visits(events, Settings(), "hgarn")
    ends = learned.group_by("user").agg(until=pl.col("time").max())
    assert (
        len(tested.join(ends, "user").filter(pl.col("time") > pl.col("until"))) == len(tested) > 0
    )


def test_too_little_to_learn_from_is_refused(town):
    visits = dataset.training_visits(read([town]).rows, Settings(), None)
    with pytest.raises(RoamcastError, match="too few"):
        dataset.number(visits[:30], TINY, "")
    with pytest.raises(RoamcastError, match="three different weeks"):
        dataset.number(visits.filter(pl.col("visit") <= 12), PAPER, "")
    with pytest.raises(RoamcastError, match="new category"):
        dataset.number(visits.with_columns(category=pl.lit("a")), Config(explorative=True), "")


def test_an_explorative_model_learns_to_expect_new_places(town, tmp_path):
    with pytest.raises(RoamcastError, match="could name no new place"):
        few = dataset.training_visits(read([town]).rows, Settings(), None)
        dataset.number(few, Config(explorative=True), "")
    rows = pl.concat(map(simulate.stays_of, simulate.lives(120, 14, 0)))
    table.with_dates(rows).write_parquet(city := tmp_path / "city.parquet")
    roamcast("hgarn", "train", city, "--explorative", "--epochs", 2, "--out", tmp_path)
    trained = folder.load(tmp_path)
    visits = dataset.training_visits(read([city]).rows, Settings(), None)
    data, config = dataset.number(visits, Config(), "").sequences, trained.model.config
    plan = training.batches(data, data.held_out, config, np.random.default_rng(0))
    recalled = torch.cat([said.recalled for said in training.forecasts(trained.model, data, plan)])
    assert config.explorative and recalled[:, -1].exp().mean() > 0.5


def test_the_attention_between_activities_is_a_share_of_one(model_folder):
    rows = attention_between_activities(folder.load(model_folder))
    replica = rows.group_by("activity").agg(pl.col("^head_.*$").sum()).drop("activity").to_numpy()
    assert replica.shape[1] == 2 and len(replica) > 1 and ((replica > 0) & (replica < 1)).all()


def test_a_missing_damaged_or_later_model_is_refused(model_folder, tmp_path):
    path = tmp_path / folder.MODEL_FILE
    with pytest.raises(RoamcastError, match="holds no model"):
        folder.load(tmp_path)
    path.write_bytes((model_folder / folder.MODEL_FILE).read_bytes()[:-9])
    with pytest.raises(RoamcastError, match="damaged"):
        folder.load(tmp_path)
    folder.write(path, {}, folder.read(model_folder / folder.MODEL_FILE)[1])
    with pytest.raises(RoamcastError, match="damaged"):
        folder.load(tmp_path)
    folder.write(path, {}, {"format": folder.FORMAT + 1})
    with pytest.raises(RoamcastError, match="upgrade"):
        folder.load(tmp_path)


@pytest.mark.parametrize(
    ("imported", "absent"),
    [
        (
            "roamcast.cli, roamcast.stream.worker.locations_job, roamcast.evaluation.results",
            "torch",
        ),
        (
            "tests.test_scorer, benchmarks.hgarn, roamcast.models.hgarn.folder",
            "numba polars pytest",
        ),
    ],
)
def test_the_main_worker_and_the_network_need_nothing_of_each_others(imported, absent):
    program = f"import sys, {imported}; sys.exit(any(map(sys.modules.get, {absent.split()})))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
