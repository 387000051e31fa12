"""A user who falls silent is announced on time, and taken back if they never stopped."""

import orjson
import polars as pl
import pytest

from roamcast import Forecaster
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.replay import run_engine, with_ticks
from roamcast.state.tracker_cache import TrackerCache
from roamcast.state.users import Users
from roamcast.stream.admin import erasure
from roamcast.stream.engine.core import Engine
from roamcast.stream.monitoring.accuracy import Scores
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.traces import table
from tests.support.helpers import (
    NOW_MS,
    START_S,
    drive,
    event,
    metres,
    roamcast,
    run,
    stay,
    stays_in,
)
from tests.support.in_memory import driven

ARRIVING = [*stay(0, 30), *drive(30, 40, 0, 5000), event(40, 5000)]
LEAVING = drive(300, 310, 5100, 9000)
OUT_OF_A_TUNNEL = [*drive(60, 70, 15_000, 20_000), *stay(70, 90, 20_000)]


def rows_of(events):
    return table.in_time_order(table.normalise(pl.DataFrame(events)))


def replayed(events, engine=None):
    outputs = run_engine(engine or Engine(Settings()), rows_of(events))
    return [forecast for output in outputs for forecast in output.forecasts]


def test_an_arrival_is_presumed_at_its_deadline_and_never_announced_again():
    forecasts = run(ARRIVING + LEAVING).forecasts[2:]
    assert [(f["trigger"], f["time"][11:16], f["at"]["presumed"]) for f in forecasts] == [
        ("arrived", "06:52", True),
        ("departed", "11:03", False),
    ]


@pytest.mark.parametrize("then", [LEAVING, OUT_OF_A_TUNNEL, stay(41, 70, 5000)])
def test_a_presumed_forecast_owes_nothing_to_the_event_that_follows(then):
    forecaster = Forecaster()
    told = [f for each in ARRIVING for f in forecaster.learn_one(each)]
    told += forecaster.advance_to(then[0]["time"])
    early = len(told)
    told += [f for each in then for f in forecaster.learn_one(each)]
    assert told == run(ARRIVING + then).output.forecasts
    assert early == 2 + (then[0]["time"] > START_S + 52 * 60)


def test_a_tunnel_is_retracted_and_nothing_of_it_is_learned():
    engine, open_road = Engine(Settings(), Crowd()), Engine(Settings(), Crowd())
    result = run(ARRIVING + OUT_OF_A_TUNNEL, engine)
    clean = run(ARRIVING + drive(41, 60, 5500, 15_000) + OUT_OF_A_TUNNEL, open_road)
    (correction,) = result.output.corrections
    assert (correction.kind, correction.visit_id) == ("retracted", result.visits[1]["id"])
    assert result.forecasts[-1] == clean.forecasts[-1]
    assert engine.crowd.spots == open_road.crowd.spots
    assert engine.models[0].dump() == open_road.models[0].dump()


@pytest.mark.parametrize(("then", "places"), [(LEAVING, [5]), (OUT_OF_A_TUNNEL, [20])])
def test_live_accuracy_counts_a_presumed_visit_only_if_it_stands(then, places):
    result = run(ARRIVING + then)
    km = {visit["place"]: round(metres(visit, event(0)) / 1000) for visit in result.visits}
    assert [km[verdict.place] for verdict in Scores().update(result.output.forecasts)] == places


def test_a_timer_does_not_make_later_events_late():
    forecaster = Forecaster("markov")
    forecaster.learn_one(event(0))
    assert forecaster.advance_to(START_S + 86_400) and not forecaster.advance_to(START_S + 90_000)
    for each in drive(1, 10, 500, 5000):
        forecaster.learn_one(each)
    assert not forecaster.summary.rejections and forecaster.stays().is_empty()


def test_a_replay_fires_timers_between_other_users_events_and_none_after_the_last():
    forecasts = replayed(ARRIVING + stay(45, 200, 9000, user="other") + [event(199, user="last")])
    assert [(f.user, f"{f.time:%H:%M}") for f in forecasts[2:]] == [
        ("u", "06:52"),
        ("other", "06:55"),
    ]


