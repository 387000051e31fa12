"""The HTTP API, on `serve` and on workers."""

import asyncio
import base64
import signal
import socket
import stat
import time
from itertools import islice
from unittest.mock import Mock
from urllib.parse import quote

import apsw
import jsonschema
import openapi_spec_validator
import orjson
import pytest
from asyncapi3 import AsyncAPI3
from msgspec.structs import replace

from roamcast import Forecaster
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.state.sqlite import SqliteStore
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.kafka.cluster import TOPICS
from roamcast.stream.messages.decoding import decode_objects
from roamcast.stream.monitoring import monitor
from roamcast.stream.monitoring.accuracy import Scores
from roamcast.web.embedded_service import EmbeddedService
from roamcast.web.errors import Unavailable
from tests.support import brokers, servers, writers
from tests.support.helpers import START_S, errand, event, roamcast, run, stay
from tests.support.samples import FEEDS, FIXES
from tests.support.servers import serving, wait_until


def day_of(user):
    spots_m = [0, 3000, 0, 6000, 0, 3000]
    return [
        f for i, m in enumerate(spots_m) for f in stay(60 * i, 60 * i + 50, m, user=user, every=2)
    ]


def path_of(user):
    return f"/users/{quote(user, safe='')}"


def streamed(reply):
    return (orjson.loads(line[6:]) for line in reply if line.startswith(b"data: "))


def conforms(value, schema, spec):
    """Every field of a real message must be in the specification, too."""
    schemas = spec["components"]["schemas"]
    closed = {name: each | {"additionalProperties": False} for name, each in schemas.items()}
    jsonschema.validate(value, schema | {"components": {"schemas": closed}})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("serve"), "--model", "stmp-psp") as http:
        yield http


@pytest.mark.parametrize("user", ["van/7", "Zoé 100%", "a/forecast", "two\nlines"])
def test_a_user_is_posted_asked_about_and_forgotten(server, user):
    expected = run(day_of(user), model="stmp-psp").forecasts
    with server.open("GET", f"/predictions?user={quote(user)}") as stream:
        server.post(day_of("other" + user))
        assert server.post(day_of(user)[::-1])["accepted"] == len(day_of(user))
        assert list(islice(streamed(stream), len(expected))) == expected
    assert server.get(path_of(user) + "/forecast") == expected[-1]
    asked = server.get(path_of(user) + "/forecast?at=2024-05-02T08:00:00+02:00")
    assert (asked["trigger"], asked["time"]) == ("asked", "2024-05-02T06:00:00Z")
    assert server.get(path_of(user))["history"]["n_visits"] == 6
    assert server.ask("DELETE", path_of(user)) == (200, {"known": True})
    assert (
        server.ask("GET", path_of(user))[0]
        == server.ask("GET", path_of(user) + "/forecast")[0]
        == 404
    )


def test_each_tracker_gets_the_reply_that_it_expects(server):
    fixes = FIXES[:60]
    for message in writers.owntracks(fixes):
        assert server.post(message, X_Limit_U="own", X_Limit_D="phone") == []
    assert server.post(b"") == []
    assert server.post(writers.overland(fixes), "/locations?user=overland")["result"] == "ok"
    assert server.post({"locations": [5]})["result"] == "ok"
    server.post(writers.json_lines(FEEDS["traccar"][:61]).encode())
    for fix in fixes:
        where, time_s = f"lat={fix['lat']}&lon={fix['lon']}", writers.seconds(fix)
        server.get(f"/?id=osmand&{where}&timestamp={time_s}000&hdop=12")
        server.post(f"deviceid=logger&{where}&time={writers.iso(fix['time'])}".encode(), "/")
        coords = {"latitude": fix["lat"], "longitude": fix["lon"], "accuracy": -1}
        location = {"timestamp": writers.iso(fix["time"]), "coords": coords}
        server.post({"device_id": "client", "location": location}, "/")
    assert server.get("/?id=osmand&lat=north&lon=4")["rejected"] == 1
    server.post(writers.overland(fixes))
    users = "unnamed", "own/phone", "overland", "007", "osmand", "logger", "client"
    found = [server.get(f"/users/{user}/forecast")["at"] for user in users]
    assert found == found[:1] * len(users)


