"""Heartbeats and encrypted messages, which are read alike live and from files."""

from datetime import UTC, datetime
from pathlib import Path

import orjson
import polars as pl
import pytest

from roamcast.models.errors import RoamcastError
from roamcast.stream.messages.decoding import decode
from roamcast.traces.read import read
from roamcast.traces.rejections import RejectionLog
from tests.support.helpers import START_S, roamcast

ENCRYPTED = b'{"_type":"encrypted","data":"bm90IGZvciB1cw=="}'


def owntracks(**more):
    return {"_type": "location", "topic": "a/b", "tst": START_S, "lat": 45.7, "lon": 4.8, **more}


def traccar(**after_s):
    times = {
        name: datetime.fromtimestamp(START_S + seconds, UTC).isoformat()
        for name, seconds in {"fixTime": 0, **after_s}.items()
    }
    return {"position": {"deviceId": 3, "latitude": 45.7, "longitude": 4.8, **times}}


@pytest.mark.parametrize(
    ("message", "after_s"),
    [
        (owntracks(), 0),
        (owntracks(created_at=START_S + 60), 0),
        (owntracks(created_at=START_S + 61), 61),
        (owntracks(created_at=str(START_S + 900)), 900),
        (owntracks(created_at=START_S - 900), 0),
        (owntracks(created_at="soon"), 0),
        (owntracks(created_at=[START_S + 900]), 0),
        (traccar(deviceTime=60, serverTime=60), 0),
        (traccar(deviceTime=900), 900),
        (traccar(deviceTime=900, serverTime=300), 900),
        (traccar(deviceTime=900, serverTime=299), 0),
        (traccar(deviceTime=0, serverTime=7200), 0),
    ],
)
def test_a_heartbeat_is_dated_by_when_it_was_made(message, after_s, tmp_path):
    (path := tmp_path / "messages.jsonl").write_bytes(orjson.dumps(message))
    live = decode([orjson.dumps(message)]).events.columns
    expected = [((START_S + after_s) * 1000, 45.7, 4.8)]
    assert list(zip(live.time_ms, live.lat, live.lon, strict=True)) == expected
    assert read([path]).rows.select("time", "lat", "lon").rows() == expected


def test_a_still_phones_pings_announce_each_stay_as_it_begins(tmp_path):
    case = Path(__file__).parent.parent / "cases" / "16-pings.jsonl"
    roamcast("replay", case, "--visits-out", tmp_path / "visits.parquet")
    visits = pl.read_parquet(tmp_path / "visits.parquet")
    assert visits["lat"].to_list() == pytest.approx([45.75, 45.78, 45.765, 45.75], abs=0.002)
    assert (visits["time"] - visits["since"]).dt.total_minutes().max() <= 15


def test_an_encrypted_message_is_rejected_by_name(tmp_path):
    plain = orjson.dumps(owntracks())
    decoded = decode([ENCRYPTED, b"[%b,%b]" % (plain, ENCRYPTED)])
    assert [(u.data, u.reason.name) for u in decoded.unusable] == [(ENCRYPTED, "ENCRYPTED")] * 2
    assert len(decoded.events) == 1
    (path := tmp_path / "messages.jsonl").write_bytes(ENCRYPTED + b"\n" + plain)
    assert len(read([path], rejections=(log := RejectionLog()))) == 1
    assert log.unread == {"encrypted": 1} and "clear the encryption key" in log.examples[0]


@pytest.mark.parametrize(
    ("name", "layout"),
    [("a.jsonl", b"%b"), ("a.json", b"[%b]"), ("a.rec", b"2024-05-01T06:00:00Z\t*\t%b")],
)
def test_a_file_that_is_all_encrypted_says_what_to_do(name, layout, tmp_path):
    (tmp_path / name).write_bytes(layout % ENCRYPTED)
    with pytest.raises(RoamcastError, match="clear the encryption key"):
        read([tmp_path / name])
