"""One trace in every format, named places, trackers' messages, and the tables that come out."""

import json

import numpy as np
import orjson
import polars as pl
import pytest
from confluent_kafka import Producer
from msgspec.structs import replace

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages.decoding import decode
from roamcast.traces import table
from roamcast.traces.places import read_places
from roamcast.traces.read import read
from roamcast.traces.rejections import RejectionLog
from tests.support import writers
from tests.support.helpers import LYON, NOW_MS, event, roamcast, run, stay, table_of
from tests.support.samples import FEEDS, FIXES, LIFE, saved

_STAYS = table.with_dates(simulate.stays_of(LIFE)).with_columns(pl.col("category") + " café")
KINDS = {
    "fixes": (FIXES, writers.FIXES),
    "stays": (_STAYS.select("time", "until", "lat", "lon").to_dicts(), writers.STAYS),
    "check-ins": (_STAYS.drop("user", "until", "utc_offset_min").to_dicts(), writers.CHECK_INS),
}


def visits_in(folder):
    rejections = RejectionLog()
    outputs = list(run_engine(Engine(Settings("markov")), read([folder], rejections=rejections)))
    # Not every format has the offset of local time, which decides where the nights are spent.
    visits = [replace(v, utc_offset_min=0, label=None) for o in outputs for v in o.visits]
    totals = [sum(len(o.forecasts) for o in outputs), sum(o.summary.events for o in outputs)]
    return visits, totals, rejections.unread


@pytest.mark.parametrize(("kind", "form"), [(k, f) for k in KINDS for f in KINDS[k][1]])
def test_one_trace_gives_the_same_visits_in_every_format(kind, form, tmp_path):
    rows, forms = KINDS[kind]
    expected = visits_in(saved(tmp_path / "plain", {"a.csv": writers.csv(rows)}))
    assert len(expected[0]) > 10
    assert visits_in(saved(tmp_path / "other", forms[form](rows))) == expected


def test_googles_devices_are_apart_and_its_overflow_is_undone(tmp_path):
    fix = {"timestamp": "2024-05-01T06:00:00Z", "latitudeE7": 2**32 - 105000000, "longitudeE7": 1}
    records = json.dumps({"locations": [fix | {"deviceTag": tag} for tag in (5, 6)]})
    rows = read([saved(tmp_path, {"Records.json": records})]).rows
    assert rows.select("user", "lat").rows() == [("Records", -10.5), ("Records/6", -10.5)]


def test_a_recorders_months_are_one_device(tmp_path):
    (content,) = writers.FIXES["recorder"](FIXES).values()
    files = {f"u1/phone/2024-0{month}.rec": content for month in (1, 2)}
    assert set(read([saved(tmp_path, files)]).rows["user"]) == {"u1/phone"}


@pytest.mark.parametrize("feed", FEEDS)
def test_a_trackers_messages_are_its_fixes_and_the_rest_is_skipped(feed):
    values = list(map(orjson.dumps, FEEDS[feed]))
    decoded = decode(values, np.full(len(values), NOW_MS), ["007"] * len(values))
    assert not decoded.unusable
    rows = table.with_dates(table_of(decoded.events))
    assert set(rows["user"]) == {"007"}
    assert rows.select("time", "lat", "lon").to_dicts() == FIXES


def test_a_worker_reads_a_feed_once_across_a_restart(live):
    live.admin.create(topic := f"{live.namespace}-positions", partitions=2)
    producer, sent = Producer({"bootstrap.servers": live.kafka}), 0
    for messages in FEEDS["traccar"][:700], FEEDS["traccar"][700:]:
        for message in messages:
            producer.produce(topic, orjson.dumps(message), b"3")
        assert not producer.flush(30)
        worker = live.worker("--feed", topic, "--model", "markov")
        live.wait_for((sent := sent + len(messages)) - 1)
        worker.stop()
    expected = run([writers.plain(fix) for fix in FIXES], model="markov")
    assert list(map(orjson.loads, live.read())) == expected.forecasts
    assert len(live.raw("locations")) == len(FIXES)


