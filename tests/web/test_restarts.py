"""What `serve` keeps from one start to the next, and its backup."""

import time

from tests.support.helpers import days_of, event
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
