"""The simulated city."""

import polars as pl
import pytest

from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.stream.engine.core import Engine
from roamcast.traces import table
from tests.support.helpers import metres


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
        outputs = run_engine(Engine(Settings(), models=[]), simulate.fixes_of(life, interval_s))
        visits = [arrival for output in outputs for arrival in output.visits]
        for arrival in visits:
            current = [s for s in stays if s["time"] <= 1000 * arrival.time.timestamp()][-1]
            invented += metres(current, {"lat": arrival.lat, "lon": arrival.lon}) > 200
        true, found = true + len(stays), found + len(visits)
    assert recall * true < found <= true
    assert invented <= 0.01 * found