def places_file(folder, *features):
    return saved(folder, {"places.geojson": writers.collection(features)}) / "places.geojson"


def square(half_m, **properties):
    corners = [event(0, x * half_m, y * half_m) for x, y in ((-1, -1), (1, -1), (1, 1), (-1, 1))]
    ring = [[corner["lon"], corner["lat"]] for corner in [*corners, corners[0]]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def test_named_places_come_ahead_of_cells_and_the_smallest_counts(tmp_path):
    shop = writers.feature(event(0, 2000), id="007", radius_m="50")
    depot, office = square(500, name="depot", category="work"), square(40, name="office")
    places = read_places(places_file(tmp_path, depot, office, shop))
    spots_m = [400, 2020, 0, 2100, -400, 5000]
    events = [fix for i, m in enumerate(spots_m) for fix in stay(30 * i, 30 * i + 25, m)]
    visits = run([*events, event(200, place="own")], places=places).visits
    assert [(v["place"][:5], v["category"], v["move"]) for v in visits] == [
        ("depot", "work", "explore"),
        ("007", None, "explore"),
        ("offic", None, "explore"),
        ("cell-", None, "explore"),
        ("depot", "work", "return"),
        ("cell-", None, "explore"),
        ("own", None, "explore"),
    ]


def test_a_named_place_across_the_antimeridian(tmp_path):
    island = writers.feature({"lat": -17, "lon": 179.9999}, name="jetty", radius=100)
    assert read_places(places_file(tmp_path, island)).at(-17, -179.9999).name == "jetty"


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        (square(50), "has no name"),
        (writers.feature(event(0), name="a"), "give it a `radius_m`"),
        (writers.feature({"lat": 5e6, "lon": 5e5}, name="a"), "not in degrees"),
        ({"type": "Feature", "geometry": None, "id": 1}, "no geometry"),
    ],
)
def test_a_place_that_cannot_be_used_says_why(feature, message, tmp_path):
    with pytest.raises(RoamcastError, match=f"feature 2.*{message}"):
        read_places(places_file(tmp_path, square(9, id=1), feature))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "geojson"])
def test_forecasts_and_visits_as_tables(suffix, tmp_path):
    events = [
        event(60 * i, 3000 * (i % 2), user="=1+1", until=event(60 * i + 30)["time"])
        for i in range(4)
    ]
    trace = saved(tmp_path, {"a.jsonl": writers.json_lines(events)}) / "a.jsonl"
    places = places_file(tmp_path, square(50, name="depot"))
    out, visits_out = tmp_path / f"forecasts.{suffix}", tmp_path / f"visits.{suffix}"
    roamcast("replay", trace, "--out", out, "--visits-out", visits_out, "--places", places)
    expected = run(events, places=read_places(places)).forecasts

    def rows_of(path):
        if suffix == "geojson":
            return [feature["properties"] for feature in json.loads(path.read_text())["features"]]
        return getattr(pl, f"read_{suffix}")(path).to_dicts()

    rows, visits = rows_of(out), rows_of(visits_out)
    assert {row["user"] for row in rows + visits} == {"'=1+1" if suffix == "csv" else "=1+1"}
    assert [row["zone_p"] for row in rows] == [forecast["zone"]["p"] for forecast in expected]
    assert [visit["place"] for visit in visits[::2]] == ["depot"] * 2
    last = rows[-1]
    assert (last["next_place"], last["next_lat"]) == ("depot", pytest.approx(LYON[0]))
    assert (json.loads(last["places"]) if suffix == "csv" else last["places"]) == expected[-1][
        "places"
    ]


def test_no_file_in_a_folder_that_is_read_is_written_over(tmp_path):
    trace = saved(tmp_path, {"a.csv": writers.csv(FIXES)}) / "a.csv"
    assert "already an input" in roamcast("replay", tmp_path, "--out", trace, fails=True).said
    places = places_file(tmp_path, square(9, id=1))
    assert (
        "an input"
        in roamcast("replay", trace, "--places", places, "--out", places, fails=True).said
    )
    assert trace.read_text() == writers.csv(FIXES)
