"""Files that are easy to misread, and files whose refusal must give advice that works."""

import json
import re
from pathlib import Path

import pandas as pd
import polars as pl
import pytest

from roamcast import Forecaster
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.traces.hints import Hints
from roamcast.traces.read import read
from roamcast.traces.rejections import RejectionLog
from tests.support import writers
from tests.support.samples import FIXES, saved

CASES = Path(__file__).parent.parent / "cases"
PLACES = {(45.75, 4.85): "H", (45.78, 4.88): "W", (45.765, 4.82): "G"}
MAY_11_MS = 1715410800000  # 2024-05-11T07:00:00Z


def route(path, **hints):
    """Each user's visits, as Home, Work, Gym or ? for anywhere else."""
    routes = {}
    for output in run_engine(Engine(Settings("markov")), read([path], Hints(**hints))):
        for visit in output.visits:
            near = (
                v
                for (y, x), v in PLACES.items()
                if abs(visit.lat - y + 1j * (visit.lon - x)) < 2e-3
            )
            routes[visit.user] = routes.get(visit.user, "") + next(near, "?")
    return routes


def rows_and_log(path, **hints):
    return read([path], Hints(**hints), log := RejectionLog()).rows, log


def users(path, **hints):
    return sorted(set(read([path], Hints(**hints)).rows["user"]))


def file(folder, content, name="a.csv"):
    return saved(folder, {name: content}) / name


def with_times(folder, *times):
    return file(folder, "user,time,lat,lon\n" + "".join(f"u,{t},45.75,4.85\n" for t in times))


def gpx(*tracks):
    """Each track is a name and the hours of its points, from the start of 13 May."""
    point = '<trkpt lat="45" lon="4"><name>p</name><time>2024-05-{}T{:02}:00:00Z</time></trkpt>'
    return "<gpx>{}</gpx>".format(
        "".join(
            f"<trk><name>{name}</name><trkseg>"
            + "".join(point.format(13 + hour // 24, hour % 24) for hour in hours)
            + "</trkseg></trk>"
            for name, hours in tracks
        )
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("03-daily-gpx", "HWGHWGHWGH"),
        ("05-timeline-one-old-visit.json", "?HWGHWGH"),
        ("07-gps-accuracy-column.csv", "HWGHWGH"),
        ("18-trip-rows.csv", "HWG"),
        ("20-rec-with-spaces.rec", "HWGH"),
        ("21-folder-with-readme", "HWGH"),
        ("22-valid-column.csv", "HWGH"),
        ("25-e7-columns.csv", "HWGH"),
        ("25-marinecadastre-layout.csv", "HWGH"),
    ],
)
def test_a_file_is_one_users_routine(name, expected):
    assert list(route(CASES / name).values()) == [expected]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ann/20240513.gpx", "ann/20240514.gpx"),
        ("ann_2024-05-13_08-00-00.gpx", "ann_2024-05-14_09-30-00.gpx"),
        ("2024-05-13/ann.gpx", "2024-05-14/ann.gpx"),
        ("ann/2023/31.12.2023.gpx", "ann/2024/01.01.2024.gpx"),
    ],
)
def test_files_that_differ_in_a_date_are_one_user(first, second, tmp_path):
    files = {first: gpx(("", [1, 5])), second: gpx(("", [25, 29]))}
    saved(tmp_path, files | {name.replace("ann", "bob"): text for name, text in files.items()})
    assert users(tmp_path) == ["ann", "bob"]
    assert len(users(tmp_path, columns={"user": ""})) == 4


@pytest.mark.parametrize(
    ("names", "hours"), [(("van-20240513-0800", "van-20240513-0801"), [2, 6]), (("p1", "p2"), [25])]
)
def test_other_files_stay_apart_with_a_notice(names, hours, tmp_path):
    saved(tmp_path, {f"{names[0]}.gpx": gpx(("", [1, 5])), f"{names[1]}.gpx": gpx(("", hours))})
    rows, log = rows_and_log(tmp_path)
    assert set(rows["user"]) == set(names) and any("--user NAME" in note for note in log.notes)