def test_bad_requests_say_why_and_the_good_part_is_kept(server):
    receipt = server.post(
        [event(0, user="half"), {"user": "half"}, event(1, user="half") | {"lat": 99}]
    )
    assert (receipt["accepted"], receipt["rejected"]) == (1, 2)
    assert [r["reason"] for r in receipt["rejections"]] == ["bad_field", "out_of_range"]
    server.post(event(5, user="half", place="a"))
    for request, status, why in (
        (("POST", "/locations", b"{oops"), 400, "malformed"),
        (("POST", "/locations", b" " * 1_000_001), 413, "1,000,000 bytes"),
        (("GET", "/users/half/forecast?at=soon"), 400, "ISO 8601"),
        (("GET", f"/users/half/forecast?at={START_S}"), 400, "before"),
        (("POST", "/locations", {"_type": "fix", "user": "u"}), 400, "missing"),
        (("POST", "/locations", b"{}\n" * 20_001), 413, "20,000 events"),
        (("POST", "/locations", b"[[]" + b"\n" * 900_000 + b"]"), 400, "Expected"),
        (("GET", "/nowhere"), 404, "not found"),
    ):
        got, body = server.ask(*request)
        assert got == status and why in body["error"]
    assert 'roamcast_rejections_total{reason="not_json"} 1.0' in server.get("/metrics")


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Referer": "https://other.example/"},
        {"Sec_Fetch_Site": "cross-site"},
        {"Sec_Fetch_Site": "same-site"},
    ],
)
def test_another_sites_page_can_neither_read_nor_post(server, headers):
    for request in (
        ("POST", "/locations", event(0, user="forged")),
        ("GET", "/?id=forged&lat=45&lon=4"),
        ("GET", "/map/everyone"),
        ("GET", "/predictions"),
        ("DELETE", "/users/forged"),
    ):
        assert server.ask(*request, **headers)[0] == 403
    assert server.ask("GET", "/users/forged", Origin=server.url)[0] == 404


def test_a_public_address_needs_a_token(tmp_path):
    assert "ROAMCAST_TOKEN" in roamcast("serve", "--host", "0.0.0.0", fails=True, cwd=tmp_path).said
    assert not list(tmp_path.iterdir())


def test_a_token_for_posting_cannot_read(tmp_path):
    with serving(tmp_path, "--token-file", "tokens") as http:
        full, posting = (line.split("=")[1] for line in (tmp_path / "tokens").read_text().split())
        for name in "tokens", "roamcast.db":
            assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600
        assert http.ask("POST", "/locations", event(0))[0] == 401
        http.post(event(0, place="a"), f"/locations?token={posting}")
        assert [http.post(event(-9), f"/?token={t}")["rejected"] for t in (posting, full)] == [0, 1]
        http.post(
            event(1), Authorization="Basic " + base64.b64encode(f"u:{posting}".encode()).decode()
        )
        for path in (
            "/users/u",
            "/users/u/forecast",
            "/users/u/stays",
            "/predictions",
            "/corrections",
            "/backup",
            "/metrics",
            "/map/everyone",
            "/map/user?id=u",
        ):
            for token, status in ("", 401), ("wrong", 401), (posting, 403), (full, 200):
                with http.open("GET", path, Authorization=f"Bearer {token}") as reply:
                    assert reply.status == status, (path, token)
        assert http.ask("DELETE", f"/users/u?token={posting}")[0] == 403
        assert http.get("/healthz") == {"status": "ok"}


