"""Reading tables as people save them."""

import gzip
from collections import Counter
from datetime import datetime, timedelta, timezone

import numpy as np
import orjson
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.events import parse_time
from roamcast.traces.external_sort import Trace
from roamcast.traces.hints import Hints
from roamcast.traces.read import read
from roamcast.traces.rejections import RejectionLog
from roamcast.traces.times import TimeParser
from tests.support.helpers import roamcast

CLEAN = """user,time,lat,lon,place
007,2024-05-01T08:00:00+02:00,45.75,4.83,café
7,2024-05-01T09:00:00+02:00,45.76,4.84,
"""


def forecasts(*paths):
    outputs = run_engine(Engine(Settings("stmp-jsp")), read(paths).rows)
    return [encode(message) for output in outputs for message in output.forecasts]


def written(folder, content, name="trace.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def test_every_format_in_any_order_gives_the_same_forecasts(simulated, tmp_path):
    rows = pl.read_parquet(simulated).unique("time", keep="first", maintain_order=True)
    rows.write_parquet(tmp_path / "sorted.parquet")
    expected = forecasts(tmp_path / "sorted.parquet")
    assert len(expected) > 500
    shuffled = rows.sample(fraction=1, shuffle=True, seed=0)
    shuffled.write_csv(tmp_path / "a.csv")
    shuffled.write_ndjson(tmp_path / "a.jsonl")
    shuffled[:999].with_columns(pl.col("time").dt.epoch("s")).write_csv(tmp_path / "b.csv")
    shuffled[999:].with_columns(pl.col("time").dt.epoch("ms")).write_parquet(tmp_path / "b.parquet")
    for names in ["a.csv"], ["a.jsonl"], ["b.csv", "b.parquet"]:
        assert forecasts(*(tmp_path / name for name in names)) == expected


def test_ids_stay_text_and_an_offset_is_kept(tmp_path):
    rows = read([written(tmp_path, CLEAN)]).rows
    assert rows.rows() == [
        ("007", 1714543200000, 45.75, 4.83, "café", 120),
        ("7", 1714546800000, 45.76, 4.84, None, 120),
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("user,time", "User, TIME"),
        f"Trips in May\n\n{CLEAN},,,,\n\n",
        CLEAN + CLEAN.split("\n")[0],
        CLEAN.replace(",café", ', "café"').replace("4.84,", "4.84,NA"),
        CLEAN.replace("45.75,4.83", "45°45'N,4.83° E"),
    ],
    ids=range(13),
)
def test_a_csv_as_people_save_it(content, tmp_path):
    saved = read(
        [written(tmp_path, content, "saved.csv")], rejections=(rejections := RejectionLog())
    )
    assert saved.rows.equals(read([written(tmp_path, CLEAN)]).rows)
    assert not rejections.unread


def test_bad_rows_are_counted_shown_and_written_with_their_lines(tmp_path):
    rows = [
        '7,2024-05-01T10:00:00Z,45,4,"two\nlines"',
        "7,soon,45,4,",
        "",
        ",2024-05-01T09:00:00Z,45,4,",
        "7,2024-05-01T09:00:00Z,north,4,",
        "7,2024-05-01T09:00:00Z,45,75,4,83",
        "7,2024-05-01T11:00:00Z,0,0,",
    ]
    path = written(tmp_path, "A title\n" + CLEAN + "\n".join(rows))
    said = roamcast("replay", path, "--rejected", tmp_path / "bad.csv").said
    assert "rejected: 3 bad_field, 1 null_island, 1 bad_time" in said
    assert "trace.csv, line 7: cannot use time 'soon'" in said
    assert "trace.csv, line 12: null_island" in said
    bad = pl.read_csv(tmp_path / "bad.csv")
    assert bad["line"].to_list() == [7, 9, 10, 11, 12]
    assert orjson.loads(bad["row"][2])["lat"] == "north"