def test_tracks_over_the_same_hours_are_different_users(tmp_path):
    case = CASES / "04-two-tracks.gpx"
    routes = route(case)
    assert sorted(routes) == ["04-two-tracks/ann", "04-two-tracks/bob"]
    assert routes["04-two-tracks/ann"] == "HWGH" and users(case, user="me") == ["me"]

    def users_of(*tracks):
        return users(file(tmp_path, gpx(*tracks), "a.gpx"))

    assert users_of(("day 1", [1, 5]), ("day 2", [5, 29])) == ["a"]
    assert users_of(("x", [1, 5]), ("y", [25, 29]), ("x", [25, 29])) == ["a/x", "a/y"]
    assert users_of(("x", [1, 5]), ("x", [2, 6]), ("", [2, 6])) == ["a/3", "a/x 1", "a/x 2"]


def test_one_old_raw_signal_hides_no_paths(tmp_path):
    export = writers.android_paths(FIXES[:100])
    export["rawSignals"] = [{"position": {"LatLng": "1°, 1°", "timestamp": "2009-01-01T00:00:00Z"}}]
    assert len(read([file(tmp_path, json.dumps(export), "a.json")])) == 101


@pytest.mark.parametrize(
    ("form", "left_out"),
    [
        ("gpx", 1),
        ("owntracks", 1),
        ("recorder", 1),
        ("traccar", 1),
        ("overland", 2),
        ("android paths", 101),
    ],
)
def test_what_is_not_an_event_is_counted(form, left_out, tmp_path):
    _, log = rows_and_log(saved(tmp_path, writers.FIXES[form](FIXES)))
    assert log.left_out.total() == left_out and any("left out" in note for note in log.notes)


def test_the_points_of_a_line_that_outnumber_its_times_are_counted(tmp_path):
    lines = {"type": "MultiLineString", "coordinates": [[[4.85, 45.75]] * 3]}
    feature = {"type": "Feature", "geometry": lines, "properties": {"times": [[MAY_11_MS]]}}
    rows, log = rows_and_log(file(tmp_path, writers.collection([feature]), "a.geojson"))
    assert len(rows) == 1 and log.unread == {"bad_time": 2}


def test_the_purpose_of_a_stay_does_not_make_it_a_journey(tmp_path):
    content = (CASES / "18-trip-rows.csv").read_text().replace("Type", "Purpose")
    assert len(read([file(tmp_path, content)])) == 5


def test_journeys_are_counted_in_a_file_and_in_a_frame(caplog):
    case = CASES / "18-trip-rows.csv"
    assert rows_and_log(case)[1].left_out.total() == 2
    (forecaster := Forecaster("markov")).learn_many(pl.read_csv(case))
    assert len(forecaster.stays()) == 3 and "journeys: 2" in caplog.text


@pytest.mark.parametrize(
    "name", ["accuracy_meters", "hAcc", "GPS Accuracy (m)", "horizontalAccuracyInMeters"]
)
def test_accuracy_by_any_name(name, tmp_path):
    content = f"time,lat,lon,vertical_accuracy,{name}\n{MAY_11_MS},45.75,4.85,3,900"
    assert read([file(tmp_path, content)]).rows["accuracy_m"].item() == 900


def test_an_accuracy_that_is_not_read_gets_a_notice(tmp_path):
    _, log = rows_and_log(file(tmp_path, f"time,lat,lon,est_accuracy\n{MAY_11_MS},45.75,4.85,900"))
    assert any("--column accuracy_m=est_accuracy" in note for note in log.notes)


@pytest.mark.parametrize("hints", [{"date_order": "dmy"}, {"time_format": "%d%m%y %H%M%S"}])
def test_six_digit_dates_need_an_option(hints):
    with pytest.raises(RoamcastError, match="--date-order"):
        read([case := CASES / "06-six-digit-date-dmy.csv"])
    days = read([case], Hints(**hints)).rows["time"].cast(pl.Datetime("ms")).dt.strftime("%F")
    assert set(days) == {"2024-05-11", "2024-05-12", "2024-05-13"}