def test_nothing_acknowledged_is_lost_to_kill_9(tmp_path):
    events = sorted((e for user in "abc" for e in day_of(user)), key=lambda e: e["time"])
    for start, end in (0, 100), (100, 290), (290, None):
        with serving(tmp_path) as http:
            for event_ in events[start:end]:
                http.post(event_)
            latest = [http.get(f"/users/{user}/forecast") for user in "abc"]
            if not start:
                assert (
                    "in use"
                    in roamcast("export", "a", "--state", tmp_path / "roamcast.db", fails=True).said
                )
    assert latest == list({f["user"]: f for f in run(events).forecasts}.values())
    state = "--state", tmp_path / "roamcast.db"
    assert orjson.loads(roamcast("export", "a", *state).lines[0])["forecast"] == latest[0]
    assert "--dwell-s 600" in roamcast("serve", *state, "--dwell-s", 60, fails=True).said


def test_posts_that_share_a_failed_commit_are_all_refused_and_can_be_sent_again(monkeypatch):
    store = SqliteStore.in_memory(Settings().visit_rule)
    service = EmbeddedService(EmbeddedEngine(store, Settings(), [host_for(Settings())]))

    async def post_both():
        posts = (service.post(decode_objects(day_of(user))) for user in "ab")
        return await asyncio.gather(*posts, return_exceptions=True)

    with monkeypatch.context() as patch:
        patch.setattr(store, "commit", Mock(side_effect=apsw.FullError("disk is full")))
        assert list(map(type, asyncio.run(post_both()))) == [Unavailable] * 2
    assert "disk is full" in service.monitor.health_problem()
    asyncio.run(service.recheck())
    assert service.monitor.health_problem() is None
    assert asyncio.run(post_both()) == [[], []]
    assert store.histories(["a", "b"]).keys() == {"a", "b"} and service.monitor.summary.visits == 12


def test_serve_carries_on_with_a_saved_files_settings_unless_told_otherwise(tmp_path):
    forecaster = Forecaster("stmp-psp", dwell_s=60, zone_m=2000)
    forecaster.learn_one(event(0, place="a"))
    forecaster.save(tmp_path / "roamcast.db")
    with serving(tmp_path, "--zone-m", 800) as http:
        forecast = http.get("/users/u/forecast")
    assert (forecast["model"], forecast["zone"]["side_m"]) == ("stmp-psp", 800)


