"""What `serve` keeps from one start to the next, and its backup."""

import stat
import sys
import time

import orjson
import psutil
import pytest

from roamcast import Forecaster
from tests.support.helpers import LYON, days_of, event, roamcast, stay
from tests.support.servers import serving

QUICK = "--model", "markov"


def test_a_retried_post_does_not_undo_an_erasure(tmp_path):
    with serving(tmp_path, *QUICK) as http:
        http.post(days_of("secret"))
        http.ask("DELETE", "/users/secret")
    with serving(tmp_path) as http:
        reply = http.post([*days_of("secret"), event(0, user="other", lat=99), *days_of("other")])
        assert sorted(r["reason"] for r in reply["rejections"]) == ["forgotten"] * 6 + [
            "out_of_range"
        ]
        assert reply["accepted"] == 6 and http.ask("GET", "/users/secret")[0] == 404
        assert not any(b"secret" in file.read_bytes() for file in tmp_path.glob("*.db*"))
        http.post(event(0, user="secret", place="a") | {"time": time.time() + 1})
        assert http.get("/users/secret/forecast")["visit"] == 1
        http.post(ahead := event(0, user="fast clock", place="a") | {"time": time.time() + 300})
        http.ask("DELETE", "/users/fast%20clock")
        assert http.post(ahead)["accepted"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a process's written bytes")
def test_an_erasure_writes_far_less_than_the_state_file_holds(tmp_path):
    with serving(tmp_path, *QUICK) as http:
        for first in range(0, 3000, 100):
            http.post([each for n in range(first, first + 100) for each in days_of(f"user {n}")])
        http.ask("DELETE", "/users/nobody")  # This empties the write-ahead log.
        before = (server := psutil.Process(http.process.pid)).io_counters().write_chars
        assert http.ask("DELETE", "/users/user%207")[0] == 200
        written = server.io_counters().write_chars - before
    assert written < max(file.stat().st_size for file in tmp_path.glob("*.db")) / 10


def test_tokens_and_named_places_stay_until_they_are_reset(tmp_path):
    point = {"type": "Point", "coordinates": LYON[::-1]}
    depot = {"type": "Feature", "geometry": point, "properties": {"name": "depot", "radius_m": 99}}
    (places := tmp_path / "places.geojson").write_bytes(
        orjson.dumps({"type": "FeatureCollection", "features": [depot]})
    )
    with serving(tmp_path, *QUICK, "--token", "owner", "--post-token", "phone", "--places", places):
        pass
    with serving(tmp_path) as http:
        http.post(stay(0, 15), "/?token=phone")
        assert http.get("/users/u/forecast?token=owner")["at"]["place"] == "depot"
        assert [http.ask("GET", f"/users/u?token={t}")[0] for t in ("", "phone")] == [401, 403]
    assert not any(b"phone" in file.read_bytes() for file in tmp_path.glob("*.db*"))
    assert (
        "must differ" in roamcast("serve", "--post-token", "owner", fails=True, cwd=tmp_path).said
    )
    places.unlink()
    assert "--reset-options" in roamcast("serve", fails=True, cwd=tmp_path).said
    with serving(tmp_path, *QUICK, "--reset-options") as http:
        assert http.get("/users/u")["user"] == "u"


def test_a_backup_of_a_running_server_has_every_post_that_it_answered(tmp_path):
    copy = tmp_path / "copy.db"
    with serving(tmp_path, *QUICK, "--token", "owner") as http:
        http.post(days_of("u"), "/?token=owner")
        options = "--server", http.url, "--token", "owner"
        assert "401" in roamcast("backup", copy, *options[:2], fails=True).said
        assert (
            "own state" in roamcast("backup", tmp_path / "roamcast.db", *options, fails=True).said
        )
        roamcast("backup", copy, *options)
        assert stat.S_IMODE(copy.stat().st_mode) == 0o600
        assert orjson.loads(orjson.dumps(Forecaster.load(copy).export("u"))) == http.get(
            "/users/u?token=owner"
        )
        http.post(days_of("v"), "/?token=owner")
    assert not list(tmp_path.glob(".*"))