@pytest.mark.parametrize(
    ("times", "order"),
    [
        (["05.11.2024 07:00", "05.13.2024 07:00"], None),
        (["11.05.2024 07:00", "12.05.2024 07:00"], None),
        (["24/05/11 07:00", "24/05/12 07:00"], "ymd"),
        (["051124 07:00", "051324 07:00"], "mdy"),
        (["11052024 070000", "13052024 070000"], "dmy"),
    ],
)
def test_one_order_holds_for_every_date(times, order, tmp_path):
    path = with_times(tmp_path, *times)
    if order:
        with pytest.raises(RoamcastError, match="--date-order"):
            read([path])
    rows = read([path], Hints(date_order=order)).rows
    assert len(rows) == 2 and rows["time"][0] == MAY_11_MS


@pytest.mark.parametrize(
    ("time", "time_format"),
    [
        ("11052024070000", "%d%m%Y%H%M%S"),
        ("2024 132 09h00 +0200", "%Y %j %Hh%M %z"),
        ("11/05-24 7:00", "%d/%m-%y %H:%M"),
    ],
)
def test_any_spelling_is_read_with_its_format(time, time_format, tmp_path):
    with pytest.raises(RoamcastError, match="--time-format"):
        read([with_times(tmp_path, time)])
    rows, log = rows_and_log(with_times(tmp_path, time, "", time[1:] * 2), time_format=time_format)
    assert rows["time"].to_list() == [MAY_11_MS] and log.unread == {"bad_time": 2}


def test_year_day_and_month_are_not_taken_for_iso_dates(tmp_path):
    path = with_times(tmp_path, "2024-11-05 07:00", "2024-13-05 07:00", "2024-14-05 07:00")
    with pytest.raises(RoamcastError, match=r"2024-13-05.*--time-format"):
        read([path])
    assert read([path], Hints(time_format="%Y-%d-%m %H:%M")).rows["time"][0] == MAY_11_MS


def test_a_frame_takes_a_format_and_a_lost_zero_is_not_guessed():
    rows = {"date": [110524, 10624], "time": "0900", "lat": 45.75, "lon": 4.85, "place": ["a", "b"]}
    forecasts = Forecaster("markov").learn_many(
        pl.DataFrame(rows), time_format="%d%m%y %H%M", timezone="Europe/Paris"
    )
    assert forecasts["time"].dt.epoch("ms").to_list() == [MAY_11_MS]


@pytest.mark.parametrize(
    "time_format", ["", "dd/mm/yyyy", "%H:%M", "%d/%m", "%Y %d %d", "%Y-%m-%d %Z", "%Y%Q"]
)
def test_a_format_that_cannot_work_is_refused(time_format):
    with pytest.raises(RoamcastError, match="--time-format must"):
        Hints(time_format=time_format)


@pytest.mark.parametrize("orient", [None, "index", "split", "records", "table"])
def test_json_as_pandas_writes_it(orient, tmp_path):
    frame = pd.read_csv(case := CASES / "00-reference.csv", parse_dates=["time"])
    text = frame.to_json(orient=orient, date_format="iso")
    assert read([file(tmp_path, text, "a.json")]).rows.equals(read([case]).rows)


@pytest.mark.parametrize(
    "content",
    [
        '"user" "time" "lat" "lon"\n"1" "ann" "2024-05-11 07:00:00" 45.75 4.85\n',
        '"user" "time" "lat" "lon"\n"1" "ann" 2024-05-11 07:00:00 45.75 4.85\n',
        '"user" "time" "lat" "lon" "a" "b" "c" "d"\n"ann" 2024-05-11 07:00:00 45.75 4.85 1 2 3 NA',
        "user date time lat lon\n1 ann 2024-05-11 07:00:00 45.75 4.85\n",
        '"user"\t"time"\t"lat"\t"lon"\n"7"\t"ann"\t2024-05-11 07:00:00\t45.75\t4.85\n',
        '{"user":{"0":"ann"},"time":{"0":1715410800000},"lat":{"0":45.75},"lon":{"0":4.85}}',
    ],
    ids=range(6),
)
def test_tables_as_r_and_pandas_write_them(content, tmp_path):
    assert read([file(tmp_path, content, "a.txt")]).rows.rows() == [("ann", MAY_11_MS, 45.75, 4.85)]