def test_where_fixes_are_far_apart_the_first_that_is_clearly_away_is_a_departure():
    forecasts = run([*stay(0, 200, every=20), event(200, 2000)]).forecasts
    assert [(f["trigger"], f["time"][11:16]) for f in forecasts[1:]] == [("departed", "09:20")]


@pytest.mark.parametrize(("wakes_m", "parked"), [(5600, [(5, 40, 50)]), (90_000, [])])
def test_a_van_that_wakes_after_weeks_keeps_its_stop_if_it_is_still_there(wakes_m, parked):
    engine = Engine(Settings("markov"))
    run([*ARRIVING, event(30_000, wakes_m)], engine)
    assert stays_in(engine) == [(0, 0, 30), *parked]


def test_being_told_the_time_learns_the_late_events_that_are_held():
    forecaster = Forecaster("markov")
    for minute in 600, 610, 0:
        forecaster.learn_one(event(minute, place=f"p{minute}"))
    assert not forecaster.summary.corrections and not forecaster.advance_to(START_S + 86_400)
    assert forecaster.summary.corrections == {"found": 1}


def test_weeks_without_a_fix_are_no_stay():
    engine, later = Engine(Settings("markov")), 106 * 24 * 60
    run(stay(0, 30) + stay(later, later + 30), engine)
    assert stays_in(engine) == [(0, 0, 29), (0, later, None)]


@pytest.fixture
def new_worker(store, topic, clock):
    def start(**options):
        return driven(LocationsJob(Settings("markov"), store, clock=clock, **options), topic)

    return start


def wait(worker, clock, minutes):
    for seconds in 60 * minutes - 3, 1, 1, 1:
        clock.elapsed_s += seconds
        worker.run()


def presumed(topic):
    visits = [orjson.loads(record.value) for record in topic.sent if record.topic == "visits"]
    return [visit["user"] for visit in visits if visit["presumed"]]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_worker_sends_one_tick_once_the_wait_since_receipt_is_over(
    new_worker, topic, clock, restarts
):
    worker = new_worker(cached_users=2)  # The crowd of other users empties its cache.
    topic.append(ARRIVING + [e for user in "abcde" for e in stay(0, 15, user=user)])
    wait(worker, clock, 11)
    assert not presumed(topic)
    wait(worker := new_worker() if restarts else worker, clock, 2)
    assert presumed(topic) == ["u"]
    wait(worker, clock, 60)
    assert [record.key for record in topic.sent if record.topic == "locations"] == [b"u"]


def test_a_tick_does_not_bring_an_erased_user_back(new_worker, topic, clock, store):
    topic.append(ARRIVING)
    wait(worker := new_worker(), clock, 1)
    erasure.forget(store, "u", clock.now_ms)
    clock.elapsed_s += 60
    _, records = with_ticks(
        rows_of([*ARRIVING, event(99, user="v")]), Engine(Settings(), models=[])
    )
    topic.append_sent([record for record in records if record.headers], clock.now_ms())
    wait(worker, clock, 30)
    assert not presumed(topic) and not store.owned(["u"])


def test_a_record_stamped_by_a_clock_that_is_ahead_locks_nobody_out(new_worker, topic, clock):
    ahead_ms = NOW_MS + 365 * 86_400_000
    topic.append([event(0) | {"time": ahead_ms}], ahead_ms)
    topic.append(stay(0, 15))
    wait(worker := new_worker(), clock, 1)
    assert worker.monitor.summary.rejections == {"future": 1} and worker.monitor.summary.visits == 1


def test_a_backfill_leaves_every_timer_where_a_worker_finds_it(store, state, tmp_path):
    for user, minute in ("u", 0), ("v", 500):
        path = tmp_path / f"{user}.csv"
        pl.DataFrame([event(minute, user=user)]).write_csv(path)
        options = "--state", state, "--namespace", store.namespace, "--partitions", 1
        assert not roamcast("replay", path, "--model", "markov", *options).lines
    TrackerCache(store.partition(0), users := Users())
    assert sorted(users.names[slot] for slot in users.with_timers()) == ["u", "v"]
