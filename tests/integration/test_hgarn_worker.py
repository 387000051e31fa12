"""The HGARN worker as a real process, behind the main one."""

import shutil
from dataclasses import replace

import orjson
import polars as pl

from roamcast.models.hgarn import folder
from tests.support.deployment import assert_alike, by_user
from tests.support.helpers import roamcast
from tests.support.servers import wait_until


def hgarn_in(lines):
    return [f for f in map(orjson.loads, by_user(lines)) if f["model"] == "hgarn"]


def test_it_equals_replay_across_a_kill_and_a_new_model(live, town, model_folder, tmp_path):
    watched, rows = tmp_path / "model", pl.read_parquet(town)
    shutil.copytree(model_folder, watched)
    worker = live.worker("--deadline-ms", 200, "--batch", 5000, hgarn=watched)
    live.worker("--model", "markov")
    live.send(rows[:400])
    live.wait_for(400, ":hgarn")
    worker.process.kill()
    live.send(rows[400:800])
    live.wait_for(800)  # the main worker does not wait

    worker = live.worker("--batch", 7, hgarn=watched)
    before = hgarn_in(roamcast("replay", town, "--model", "markov", "--hgarn", watched).lines)
    live.wait_for(800, ":hgarn")
    trained = folder.load(watched)
    (watched / folder.MODEL_FILE).unlink()
    wait_until(lambda: "keeping model" in worker.log.read_text(), "a word of the missing model")
    trained.model.embeddings["hour"].data *= -1
    folder.save(watched, replace(trained, id=""))
    wait_until(lambda: worker.log.read_text().count("scoring with") == 2, "the new model")
    live.send(rows[800:])
    after = hgarn_in(roamcast("replay", town, "--model", "markov", "--hgarn", watched).lines)
    live.wait_for(len(rows), ":hgarn")
    assert worker.stop() == 0

    visits_before = dict(rows[:800]["user"].value_counts().iter_rows())
    expected = [
        old if old["visit"] <= visits_before[old["user"]] else new
        for old, new in zip(before, after, strict=True)
    ]
    assert before != expected != after
    sent = live.read()
    assert_alike(hgarn_in(sent), expected)
    assert len(sent) == 2 * len(rows)