def test_a_listener_who_does_not_read_holds_nobody_up_and_is_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port)) as slow:
        slow.sendall(b"GET /predictions HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b"200" in slow.recv(20)
        user = "x" * 128
        for part in range(8):
            visits = range(2000 * part, 2000 * (part + 1))
            events = [event(i, user=user, place=f"{i % 10}" * 128) for i in visits]
            assert server.post(events)["accepted"] == 2000
        slow.settimeout(30)
        with slow.makefile("rb") as stream:
            try:
                received = stream.read().count(b"data: ")
            except ConnectionResetError:
                received = 0
        assert received < 16_000


def test_the_specifications_describe_the_real_messages(server):
    openapi, asyncapi = server.get("/openapi.json"), server.get("/asyncapi.json")
    openapi_spec_validator.validate(openapi)
    assert len(AsyncAPI3.model_validate(asyncapi).operations.root) == len(TOPICS)
    numbers = iter(range(100))
    for path, operations in openapi["paths"].items():
        for method in (method for method in operations if method != "parameters"):
            server.post(errand(0, 8000, user=(user := f"spec-{next(numbers)}")))
            body = {"post": [event(0, user=user), 5], "put": {"name": "Yard"}}.get(method)
            place = server.get(f"/users/{user}/forecast")["at"]["place"]
            asked = path.format(user=user, place=place) + f"?place={place}" * ("/eta" in path)
            with server.open(method.upper(), asked, body) as reply:
                kind = reply.headers.get_content_type()
                schema = operations[method]["responses"][str(reply.status)]["content"][kind][
                    "schema"
                ]
                if kind == "application/json":
                    conforms(orjson.loads(reply.read()), schema, openapi)
    made = run(day_of("u"))
    for topic, messages in ("predictions", made.forecasts), ("visits", made.visits):
        for message in messages:
            conforms(
                message, asyncapi["channels"][topic]["messages"]["record"]["payload"], asyncapi
            )


def test_any_worker_answers_for_any_user_even_one_without_a_partition(live):
    workers = [live.worker("--model", "stmp-psp", "--partitions", 1) for _ in range(2)]
    one, other = (worker.http() for worker in workers)
    assert one.port != other.port
    for http in one, other:
        wait_until(lambda http=http: http.ask("GET", "/healthz")[0] == 200, "health")
    expected = run(day_of("a/é"), model="stmp-psp").forecasts
    with one.open("GET", "/predictions") as first, other.open("GET", "/predictions") as second:
        one.post(day_of("a/é"))
        for stream in first, second:
            assert list(islice(streamed(stream), len(expected))) == expected
    for http in one, other:
        assert http.get(path_of("a/é") + "/forecast") == expected[-1]
        assert http.get(path_of("a/é"))["history"]["n_visits"] == 6
        assert http.get("/map/everyone")["users"] == ["a/é"]
        assert len(http.get(f"/map/user?id={quote('a/é')}")["outcomes"]) == 5
    metrics = one.get("/metrics") + other.get("/metrics")
    assert (
        "roamcast_visits_total 6.0" in metrics and 'roamcast_accuracy{model="stmp-psp"' in metrics
    )
    assert other.ask("DELETE", path_of("a/é")) == (200, {"known": True})
    assert one.ask("GET", path_of("a/é") + "/forecast")[0] == 404
    wait_until(lambda: not one.get("/map/everyone")["users"], "the map to forget")


def test_a_worker_without_redis_is_not_healthy(kafka, namespace, tmp_path):
    with (
        servers.redis_server() as (url, redis),
        servers.Worker(kafka, url, namespace, log=tmp_path / "log") as worker,
    ):
        http = worker.http()
        wait_until(lambda: http.ask("GET", "/healthz")[0] == 200, "health")
        redis.send_signal(signal.SIGKILL)
        wait_until(lambda: http.ask("GET", "/healthz")[0] == 503, "the failure to show")
        assert http.ask("GET", "/users/u/forecast")[0] == 503
        assert http.post(event(0))["accepted"] == 1


@pytest.mark.exhaustive
def test_a_worker_without_a_broker_is_not_healthy(state, namespace, tmp_path):
    with (
        brokers.cluster() as (node,),
        servers.Worker(node.address, state, namespace, log=tmp_path / "log") as worker,
    ):
        http = worker.http()
        wait_until(lambda: http.ask("GET", "/healthz")[0] == 200, "health")
        node.kill()
        wait_until(lambda: http.ask("GET", "/healthz")[0] == 503, "the failure to show")
        for _ in range(10):
            time.sleep(0.3)
            assert http.ask("GET", "/healthz")[0] == 503
        assert worker.stop() == 0


def test_a_silent_worker_is_stuck():
    watched = monitor.Monitor()
    watched.alive_at = time.monotonic()
    assert watched.health_problem() is None
    watched.alive_at -= monitor.STUCK_S + 1
    assert "no progress" in watched.health_problem()


def test_falling_accuracy_is_flagged_until_it_recovers():
    scores, visits = Scores(), iter(range(10**6))
    sample = run([event(i, place=p) for i, p in enumerate("ab")], model="markov").output.forecasts[
        1
    ]

    def moves(n, right_of_ten):
        for visit in islice(visits, n):
            at = replace(sample.at, place="a" if visit * 7 % 10 < right_of_ten else "b")
            scores.update([replace(sample, visit=visit, model="m", at=at)])
        return scores.models["m"].is_falling, round(scores.models["m"].place.get(), 1)

    assert [moves(3000, 6), moves(1000, 2), moves(1500, 6)] == [
        (False, 0.6),
        (True, 0.2),
        (False, 0.6),
    ]
