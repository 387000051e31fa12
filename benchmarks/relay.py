"""This benchmark times MQTT and webhooks on `serve`, beside what the same servers do without it.

    python -m benchmarks.relay

The peers are a Paho client that commits each message to SQLite before it acknowledges it, and
`serve` with no relay.
"""

import sqlite3
import tempfile
import time
from pathlib import Path

import orjson
import polars as pl
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks import inputs
from roamcast.replay import as_posts
from roamcast.simulation import simulate
from roamcast.traces import table
from tests.support.relaying import SECRET, Mosquitto, Phone, Receiver, retained
from tests.support.servers import serving, wait_until

USERS, DAYS, INTERVAL_S, MESSAGES = 100, 3, 120, 20_000


def queue_up(broker, rows):
    with Phone(broker) as phone:
        for (user,), theirs in rows.group_by("user"):
            phone.report(theirs.with_columns(pl.col("time") // 1000).to_dicts(), f"{user}/phone")


def plain_client(broker, folder):
    db = sqlite3.connect(folder / "plain.db", check_same_thread=False)
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE t (data)")
    client, times_s = Client(CallbackAPIVersion.VERSION2, "plain", clean_session=False), []

    def store(client, userdata, message):
        orjson.loads(message.payload)
        with db:
            db.execute("INSERT INTO t VALUES (?)", (message.payload,))
        times_s.append(time.monotonic())

    client.on_message = store
    client.connect("127.0.0.1", broker.port)
    client.subscribe("owntracks/+/+", 1)
    client.loop(1), client.loop(1), client.disconnect()
    return client, times_s


def reading(folder, rows, in_flight):
    """Time how fast a backlog that waits on the broker is stored."""
    (folder := folder / str(in_flight)).mkdir()
    settings = "autosave_interval 1000000", f"max_inflight_messages {in_flight}"
    with Mosquitto(folder, "allow_anonymous true", *settings) as broker:
        with serving(folder, "--mqtt", broker.url):
            wait_until(lambda: retained(broker), "the relay")
        client, times_s = plain_client(broker, folder)
        queue_up(broker, rows)
        client.reconnect(), client.loop_start()
        wait_until(lambda: len(times_s) == len(rows), "the plain client")
        client.disconnect()
        with serving(folder, "--mqtt", broker.url) as http:
            started_s = time.monotonic()
            wait_until(lambda: f"events_total {len(rows)}" in http.get("/metrics"), "roamcast")
            ours = len(rows) / (time.monotonic() - started_s)
    theirs = len(rows) / (times_s[-1] - times_s[0])
    print(f"MQTT, {in_flight} in flight: {ours:,.0f} fixes/s, {ours / theirs:.1f} times the peer")


def posting(folder, rows, label, receiver=None):
    options = ("--webhook", receiver.url, "--webhook-secret", SECRET) if receiver else ()
    with serving(folder, "--state", f"{label}.db", *options) as http:
        bodies, started_s = list(as_posts([rows])), time.monotonic()
        for _, body in bodies:
            http.post(body)
        print(
            f"{label}: {len(rows) / (time.monotonic() - started_s):,.0f} fixes a second over HTTP"
        )
        if label == "a dead receiver":
            with receiver:
                wait_until(lambda: receiver.accepted, "the first notification")
                started_s = time.monotonic()
                wait_until(lambda: 'waiting{to="webhook"} 0.0' in http.get("/metrics"), "the rest")
                rate = len(receiver.accepted) / (time.monotonic() - started_s)
                print(f"once it is back: {rate:,.0f} notifications a second")


def main(folder):
    lives = simulate.lives(USERS, DAYS, inputs.SEED)
    rows = table.in_time_order(pl.concat(simulate.fixes_of(life, INTERVAL_S) for life in lives))
    for in_flight in 20, 500:  # The first is Mosquitto's default.
        reading(folder, rows.filter(pl.col("user") < "user-2").head(MESSAGES), in_flight)
    posting(folder, rows, "no relay")
    posting(folder, rows, "a dead receiver", Receiver())
    with Receiver() as receiver:
        posting(folder, rows, "a live receiver", receiver)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        main(Path(scratch).resolve())
