"""The relay between real processes: Mosquitto, a receiver, and `serve` or workers."""

import asyncio
import re
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from itertools import batched
from pathlib import Path
from urllib.parse import quote

import orjson
import pytest

from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.relay import home_assistant, mqtt
from roamcast.relay.destinations import Destinations
from roamcast.state.sqlite import SqliteStore
from roamcast.stream import clock
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.messages.decoding import decode_objects
from roamcast.stream.messages.encoding import encode, to_datetime
from roamcast.web.embedded_service import EmbeddedService
from tests.integration.test_kafka_security import certificate
from tests.relay.test_notifications import in_order, learned, notified, one_van
from tests.support.helpers import CHECK_INS, event, roamcast
from tests.support.relaying import SECRET, Mosquitto, Phone, Receiver, retained
from tests.support.servers import free_port, serving, wait_until
from tests.support.vans import at_s, ending_now, until

MARKOV = Settings("markov")
ANNA = "anna/pixel"
ODD = 'a+b/#{{ 1 }}"é'  # This user's id means something in a topic, a template and JSON.


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


def online(broker):
    wait_until(lambda: retained(broker).get("roamcast/status") == b"online", "the relay")


@pytest.fixture(params=["serve", "workers"])
def relayed(request, broker, tmp_path):
    """A function that starts the process with the relay, and yields a client of the API too."""
    options, api = ["--mqtt", broker.url, "--webhook-secret", SECRET], None
    if request.param == "workers":
        live = request.getfixturevalue("live")
        api = live.workers(1, "--partitions", 1)[0].http()
        options += "--kafka", live.kafka, "--state", live.state, "--namespace", live.namespace

    def start(stack, receiver):
        command = ["relay" if api else "serve"]
        http = stack.enter_context(
            serving(tmp_path, *options, "--webhook", receiver.url, command=command)
        )
        wait_until(lambda: http.ask("GET", "/healthz")[0] == 200, "the relay's health")
        return http, api or http

    return start


