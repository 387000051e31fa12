"""A user's own model in a real worker and in `serve`, through a failure and a restart."""

from pathlib import Path

import polars as pl
import pytest

from roamcast.web.service import MODEL_FAILED
from tests.support import servers
from tests.support.helpers import CHECK_INS, roamcast
from tests.support.own_models import COUNTING, moves_in


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))


def test_a_worker_stops_at_a_failure_and_a_mended_one_misses_nothing(live, tmp_path, monkeypatch):
    pl.DataFrame(CHECK_INS[:2]).write_parquet(path := tmp_path / "old.parquet")
    where = "--state", live.state, "--namespace", live.namespace
    roamcast("replay", path, "--model", COUNTING, *where, "--partitions", 1)
    live.produce(CHECK_INS[2:])
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_AT", "b")
        failing = live.worker("--model", COUNTING)
    assert failing.process.wait(120) == 1
    said = failing.log.read_text()
    assert "roamcast: model Counting failed in predict_one" in said and "Traceback" not in said

    http = live.worker("--model", COUNTING).http()
    live.wait_for(8)
    assert list(map(moves_in, live.forecasts())) == [(n, n) for n in range(2, 10)]
    assert moves_in(http.get("/users/u/forecast")) == (9, 9)


def test_serve_stores_events_through_a_failure_and_carries_on_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL_AT", "b")
    with servers.serving(tmp_path, "--model", COUNTING) as server:
        assert server.post(CHECK_INS[:2])["accepted"] == 2
        assert server.ask("GET", "/healthz") == (503, {"status": MODEL_FAILED})
        assert "ZeroDivisionError: on purpose" in server.log.read_text()
        assert server.ask("GET", "/users/u/forecast") == (503, {"error": MODEL_FAILED})
        server.post(CHECK_INS[2])
        assert server.get("/healthz") == {"status": "ok"}
    assert "give that model again" in roamcast("serve", fails=True, cwd=tmp_path).said
    with servers.serving(tmp_path, "--model", COUNTING) as server:
        server.post(CHECK_INS[3])
        assert moves_in(server.get("/users/u/forecast")) == (3, 3)
