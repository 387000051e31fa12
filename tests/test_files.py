"""Reading traces, and simulating them."""

from collections import Counter

import polars as pl
import pytest

from roamcast.models.settings import RoamcastError, Settings
from roamcast.replay import through
from roamcast.stream.engine import Engine
from roamcast.traces import simulate, table
from roamcast.traces.read import read
from tests.helpers import metres

CLEAN = """user,time,lat,lon,place
007,2024-05-01T08:00:00+02:00,45.75,4.83,café
7,2024-05-01T09:00:00+02:00,45.76,4.84,
"""


def forecasts(*paths):
    outputs = through(Engine(Settings("stmp-jsp")), read(paths).rows)
    return [message.json for output in outputs for message in output.forecasts]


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
    ],
    ids=range(10),
)
def test_a_csv_as_people_save_it(content, tmp_path):
    saved = read([written(tmp_path, content, "saved.csv")])
    assert saved.rows.equals(read([written(tmp_path, CLEAN)]).rows)
    assert not saved.unread


def test_bad_rows_are_counted_and_the_first_are_shown(tmp_path):
    bad = "7,soon,45,4,\n,2024-05-01T09:00:00Z,45,4,\n7,2024-05-01T09:00:00Z,north,4,\n"
    trace = read([written(tmp_path, CLEAN + bad)])
    assert (len(trace.rows), trace.unread) == (2, Counter(bad_time=1, bad_field=2))
    assert "row 3: cannot use time 'soon'" in trace.examples[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "id,when\n1,2\n",
            "expected the columns user, time, lat, lon, but found id, when",
        ),
        ("a.csv", "user,time,lat,lon\nu,03/04/2024 10:00,45,4\n", "ISO 8601"),
        ("a.csv", "user,time,lat,lon,LAT\n", "two columns are named lat"),
        ("a.csv", "user,time,lat,lon\n", "no row is usable"),
        ("a.csv", "", "a.csv"),
        ("a.jsonl", '\n{"user": "u"}\n', "line 2: Object missing required field `time`"),
        ("a.jsonl", '[\n{"user": "u"}\n]', "one event a line"),
        ("a.parquet", "text", "cannot read"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_an_unusable_file_says_why(name, content, message, tmp_path):
    with pytest.raises(RoamcastError, match=message):
        read([written(tmp_path, content, name)])


def test_the_simulator_is_seeded():
    first, again, other = (simulate.fixes_of(next(simulate.lives(1, 3, s)), 60) for s in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)


def test_simulated_people_sleep_at_home_work_on_weekdays_and_differ():
    stays = table.with_dates(pl.concat(map(simulate.stays_of, simulate.lives(60, 56, seed=0))))
    nights = stays.filter(pl.col("until") - pl.col("time") > pl.duration(hours=11))
    assert (nights["category"] == "home").mean() > 0.99
    assert set(stays.filter(category="office")["time"].dt.weekday()) == {1, 2, 3, 4, 5}
    ratios = stays.group_by("user").agg(pl.col("place").n_unique() / pl.len())["place"]
    assert ratios.max() > 3 * ratios.min()


@pytest.mark.parametrize(("interval_s", "recall"), [(10, 0.93), (60, 0.93), (1200, 0.75)])
def test_the_stays_that_were_simulated_are_found(interval_s, recall):
    true = found = invented = 0
    for life in simulate.lives(10, 7, seed=3):
        stays = simulate.stays_of(life).to_dicts()
        outputs = through(Engine(Settings(), models=[]), simulate.fixes_of(life, interval_s))
        visits = [arrival for output in outputs for arrival in output.visits]
        for arrival in visits:
            current = [s for s in stays if s["time"] <= arrival.visit.time_ms][-1]
            invented += metres(current, arrival.visit._asdict()) > 200
        true, found = true + len(stays), found + len(visits)
    assert recall * true < found <= true
    assert invented <= 0.01 * found
