"""What a phone is told when it posts, and what its owner can find out afterwards."""

import re
import time
from datetime import datetime
from pathlib import Path

import orjson
import pytest

from roamcast.stream.messages.decoding import decode
from roamcast.web.rejections import KEPT, LISTED, LatestRejections
from tests.support.helpers import START_S, event
from tests.support.servers import serving, wait_until

OWNER, PHONE = {"Authorization": "Bearer full"}, {"Authorization": "Bearer posting"}
ENCRYPTED = {"_type": "encrypted", "data": "bm90IGZvciB1cw=="}
MANUAL = (Path(__file__).parent.parent.parent / "docs" / "http.md").read_text()
# This maps each app in the manual's table to the path and query that it is to be given.
PATHS = dict(re.findall(r"(?m)^\| ([\w ]+) \|.*http://HOST:6066([^`]+)`", MANUAL))

ISO, LAT, LON = "2024-05-01T06:00:00.000+00:00", 45.764, 4.8357
LOCATION = {"_type": "location", "tst": START_S, "lat": LAT, "lon": LON, "acc": 9, "tid": "sa"}
COORDS = {"latitude": LAT, "longitude": LON, "accuracy": 9}
POINT = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [LON, LAT]}}
FILLED_IN = {"{0}": LAT, "{1}": LON, "{2}": START_S * 1000, "{3}": 9, "TOKEN": "posting"}
FILLED_IN |= {"%LAT": LAT, "%LON": LON, "%TIMESTAMP": START_S, "%ACC": 9.0}
# Each user's app, with the body and the headers that it sends when nothing else is set.
SENT = {
    "android": ("OwnTracks", LOCATION | {"topic": "owntracks/user/oak"}, {"X_Limit_D": "oak"}),
    "iphone": (
        "OwnTracks",
        LOCATION | {"topic": "owntracks/user/5F1C"},
        {"X_Limit_U": "user", "X_Limit_D": "5F1C"},
    ),
    "overland": ("Overland", {"locations": [POINT | {"properties": {"timestamp": ISO}}]}, PHONE),
    "osmand": ("OsmAnd", None, {}),
    "logger": ("GPSLogger", None, {}),
    "json": (
        "Traccar Client",
        {"device_id": "json", "location": {"timestamp": ISO, "coords": COORDS}},
        {},
    ),
    "form": ("Traccar Client", f"id=form&timestamp={START_S}&lat={LAT}&lon={LON}".encode(), {}),
    "van": (
        "Traccar",
        {"position": {"fixTime": ISO, "valid": True, **COORDS}, "device": {"uniqueId": "van"}},
        {},
    ),
}


def unsound(user):
    """Return an event for each reason that needs no other event, by reason."""
    sound = event(0, user=user)
    return {
        "bad_field": {"user": user},
        "bad_time": sound | {"time": "soon"},
        "out_of_range": sound | {"lat": 99},
        "null_island": sound | {"lat": 0, "lon": 0},
        "future": sound | {"time": time.time() + 3600},
    }


def reasons(rejections):
    return [rejection["reason"] for rejection in rejections]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--model", "markov", "--token", "full", "--post-token", "posting"
    with serving(tmp_path_factory.mktemp("serve"), *options) as http:
        yield http


def test_every_app_in_the_manual_is_tried():
    assert PATHS.keys() == {app for app, _, _ in SENT.values()}


@pytest.mark.parametrize("user", SENT)
def test_an_app_that_is_set_up_by_the_manual_connects(server, user):
    app, body, headers = SENT[user]
    path = PATHS[app]
    for blank, value in (FILLED_IN | {"NAME": user}).items():
        path = path.replace(blank, str(value))
    status, reply = server.ask("POST" if body else "GET", path, body, **headers)
    assert status == 200
    assert reply == [] if app == "OwnTracks" else (reply["result"], reply["accepted"]) == ("ok", 1)
    assert server.get(f"/users/{user}", **OWNER)["user"] == user


