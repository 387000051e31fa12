"""The simulated devices."""

from itertools import pairwise
from typing import get_args

import numpy as np
import polars as pl
import pytest

from roamcast.simulation import simulate
from roamcast.simulation.city import Spot, Stay
from roamcast.simulation.delivery import delivered
from roamcast.simulation.devices import DEVICES, reports_of, thinned
from roamcast.simulation.names import Device
from roamcast.simulation.roads import DAY_S
from roamcast.traces import table
from tests.support.helpers import event, metres, roamcast

HOME, WORK = Spot("home", "home", 0, 0), Spot("work", "office", 12_000, 0)
TRIP_S, DAYS = 2400, 10


def commuter():
    """Leaves at 08:00 and at 20:00 each day, and travels in a straight line at 5 m/s."""
    leaves_s = [8 * 3600 + i * DAY_S // 2 for i in range(2 * DAYS)]
    spans_s = zip([0] + [s + TRIP_S for s in leaves_s], [*leaves_s, DAYS * DAY_S], strict=True)
    stays = [Stay((HOME, WORK)[i % 2], *span_s) for i, span_s in enumerate(spans_s)]
    return "u", stays, np.random.default_rng(0)


def into_trip_s(rows):
    return ((rows["time"] - simulate.START_MS) // 1000 - 8 * 3600) % (DAY_S // 2)


def steps_m(rows):
    return pl.Series(metres(a, b) for a, b in pairwise(rows.to_dicts()))


@pytest.mark.parametrize("device", get_args(Device))
def test_each_device_is_seeded_and_reports_usable_events_in_order(device):
    first, again, other = (reports_of(next(simulate.lives(1, 3, s)), device) for s in (1, 1, 2))
    assert first.equals(again) and not first.equals(other)
    assert first["time"].diff().min() > 0 and table.faults(first).count() == 0
    assert first["time"].max() < simulate.START_MS + 4 * DAY_S * 1000


@pytest.mark.parametrize("device", DEVICES)
def test_someone_who_never_leaves_home_is_reported_by_all_but_a_vehicle(device):
    rows = reports_of(("u", [Stay(HOME, 0, DAY_S)], np.random.default_rng(0)), device)
    assert rows.is_empty() == device.startswith("ignition")


def test_the_steady_phone_is_the_plain_simulation():
    assert reports_of(commuter(), "steady").equals(simulate.fixes_of(commuter(), 60))


@pytest.mark.parametrize(("device", "step_m"), [("owntracks-ios", 500), ("traccar-client", 75)])
def test_a_phone_that_reports_by_distance_is_silent_at_rest(device, step_m):
    rows = reports_of(commuter(), device)
    assert steps_m(rows).median() == pytest.approx(step_m + 7, abs=15)
    assert into_trip_s(rows[1:]).max() < TRIP_S


def test_a_vehicle_reports_from_two_minutes_into_each_trip():
    seconds = into_trip_s(reports_of(commuter(), "ignition"))
    assert seconds.to_list() == list(range(120, TRIP_S, 30)) * 2 * DAYS


@pytest.mark.parametrize(
    ("device", "silent", "minutes"),
    [("owntracks-android", "owntracks-ios", 15), ("ignition-heartbeat", "ignition", 5)],
)
def test_pings_fill_every_silence_with_the_last_position(device, silent, minutes):
    rows, fixes = reports_of(commuter(), device), reports_of(commuter(), silent)
    is_fix, gaps_ms = rows["time"].is_in(fixes["time"].implode()), rows["time"].diff()
    assert rows.filter(is_fix).equals(fixes)
    assert set(gaps_ms.filter(~is_fix)) == {gaps_ms.max()} == {minutes * 60_000}
    assert rows.drop("time").filter(~is_fix).equals(rows.drop("time").shift().filter(~is_fix))
    assert simulate.START_MS + DAYS * DAY_S * 1000 - rows["time"][-1] <= minutes * 60_000


def test_the_noisy_device_errs_by_80_m_and_does_not_say_so():
    rows = reports_of(commuter(), "noisy")
    assert "accuracy_m" not in rows and set(rows["time"].diff()[1:]) == {300_000}
    assert rows["lat"].std() * 111_195 == pytest.approx(80, rel=0.05)


def test_tunnels_hide_5_to_25_minutes_of_some_trips():
    rows = reports_of(commuter(), "tunnels", 10).with_columns(gap_s=pl.col("time").diff() // 1000)
    exits = rows.filter(pl.col("gap_s") > 10)
    assert 2 < len(exits) < DAYS + 2 and exits["gap_s"].is_between(300, 1520).all()
    assert into_trip_s(exits).max() < TRIP_S and (into_trip_s(exits) - exits["gap_s"]).min() > 0


@pytest.mark.parametrize("origin", [(45.0, 5.0), (-70.0, 179.99)])
def test_thinning_measures_from_each_users_last_kept_fix(origin):
    rows = pl.DataFrame(event(i, 200 * i, user=u, origin=origin) for i in range(8) for u in "ab")
    assert thinned(rows, 500).equals(rows[[0, 1, 6, 7, 12, 13]])


def test_the_command_writes_a_devices_rows_in_their_order_of_delivery(tmp_path):
    out = tmp_path / "city.parquet"
    options = "simulate", "--users", 2, "--days", 2, "--seed", 4, "--out", out
    roamcast(*options, "--device", "owntracks-android", "--disorder", "shuffled")
    written = pl.read_parquet(out)
    for n, life in enumerate(simulate.lives(2, 2, 4)):
        expected = delivered(reports_of(life, "owntracks-android"), "shuffled", 4 + n)
        assert written.filter(user=life[0]).equals(table.with_dates(expected))
    assert written.select(pl.col("time").cum_max().over("user"))["time"].is_sorted()
    refused = roamcast(*options, "--device", "noisy", "--kind", "stays", fails=True)
    assert "--device goes with --kind fixes" in refused.said