def test_other_text_in_a_folder_is_passed_over(tmp_path):
    notes = (CASES / "21-folder-with-readme" / "README.txt").read_text()
    example = f"For example:\n\ntime,lat,lon\n{MAY_11_MS},1.5,1.5\n"
    saved(tmp_path, {"notes.txt": notes, "README.md": example, "a.ini": "[main]\na=1"})
    with_times(tmp_path, MAY_11_MS)
    rows, log = rows_and_log(tmp_path)
    assert len(rows) == 1 and sum("passed over" in note for note in log.notes) == 3


def test_columns_are_named_by_position():
    gowalla, fields = CASES / "24-gowalla-layout.txt", {"time": "2", "lat": "3", "lon": "4"}
    with pytest.raises(RoamcastError, match="--column user=1"):
        read([gowalla], Hints(fields))
    assert route(gowalla, columns=fields | {"user": "1", "place": "5"})["0"] == "WGH" * 3
    case = CASES / "24-tdrive-layout.txt"
    rows = read([case], Hints({"user": "1", "time": "2", "lon": "3", "lat": "4"})).rows
    assert len(rows) == len(case.read_text().splitlines())
    assert rows.row(0) == ("7", 1715558400000, 39.90009, 116.40014)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("23-track.kml", "is KML.*gpsbabel -i kml"),
        ("23-track.nmea", "is NMEA.*gpsbabel -i nmea"),
        ("23-track.fit", "is FIT.*gpsbabel -i garmin_fit"),
        ("24-porto-layout.csv", "Porto taxi trips.*a row for each point"),
        ("24-gowalla-layout.txt", "has no header.*by position"),
        ("24-tdrive-layout.txt", "has no header.*by position"),
        ("26-timeline-edits.json", "Timeline Edits.*Timeline.json"),
        ("26-moving-features.json", "OGC Moving Features"),
        ("26-gpx-without-times.gpx", "it has no time"),
        ("26-linestrings.csv", "geom is not a point"),
        ("26-decimal-commas-in-commas.csv", "more fields than the header"),
    ],
)
def test_a_refusal_names_the_cause_and_no_option_that_cannot_work(name, message):
    with pytest.raises(RoamcastError, match=message) as refusal:
        read([CASES / name])
    assert (" --" in str(refusal.value)) == ("no header" in message)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('<?xml version="1.0"?><TrainingCenterDatabase/>', "is TCX.*gpsbabel -i gtrnctr"),
        ("lat,lon,name\n45.75,4.85,home", "no column seems to hold the time"),
        ("time,steps\n2024-05-11T07:00Z,12", "no column seems to hold the lat or lon"),
        ("time,lat,lon\n2024-05-11T07:00Z,4545.0054,451.0090", "degrees and minutes"),
        ("time,lat,lon\n2024-05-11T07:00Z,457500900,48501500", "latitudeE7"),
        (
            writers.collection([{"type": "Feature", "geometry": {"type": "LineString"}}]),
            "LineString, not a point",
        ),
    ],
    ids=range(6),
)
def test_no_option_is_advised_where_none_would_work(content, message, tmp_path):
    with pytest.raises(RoamcastError, match=message) as refusal:
        read([file(tmp_path, content, "a.txt")])
    assert " --" not in str(refusal.value)


def test_the_columns_that_a_refusal_advises_work(tmp_path):
    path = file(tmp_path, "seen,shape\n2024-05-11T07:00Z,POINT (4.85 45.75)")
    with pytest.raises(RoamcastError) as refusal:
        read([path])
    advised = dict(re.findall(r"--column (\w+)=(\w+)", str(refusal.value)))
    assert read([path], Hints(advised)).rows.rows() == [("a", MAY_11_MS, 45.75, 4.85)]