def test_nothing_is_lost_when_the_broker_the_receiver_or_the_relay_is_killed(relayed, broker):
    events = [each | {"user": ANNA} for each in ending_now(until(one_van(6), at_s(5, 16.85)))]
    output, history = learned(events)
    expected = notified(in_order(output), history)
    ids = {each.id for each in expected if each.type in ("arrived", "departed")}
    parts = batched(events, len(events) // 5 + 1, strict=False)
    receiver, topics = Receiver(), "roamcast/anna%2Fpixel"
    with Phone(broker, f"{topics}/+", name="listener") as phone, ExitStack() as stack:
        http, api = relayed(stack, receiver)
        online(broker)
        with receiver:
            phone.report(next(parts))
            wait_until(lambda: receiver.accepted, "a notification")
        # The trace ends now, and its nights are therefore at any hour.
        depot = f"/users/{ANNA}/places/{history.names[0]}"
        assert api.ask("PUT", depot, {"name": "home"})[1]["label"] == "home"
        assert api.ask("PUT", f"{depot}0", {"name": "x"})[0] == 404
        phone.report(next(parts))
        failing = 'roamcast_relay_failing{to="webhook"} 1'
        wait_until(lambda: failing in http.get("/metrics"), "the receiver to be missed")
        assert http.get("/healthz") and 'waiting{to="webhook"} 0' not in http.get("/metrics")
        phone.report(next(parts))
        http.process.kill()
        wait_until(lambda: retained(broker)["roamcast/status"] == b"offline", "the will")
        phone.report(next(parts))
        http, api = relayed(stack, receiver)
        online(broker)
        broker.crash()
        phone.report(next(parts))

        def has_all(heard):
            kinds = [each["type"] for each in heard if each["timestamp"] > last_arrival]
            return ids <= {each["id"] for each in heard} and "approaching" in kinds

        last_arrival = [n for n in expected if n.type == "arrived"][-1].timestamp.isoformat()[:19]
        with receiver:
            wait_until(lambda: has_all(receiver.accepted), "all posts")
        wait_until(lambda: has_all(phone.on(f"{topics}/events")), "all events")
        assert [name for name in receiver.ids() if name in ids] == [
            n.id for n in expected if n.id in ids
        ]
        # The tracker counts each fix that it has taken, and none twice.
        held = lambda: api.get("/users/anna%2Fpixel")["trackers"][0]["events"]  # noqa: E731
        wait_until(lambda: held() == len(events), "all positions")
        state = wait_until(
            lambda: (s := phone.on(f"{topics}/state")[-1])["place"] == "moving" and s, "a state"
        )
        assert (
            state["next_place"] == "home" and state["heading_home"] > 50 and state["arrives_home"]
        )

        named = api.ask("PUT", f"/users/{ANNA}/places/{history.names[1]}", {"name": "Quarry"})
        assert (
            named[1]["label"] == "Quarry" == api.get("/users/anna%2Fpixel/enroute")["from"]["label"]
        )
        assert len(retained(broker)) == 4
        assert api.ask("DELETE", "/users/anna%2Fpixel")[1] == {"known": True}
        wait_until(
            lambda: list(retained(broker)) == ["roamcast/status"], "the topics to be cleared"
        )


def test_an_erasure_leaves_nothing_in_the_backlog_or_on_a_broker_that_was_away(broker, tmp_path):
    options = "--mqtt", broker.url, "--webhook", Receiver().url, "--model", "markov"
    with serving(tmp_path, *options) as http:
        http.post([each | {"user": user} for each in CHECK_INS for user in (ODD, "secret")])
        wait_until(lambda: len(retained(broker)) == 7, "both users' topics")
        assert len(http.get("/users/secret")["unsent"]) >= len(CHECK_INS)
    roamcast("forget", "secret", "--state", tmp_path / "roamcast.db")
    assert not any(b"secret" in file.read_bytes() for file in tmp_path.glob("roamcast.db*"))
    receiver = Receiver((tmp_path / "roamcast.db.webhook-secret").read_text())
    with receiver, serving(tmp_path, *options[:3], receiver.url) as http:
        wait_until(lambda: len(retained(broker)) == 4, "one user's topics")
        wait_until(lambda: len(receiver.ids()) == len(CHECK_INS), "the backlog")
        assert {each["user"] for each in receiver.accepted} == {ODD}
        (device,) = (orjson.loads(v) for t, v in retained(broker).items() if t.endswith("/config"))
        assert device["device"]["name"] == ODD
        assert device["state_topic"] == f"roamcast/{quote(ODD, safe='')}/state" in retained(broker)

        # A redirect is not followed.
        receiver.status = lambda _: 307
        http.post(event(2000, user=ODD, place="a"))
        wait_until(lambda: "answers 307" in http.log.read_text(), "the redirect")
        assert 'roamcast_relay_waiting{to="webhook"} 1.0' in http.get("/metrics")


def test_tls_a_password_and_a_topic_that_speaks_only_for_its_user(tmp_path):
    (cert, key), passwords, word = certificate(tmp_path, "broker"), tmp_path / "passwords", "p@ss/#"
    subprocess.run(["mosquitto_passwd", "-c", "-b", passwords, "me", word], check=True)
    settings = f"certfile {cert}", f"keyfile {key}", f"password_file {passwords}"
    with Mosquitto(tmp_path, *settings) as broker:
        url = f"mqtts://me:{quote(word, safe='')}@127.0.0.1:{broker.port}"
        with (
            Phone(broker, "roamcast/status", login=("me", word), ca=cert) as phone,
            serving(tmp_path, "--mqtt", url, "--mqtt-ca", cert, "--model", "markov") as http,
        ):
            wait_until(lambda: phone.heard, "the relay")
            phone.publish("owntracks/eve/x", [b"\xff", orjson.dumps(event(0, user=ANNA))])
            phone.report([event(0)], "eve/x")
            wait_until(lambda: http.ask("GET", "/users/eve/x")[0] == 200, "the fix")
            assert http.ask("GET", f"/users/{ANNA}")[0] == 404
            assert {each["user"] for each in http.get("/rejections")} == {"eve/x"}

        async def connect(url, ca):
            async with mqtt.connected(
                mqtt.reader("a"), url, mqtt.tls_context(Destinations(url, ca))
            ):
                pass

        with pytest.raises(ConnectionError, match="certificate verify failed"):
            asyncio.run(connect(url, None))
        with pytest.raises(ConnectionError, match="password"):
            asyncio.run(connect(url.replace("me:", "me:x"), cert))


def test_imported_history_is_not_news_even_once_its_timers_run_out(tmp_path):
    with Receiver() as receiver, closing(SqliteStore.in_memory(MARKOV.visit_rule)) as store:
        engine = EmbeddedEngine(store, MARKOV, [host_for(MARKOV)])
        service = EmbeddedService(engine, Destinations(webhook=receiver.url, webhook_secret=SECRET))

        def post(events, notifies):
            asyncio.run(service.post(decode_objects(events), notifies))
            service.tick(clock.now_ms() + 3_600_000)

        post([event(9000, place="a")], True)
        post([*CHECK_INS, event(0, user="silent")], False)
        assert len(engine.stays("u")) == len(CHECK_INS) + 1 and engine.stays("silent")
        assert store.backlog.counts("webhook") == (1, 0)


def test_a_broker_that_denies_publishing_and_a_second_state_file(tmp_path):
    (rights := tmp_path / "rights").write_text(
        "topic readwrite owntracks/#\ntopic readwrite sync\n"
    )
    with Mosquitto(tmp_path, "allow_anonymous true", f"acl_file {rights}") as broker:
        options = "--mqtt", broker.url, "--model", "markov"
        with serving(tmp_path, *options) as http:
            http.post(CHECK_INS)
            wait_until(lambda: "denies publishing" in http.log.read_text(), "the denial")
            assert 'roamcast_relay_sent_total{to="mqtt"} 0.0' in http.get("/metrics")
        rights.write_text("topic readwrite #\n")
        broker.crash()
        with serving(tmp_path, *options):
            wait_until(lambda: len(retained(broker)) == 4, "the backlog")
        with Phone(broker) as phone:
            phone.report([event(0)], "bob/phone"), phone.report([event(0)])
        wait_until(lambda: retained(broker)["roamcast/status"] == b"offline", "the will")
        with serving(tmp_path, *options, "--state", "another.db"):
            online(broker)
            time.sleep(1)
        assert len(retained(broker)) == 4
        with serving(tmp_path, *options, "--mqtt-topic", "owntracks/anna/+") as http:
            wait_until(lambda: http.ask("GET", f"/users/{ANNA}")[0] == 200, "the queued fix")
            assert http.ask("GET", "/users/bob/phone")[0] == 404


def test_beside_workers_an_erased_users_backlog_is_never_sent(state, namespace, tmp_path):
    with closing(SqliteStore.open(tmp_path / "roamcast-relay.db", MARKOV.visit_rule)) as store:
        store.backlog.create()
        store.backlog.add("webhook", [("secret", "events", b'{"id": "a"}')], clock.now_ms())
        store.backlog.remember("secret", b"{}", clock.now_ms())
    options = "--kafka", f"127.0.0.1:{free_port()}", "--state", state, "--namespace", namespace
    with Receiver() as receiver:
        options += "--webhook", receiver.url, "--webhook-secret", SECRET
        with serving(tmp_path, *options, command=["relay"]) as http:
            wait_until(lambda: 'waiting{to="webhook"} 0.0' in http.get("/metrics"), "the sweep")
    assert not receiver.accepted


@pytest.mark.exhaustive
def test_home_assistant_accepts_the_device_and_the_manuals_automation(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    python, check = tmp_path / "bin/python", Path(__file__).parent / "home_assistant_check.py"
    subprocess.run([python, "-m", "pip", "install", "-q", "homeassistant"], check=True)
    manual = (Path(__file__).parents[2] / "docs/walkthroughs/phone.md").read_text()
    given = {
        "topic": home_assistant.discovery_topic("roamcast", ODD),
        "device": home_assistant.discovery("roamcast", ODD, "roamcast/a/state", "b").decode(),
        "state": encode(home_assistant.State("work", None, 80, to_datetime(10**12), None)).decode(),
        "automation": re.search(r"```yaml\n(.*?)```", manual, re.S)[1],
    }
    assert orjson.loads(subprocess.check_output([python, check], input=orjson.dumps(given))) == {
        "Place": "work",
        "Next place": "None",  # Home Assistant takes this for unknown.
        "Heading home": "80",
        "Arrives home": "2001-09-09T01:46:40Z",
        "Leaves": "None",
    }