def test_json_lines_keep_going_after_a_broken_one(tmp_path):
    good = '{"user": 7, "time": 1714543200, "lat": "45.75", "lon": 4.83}'
    lines = [good, good[:20], "", "5", f"[{good}, {good}]", good.replace("7,", "[7],")]
    trace = read(
        [written(tmp_path, "\n".join(lines), "a.jsonl")], rejections=(rejections := RejectionLog())
    )
    assert trace.rows.rows() == [("7", 1714543200000, 45.75, 4.83)] * 3
    assert rejections.unread == Counter(not_json=1, bad_field=2)
    assert "a.jsonl, line 2: not JSON" in rejections.examples[0]


@pytest.mark.parametrize(
    "time",
    [
        "2024-05-13 08:05:09+02:00",
        "2024-05-13T06:05:09.000Z",
        "20240513T113509+05:30",
        "2024/05/13 06:05:09",
        "13/05/2024 6:05:09",
        "5/13/24 6:05:09 AM",
        "13.05.2024 08:05:09 CEST",
        "13-May-2024 06:05:09 UTC",
        "Mon May 13 06:05:09 +0000 2024",
        "Mon May 13 2024 08:05:09 GMT+0200 (Central European Summer Time)",
        "13.05.2024 06.05.09",
        "13 05 2024 06:05:09",
        "20240513060509",
        "1715580309",
        "1715580309000",
        "1715580309000000000",
    ],
)
def test_one_moment_however_it_is_spelled(time, tmp_path):
    rows = read([written(tmp_path, f"user,time,lat,lon\nu,{time},45,4\n")]).rows
    assert rows["time"].to_list() == [1715580309000]


_ZONES = st.none() | st.integers(-720, 840).map(lambda m: timezone(timedelta(minutes=m)))
_PRECISIONS = st.sampled_from(["hours", "minutes", "seconds", "milliseconds", "microseconds"])
_MOMENTS = st.datetimes(datetime(1971, 1, 1), datetime(2200, 1, 1), timezones=_ZONES)


@given(st.lists(st.builds(datetime.isoformat, _MOMENTS, st.just("T"), _PRECISIONS), min_size=1))
def test_a_file_and_a_topic_agree_on_iso_times(texts):
    times_ms, offsets_min = TimeParser().read(pl.Series(texts))
    expected_ms, expected_min = zip(*map(parse_time, texts), strict=True)
    assert times_ms.to_list() == list(expected_ms)
    found_min = [None] * len(texts) if offsets_min is None else offsets_min.to_list()
    assert found_min == pl.Series(expected_min).fill_nan(None).to_list()


MAY_1 = [("u", 1714543200000, 45.75, 4.83)]
HEADER = "user,time,lat,lon\n"


