"""Dates that a GPS receiver's overflowing count of weeks has made 1,024 weeks early."""

from pathlib import Path

import polars as pl
import pytest

from roamcast import Forecaster
from roamcast.traces import external_sort
from roamcast.traces.read import read
from roamcast.traces.rejections import RejectionLog
from roamcast.traces.rollover import Rollovers
from tests.support.helpers import START_S, roamcast

CASE = Path(__file__).parent.parent / "cases" / "15-rollover.jsonl"
DAY_MS, ROLLOVER = 86_400_000, 7 * 1024  # The rollover is in days.


def on(days, user="u"):
    times_ms = [START_S * 1000 + round(day * DAY_MS) for day in days]
    return pl.DataFrame({"user": user, "time": times_ms, "lat": 45.76, "lon": 4.83})


def early(*days):
    return [day - ROLLOVER for day in days]


def test_replay_corrects_a_lasting_rollover_and_says_so(tmp_path):
    done = roamcast("replay", CASE, "--visits-out", tmp_path / "visits.csv")
    wrong = CASE.read_text().count('"2004-')
    assert f"{wrong} rows were moved on by 1,024 weeks" in done.said
    visits = pl.read_csv(tmp_path / "visits.csv")
    assert visits["since"].str.starts_with("2024-05").all()
    home, work, gym = 45.75, 45.78, 45.765
    assert visits["lat"].to_list() == pytest.approx([home, work, gym] * 2 + [home], abs=0.002)


def test_learn_many_corrects_it_too(caplog):
    rows = pl.read_ndjson(CASE).sample(fraction=1, shuffle=True, seed=1)
    forecasts = Forecaster("markov").learn_many(rows)
    assert set(forecasts["time"].dt.year()) == {2024} and forecasts["visit"].max() == 7
    assert "moved on by 1,024 weeks" in caplog.text


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0, 10, *early(11, 400)], [0, 10, 11, 400]),
        ([0, 10, *early(-7)], [-7, 0, 10]),
        ([0, 10, *early(100)], [0, 10, 100]),
        ([0, 10, *early(-7.01)], None),
        ([0, 10, *early(100.01)], None),
        ([-15_000, 0, *early(1), 30_000], [-15_000, 0, 1, 30_000]),  # Other wrong dates stay.
        ([0, 1, 2, 1 + ROLLOVER], None),  # One row is late, and the rest are right.
        (list(range(-ROLLOVER, 10, 1024)), None),  # These are twenty years of real rows.
    ],
)
def test_only_an_era_that_would_carry_on_from_the_next_is_moved(given, expected, tmp_path):
    other = on(early(5), "someone in 2004")
    pl.concat([on(given), other]).write_parquet(path := tmp_path / "trace.parquet")
    rows = read([path], rejections=(log := RejectionLog())).rows
    assert rows.filter(user="u")["time"].equals(on(expected or sorted(given))["time"])
    assert rows.filter(user="someone in 2004")["time"].equals(other["time"])
    assert any("1,024 weeks" in note for note in log.notes) == bool(expected)


def test_shuffled_stays_that_do_not_fit_in_memory_are_corrected(tmp_path, monkeypatch):
    monkeypatch.setattr(external_sort, "RUN_BYTES", 200_000)
    users = [on([(3 * i + n) / 1000 for i in range(20_000)], f"u{n}") for n in range(3)]
    right = pl.concat(users).with_columns(until=pl.col("time") + 1000).sort("time")
    is_early = (pl.col("user") != "u1") & (pl.row_index() >= 15_000)
    wrong = right.with_columns(pl.col("time", "until") - is_early * (ROLLOVER * DAY_MS))
    for n, part in enumerate(wrong.sample(fraction=1, shuffle=True, seed=1).iter_slices(10_000)):
        part.write_parquet(tmp_path / f"{n}.parquet")
    assert read([tmp_path], rejections=(log := RejectionLog())).rows.equals(right)
    assert any(note.startswith("30,000 rows") for note in log.notes)


def test_a_trace_of_under_nineteen_years_is_not_read_again():
    trace = external_sort.Trace([on([0]), on([-19 * 365])])
    tables = iter(trace)
    assert Rollovers(tables, trace.span_ms).rows == 0
    assert sum(map(len, tables)) == 2