def test_owntracks_topic_wins_over_its_headers(server):
    server.post(LOCATION | {"topic": "owntracks/ann/phone"}, X_Limit_U="user", **PHONE)
    assert server.get("/users/ann/phone", **OWNER)["user"] == "ann/phone"


def test_a_heartbeat_without_coordinates_is_not_called_accepted(server):
    bodies = (
        {"device_id": "still", "location": {"timestamp": ISO}},
        b"id=still&timestamp=1714543200",
    )
    replies = [server.post(body, "/", **PHONE) for body in bodies]
    assert [(reply["accepted"], reply["rejected"]) for reply in replies] == [(0, 0), (0, 1)]


def test_a_phone_hears_of_unsound_events_and_the_owner_of_every_rejection(server):
    bad, started_s = unsound("bob"), time.time()
    reply = server.post([event(0, user="bob"), *bad.values()], **PHONE)
    assert (reply["accepted"], reply["rejected"]) == (1, len(bad))
    assert reasons(reply["rejections"]) == list(bad)
    assert server.post(event(0, user="bob"), **PHONE)["rejected"] == 0
    kept = server.get("/rejections?user=bob", **OWNER)
    assert reasons(kept) == [*bad, "duplicate"][::-1]
    assert orjson.loads(kept[0]["event"]) == event(0, user="bob") and "time" in kept[-1]["detail"]
    assert started_s - 1 < datetime.fromisoformat(kept[0]["received"]).timestamp() <= time.time()
    assert [server.ask("GET", "/rejections", **who)[0] for who in ({}, PHONE)] == [401, 403]


def test_rejections_are_erased_with_their_user(server):
    server.post([*unsound("cat").values(), *unsound("dan").values()], **PHONE)
    assert server.ask("POST", "/", b'{"user": "cat", "lat": 45.7', **PHONE)[0] == 400
    server.ask("DELETE", "/users/cat", **OWNER)
    assert not any('"cat"' in r["event"] for r in server.get("/rejections", **OWNER))
    assert len(server.get("/rejections?user=dan", **OWNER)) == len(unsound("dan"))


def test_an_encrypted_message_fails_and_says_what_to_do(server):
    status, reply = server.ask("POST", "/locations?user=eve", ENCRYPTED, **PHONE)
    assert status == 400 and "clear the encryption key" in reply["error"]
    assert reasons(server.get("/rejections?user=eve", **OWNER)) == ["encrypted"]


def test_only_the_latest_rejections_are_kept():
    latest = LatestRejections()
    latest.add(decode([b'{"user": %d}' % n for n in range(KEPT + 1)]), ())
    assert [int(r.user) for r in latest.of(None)] == list(range(KEPT, KEPT - LISTED, -1))
    assert (len(latest.of("0")), len(latest.of("1"))) == (0, 1)


def test_a_worker_rejects_at_the_door_and_on_its_topic(live):
    live.admin.create(feed := f"{live.namespace}-phones", partitions=1)
    live.produce([ENCRYPTED], topic=feed, key=b"fed")
    http, bad = live.worker("--model", "markov", "--feed", feed).http(), unsound("bob")
    reply = http.post([event(0, user="bob"), *bad.values()])
    assert (reply["accepted"], reasons(reply["rejections"])) == (1, list(bad))
    assert http.ask("POST", "/locations?user=eve", ENCRYPTED)[0] == 400
    expected = {(b"bob", reason.encode()) for reason in bad}
    expected |= {(b"eve", b"encrypted"), (b"fed", b"encrypted")}
    wait_until(lambda: len(live.raw("rejected")) >= len(expected), "the rejections")
    assert {(r.key, dict(r.headers)["reason"]) for r in live.raw("rejected")} == expected
    status, reply = http.ask("GET", "/rejections")
    assert status == 404 and live.topic("rejected") in reply["error"]
