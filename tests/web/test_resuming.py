"""Event streams that resume from `Last-Event-ID`, or say that there is a gap."""

import asyncio
from itertools import takewhile

import orjson
import pytest

from roamcast.stream import clock
from roamcast.stream.admin import erasure
from roamcast.stream.monitoring.accuracy import Scores
from roamcast.web import broadcast
from roamcast.web.broadcast import Broadcast, Listener
from tests.support.helpers import CHECK_INS, event, run
from tests.support.servers import serving


def events_in(lines):
    """Yield each server-sent event as its fields, leaving out comments."""
    fields = {}
    for line in lines:
        name, _, value = line.decode().rstrip("\n").partition(":")
        if name:
            fields[name] = value.strip()
        elif fields and not line.strip():
            yield fields
            fields = {}


def users_until_live(events):
    missed = takewhile(lambda each: each.get("event") != "position", events)
    return [orjson.loads(each["data"])["user"] for each in missed]


def assert_streams_resume(http, erase):
    def missed(last_id, query=""):
        with http.open("GET", f"/predictions{query}", Last_Event_ID=last_id) as stream:
            return users_until_live(events_in(stream))

    with http.open("GET", "/predictions") as stream:
        start = next(events := events_in(stream))["id"]
        ids = []
        for user in "abc":
            http.post(event(0, user=user, place="p"))
            ids.append(next(events)["id"])
    assert [missed(each) for each in (start, *ids)] == [["a", "b", "c"], ["b", "c"], ["c"], []]
    assert missed(start, "?user=b") == ["b"]
    erase("b")
    assert missed(start) == ["a", "c"]
    with http.open("GET", "/corrections", Last_Event_ID=start) as stream:
        assert next(events_in(stream))["event"] == "gap"


def test_serve_resumes_a_stream(tmp_path):
    with serving(tmp_path, "--model", "markov") as http:
        assert_streams_resume(http, lambda user: http.ask("DELETE", f"/users/{user}"))


def test_a_worker_resumes_a_stream_without_a_user_who_was_erased_elsewhere(live, store):
    worker = live.worker("--model", "markov", "--partitions", 1)
    worker.wait_to_say("working on")
    assert_streams_resume(worker.http(), lambda user: erasure.forget_now(store, user))


@pytest.fixture(scope="module")
def forecasts():
    return run(CHECK_INS, model="markov").output.forecasts


def first_chunk(sender, last_id=""):
    listener = Listener("predictions", None, lambda: None)
    with sender.listening(listener, last_id):
        return asyncio.run(listener.take())


@pytest.mark.parametrize("cause", ["restart", "size", "age", "interruption", "future", "junk"])
def test_a_gap_is_announced_and_can_be_resumed_from(cause, forecasts, monkeypatch):
    sender = Broadcast(Scores())
    (position,) = events_in(first_chunk(sender).splitlines())
    last_id = position["id"]
    sender.send("predictions", forecasts)
    assert first_chunk(sender, last_id).count(b"data: ") == len(forecasts)
    match cause:
        case "restart":
            sender = Broadcast(Scores())
        case "size":
            monkeypatch.setattr(broadcast, "MEMORY_BYTES", 3000)
        case "age":
            later_ms = clock.now_ms() + broadcast.MEMORY_MS + 1
            monkeypatch.setattr(clock, "now_ms", lambda: later_ms)
        case "interruption":
            sender.interrupt("predictions")
        case "future":
            last_id += "99"
        case "junk":
            last_id += "9" * 5000
    text = first_chunk(sender, last_id)
    (gap,) = events_in(text.splitlines())
    assert (gap["event"], gap["data"]) == ("gap", "") and b"data:" not in text
    sender.send("predictions", forecasts[:1])
    assert first_chunk(sender, gap["id"]).count(b"data: ") == 1


def test_erasure_drops_what_was_on_its_way_and_keeps_what_came_later(forecasts):
    memory = broadcast.Memory()
    start = memory.last_id.decode()
    added = memory.add(forecasts)
    memory.forget({"u": added[3].time_ms})
    assert memory.after(start) == added[4:]