@pytest.mark.parametrize(
    ("content", "message", "hints"),
    [
        (HEADER + "u,01/05/2024 06:00,45.75,4.83", "--date-order dmy", Hints(date_order="dmy")),
        (HEADER + "u,24-05-01 06:00,45.75,4.83", "--date-order", Hints(date_order="ymd")),
        (HEADER + "u,1714543200,5740378.76,537673.14", "--crs EPSG", Hints(crs="EPSG:3857")),
        (
            "user,time,N,E\nu,1714543200,45.75,4.83",
            "expected the columns user, time, lat, lon, but found user, time, N, E",
            Hints({"lat": "N", "lon": "e"}),
        ),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(content, message, hints, tmp_path):
    path = written(tmp_path, content)
    with pytest.raises(RoamcastError, match=message):
        read([path])
    assert read([path], hints).rows.with_columns(pl.col("lat", "lon").round(4)).rows() == MAY_1


@pytest.mark.parametrize(("lat", "lon"), [(39.98, 116.32), (40.73, -73.99), (51.5, -0.12)])
def test_a_likely_swap_is_not_read_until_the_user_says_which_way(lat, lon, tmp_path):
    path = written(tmp_path, f"{HEADER}u,1714543200,{lon},{lat}")
    with pytest.raises(RoamcastError, match="--column lat=lon --column lon=lat to swap"):
        read([path])
    assert read([path], Hints({"lat": "lon", "lon": "lat"})).rows.row(0)[2:] == (lat, lon)
    assert read([path], Hints({"lat": "lat"})).rows.row(0)[2:] == (lon, lat)


@pytest.mark.parametrize(
    "content",
    [
        "user,date,time,AM/PM,lat,N/S,lon,E/W\nu,2024-05-01,10:30,PM,33.5,S,70.5,W",
        "user,date,time,x,y,geometry\nu,20240501,223000,3,40,POINT (-70.5 -33.5)",
        "user,fixTime,lat,lon,valid\nu,1714602600,-33.5,-70.5,true\nu,1714602601,1,1,false",
        '{"user": "u", "time": 1714602600, "_time": 1, "lat": -33.5, "lon": -70.5, "until": 0}',
        '{"a": [{"b": 1}], "c": {"d": [{"uid": "u", "t": 1714602600, "y": -33.5, "x": -70.5}]}}',
    ],
    ids=range(5),
)
def test_fields_in_parts_and_columns_that_only_look_like_fields(content, tmp_path):
    rows = read([written(tmp_path, content, "a.txt")]).rows
    assert rows.rows() == [("u", 1714602600000, -33.5, -70.5)]


@pytest.mark.parametrize(("more", "end", "hours"), [("", "", 8), (",end_date", ",2024-05-03", 32)])
def test_a_stay_that_ends_on_another_day(more, end, hours, tmp_path):
    content = f"date,start_time,end_time,lat,lon{more}\n2024-05-01,22:00,06:00,45,4{end}"
    rows = read([written(tmp_path, content)]).rows
    assert (rows["until"] - rows["time"]).item() == hours * 3_600_000


def test_a_declared_system_of_coordinates_and_a_partitions_folder_count(tmp_path):
    point = {"type": "Point", "coordinates": [537673.14, 5740378.76]}
    geojson = {"crs": {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}}
    geojson["features"] = [{"type": "Feature", "geometry": point, "properties": {"t": 1714543200}}]
    written(tmp_path, orjson.dumps(geojson), "u.geojson")
    (tmp_path / "user=u").mkdir()
    geo = '{"primary_column": "geom", "columns": {"geom": {"crs": "EPSG:3857"}}}'
    frame = pl.DataFrame({"t": [1714543200], "geom": ["POINT (537673.14 5740378.76)"]})
    frame.write_parquet(tmp_path / "user=u" / "0.parquet", metadata={"geo": geo})
    assert read([tmp_path]).rows.with_columns(pl.col("lat", "lon").round(4)).rows() == MAY_1 * 2


def test_several_users_are_not_merged_for_want_of_a_known_column(simulated, tmp_path):
    rows = pl.read_parquet(simulated).select("time", "lat", "lon", Kennzeichen="user")
    rows.write_parquet(tmp_path / "mixed.parquet")
    with pytest.raises(RoamcastError, match="--column user=Kennzeichen"):
        read([tmp_path / "mixed.parquet"])
    lines = [f'{{"id": "{user}", "t": 1714543200, "y": 45, "x": 4}}\n' * 40_000 for user in "ab"]
    with pytest.raises(RoamcastError, match="--column user=id"):
        read([written(tmp_path, "".join(lines), "sorted.jsonl")])


def test_one_late_date_or_accent_decides_for_the_whole_file(tmp_path):
    early = "u,01/05/2024 06:00,45.75,4.83\n" * 400_000
    path = written(tmp_path, f"{HEADER}{early}Zoé,13/05/2024 06:00,45.75,4.83".encode("cp1252"))
    rows = read([path]).rows
    assert [rows.row(0)] == MAY_1 and rows["user"][-1] == "Zoé"


def test_times_without_a_zone_are_utc_unless_one_is_given(tmp_path):
    path = written(tmp_path, "date,time,lat,lon\n2024-05-01,08:00,45.75,4.83", "u.csv")
    assert read([path], rejections=(rejections := RejectionLog())).rows["time"][0] == 1714550400000
    assert any("read as UTC" in note for note in rejections.notes)
    assert read([path], Hints(timezone="Europe/Paris")).rows.rows() == [(*MAY_1[0], 120)]


def test_who_a_file_without_a_user_column_belongs_to(tmp_path):
    def users(*paths, **hints):
        return sorted(set(read(paths, Hints(**hints)).rows["user"]))

    def with_column(name, values):
        return f"{name},time,lat,lon\n" + "".join(f"{v},1714543200,45,4\n" for v in values)

    for name in "a/walk.csv", "b/walk.csv", "b/ride.csv":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        written(tmp_path, with_column("id", "123"), name)
    assert users(tmp_path) == ["a/walk", "b/walk", "ride"]
    assert users(tmp_path / "*" / "walk.*", user="me") == ["me"]
    assert users(written(tmp_path, with_column("id", "xxy"))) == ["x", "y"]
    with pytest.raises(RoamcastError, match="--column user=truck_no, or --user"):
        users(written(tmp_path, with_column("truck_no", "xxy")))


def test_what_is_not_a_trace_is_passed_over_only_in_a_folder(tmp_path):
    written(tmp_path, CLEAN)
    written(tmp_path, bytes(range(256)) + b"\x81", "photo.raw")
    notes = written(tmp_path, "Trips in May", "README.txt")
    assert len(read([tmp_path], rejections=(rejections := RejectionLog()))) == 2
    assert any("README.txt" in note for note in rejections.notes)
    with pytest.raises(RoamcastError, match="expected the columns"):
        read([tmp_path / "trace.csv", notes])


def test_standard_input(tmp_path):
    piped = roamcast("replay", "-", "--model", "stmp-jsp", input=gzip.compress(CLEAN.encode()))
    assert piped.lines == forecasts(written(tmp_path, CLEAN)) != []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,when\n1,2\n", "the columns user, time, lat, lon, but found id, when"),
        ("a.csv", HEADER + "u,10:00,45,4\n", "ISO 8601"),
        ("a.csv", "user,time,lat,lon,LAT\n", "two columns are named lat"),
        ("a.csv", HEADER + "u,03 04 2024 10:00,45,4", "--date-order"),
        ("a.csv", HEADER + "u,1.71559E+12,45,4", "cannot use time"),
        ("a.csv", "date,hour,lat,lon\n2024-05-01,8,45,4", "cannot use time '8'"),
        ("a.csv", HEADER + "u,1714543200,45,75,,4.85", "more fields"),
        ("a.json", '{"a": [{"t": 1, "x": 1, "y": 1}], "b": [{"t": 1, "x": 1, "y": 1}]}', "a and b"),
        ("a.csv", HEADER, "no row is usable"),
        ("a.csv", HEADER + 'u,1714543200,45,4\n"u,1714543200,45,4\n', "line 3: a quote"),
        ("a.csv", "", "a.csv is empty"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read"),
        ("a.jsonl", '\n{"user": "u"}\n', "but found user"),
        ("a.json", '[\n{"user": "u"},\n{"us', "not whole JSON after 1 items"),
        ("a.gpx", '<gpx><wpt lat="45" lon="4"/></gpx>', "no waypoint with a time"),
        ("a.gpx", "<gpx><trk>", "not whole GPX"),
        ("a.parquet", "text", "cannot read"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as CSV"),
    ],
    ids=range(18),
)
def test_an_unusable_file_says_why(name, content, message, tmp_path):
    with pytest.raises(RoamcastError, match=message):
        read([written(tmp_path, content, name)])


@pytest.mark.parametrize("distinct_times", [3, 1000, 10**9])
def test_sorting_on_disk_equals_a_stable_sort(distinct_times, monkeypatch):
    monkeypatch.setattr("roamcast.traces.external_sort.RUN_BYTES", 100_000)
    times = np.random.default_rng(0).integers(1, distinct_times, 60_000)
    rows = pl.DataFrame({"time": times, "n": np.arange(len(times))})
    trace = Trace(rows.iter_slices(4000))
    assert trace.rows.equals(rows.sort("time", "n")) and len(list(trace)) > 1
