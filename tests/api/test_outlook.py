"""Outlooks, times to a place, arrivals and loads, from Python and in files."""

from datetime import timedelta
from itertools import pairwise

import polars as pl
import pytest

from roamcast import Forecaster
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.replay import Pauses, run_engine
from roamcast.simulation import simulate
from roamcast.simulation.devices import reports_of
from roamcast.stream.engine.core import Engine
from roamcast.stream.fleet.fleet import Fleet
from roamcast.stream.fleet.personal import outlook_host
from roamcast.stream.messages.encoding import encode
from roamcast.traces import table
from tests.support.helpers import CHECK_INS, event, roamcast, stay
from tests.support.vans import DAY_MIN, at_s, depot_file, rounds, until

VANS = [f"van-{n}" for n in range(6)]


@pytest.fixture
def by(tmp_path):
    """Return a forecaster that has learned the vans' rounds up to an hour of the tenth day."""

    def learned(hour):
        forecaster = Forecaster(places=depot_file(tmp_path))
        forecaster.learn_many(pl.DataFrame(until(rounds(), at_s(9, hour))))
        return forecaster

    return learned


def test_an_outlook_starts_from_the_stay_and_follows_the_routine(by):
    outlook = by(12).outlook("van-0")
    tops = {slot.time.hour: slot.places[0] for slot in outlook.slots if slot.places}
    assert (outlook.state, len(outlook.slots)) == ("staying", 48)
    assert [tops[hour].place for hour in (13, 20, 3, 10)] == [
        outlook.place,
        *["depot"] * 2,
        outlook.place,
    ]
    assert tops[13].p > 0.9 < tops[20].p and tops[20].label == "depot"
    assert abs(outlook.leave.p50.timestamp() - at_s(9, 16.5)) < 3600


def test_a_moving_user_is_expected_where_the_trip_leads(by):
    forecaster = by(16.8)
    eta = forecaster.eta("van-3", "depot", within_min=30)
    assert forecaster.outlook("van-3").state == "moving"
    assert eta.p > 0.8 and abs(eta.eta.p50.timestamp() - at_s(9, 17)) < 600
    assert forecaster.eta("van-3", "home", within_min=30) == eta
    assert forecaster.eta("van-3", "nowhere") is forecaster.outlook("nobody") is None


def test_whoever_has_outstayed_their_time_gets_a_later_one(by):
    forecaster = by(12)
    for hour in 17, 23, 60:
        outlook = forecaster.outlook("van-0", now=at_s(9, hour))
        assert outlook.time.timestamp() == at_s(9, hour)
        assert outlook.time <= outlook.leave.p10
        assert outlook.time < outlook.slots[0].time <= outlook.time + timedelta(minutes=30)


def test_a_device_that_has_gone_for_good_is_at_no_place_but_a_parked_one_is(by):
    forecaster, start = by(20), 10 * DAY_MIN
    assert forecaster.outlook("van-1", now=at_s(16, 0)).state == "staying"
    forecaster.learn_many(pl.DataFrame(stay(start, start + 12 * DAY_MIN, every=600, user="van-0")))
    states = [forecaster.outlook(van, now=at_s(23, 0)).state for van in VANS]
    assert states == ["staying", *["elsewhere"] * 5]
    assert forecaster.arrivals("depot", now=at_s(23, 0)).now == 1


@pytest.mark.parametrize("hour", [7.5, 8.2, 16.2, 16.8])
def test_the_sums_agree_with_each_users_answers(by, hour):
    forecaster, now = by(hour), at_s(9, hour)
    for minutes in 15, 30, 60:
        arrivals = forecaster.arrivals("depot", minutes, now)
        own = {van: forecaster.eta(van, "depot", minutes, now) for van in VANS}
        assert {e.user: (e.p, e.eta) for e in arrivals.users} == {
            van: (each.p_arrive, each.eta) for van, each in own.items() if each.p_arrive
        }
        assert arrivals.expected == pytest.approx(sum(each.p_arrive for each in own.values()))
        assert arrivals.low - 1 < arrivals.expected < arrivals.high + 1
        depot = forecaster.areas(minutes, now).filter(label="depot").row(0, named=True)
        assert (depot["now"], depot["arrivals"]) == (arrivals.now, arrivals.expected)
        assert arrivals.now == sum(each.is_there for each in own.values())
    assert (arrivals.expected > 4) == (hour > 16)


def test_all_questions_are_for_one_time_by_default(by):
    forecaster = by(12)
    forecaster.learn_one(event(9 * DAY_MIN + 10 * 60, user="another"))
    assert forecaster.eta("van-0", "depot").time == forecaster.arrivals("depot").time
    forecaster.advance_to(at_s(9, 16.2))
    assert forecaster.outlook("van-0").time.timestamp() == at_s(9, 16.2)


def test_a_stay_is_under_way_until_the_end_that_its_event_gave():
    def asked(last_hour):
        forecaster = Forecaster()
        for day, hour in enumerate([14, 14, 14, last_hour]):
            forecaster.learn_one(event(day * DAY_MIN, place="yard", until=at_s(day, hour)))
        return forecaster.outlook("u", now=at_s(3, 10)), forecaster.arrivals(
            "yard", now=at_s(3, 10)
        )

    outlook, arrivals = asked(12)
    assert (outlook.state, outlook.time.timestamp(), arrivals.now) == ("staying", at_s(3, 10), 1)
    assert asked(20) == (outlook, arrivals) and outlook.leave


@pytest.mark.parametrize("visits", ["stays", "cells"])
def test_someone_who_has_never_left_is_at_home(visits):
    forecaster = Forecaster(visits=visits)
    forecaster.learn_many(pl.DataFrame(stay(0, 2 * DAY_MIN, every=10)))
    assert forecaster.eta("u", "home").is_there and forecaster.areas()["now"].sum() == 1


def test_an_outlook_knows_that_a_check_in_will_run_out():
    forecaster = Forecaster()
    forecaster.learn_one(event(0, place="cafe"))
    later = forecaster.outlook("u", now=at_s(0, 7.9)).slots[4]
    assert sum(each.p for each in later.places) < 0.1


def test_a_forgotten_user_leaves_the_sums(by):
    forecaster = by(16.8)
    assert len(forecaster.arrivals("depot").users) == 6
    forecaster.forget("van-0")
    assert sorted(each.user for each in forecaster.arrivals("depot").users) == VANS[1:]


def test_a_saved_forecaster_gives_the_same_outlook(by, tmp_path):
    forecaster = by(12)
    forecaster.save(tmp_path / "saved.db")
    loaded = Forecaster.load(tmp_path / "saved.db", places=depot_file(tmp_path))
    assert loaded.outlook("van-1") == forecaster.outlook("van-1")


@pytest.mark.parametrize(
    ("ask", "why"),
    [
        (lambda f: f.outlook("u", hours=49), "from 1 to 48"),
        (lambda f: f.outlook("u", now="2020-01-01"), "before the latest event"),
        (lambda f: f.eta("u", "a", within_min=0), "from 1 to 2,880"),
        (lambda f: f.areas(30.0), "a whole number"),
        (lambda f: f.areas(45), "one of 15, 30, 60"),
    ],
)
def test_a_question_out_of_range_says_why(ask, why):
    forecaster = Forecaster()
    forecaster.learn_many(pl.DataFrame(CHECK_INS))
    with pytest.raises(RoamcastError, match=why):
        ask(forecaster)


def answers(rows, check):
    """Call `check` with every user's outlook at each seventh hour of a replay."""
    settings = Settings()
    engine = Engine(settings, models=[], outlook=outlook_host(settings))
    pauses = Pauses(
        7 * 3_600_000, lambda now_ms: check(engine.subjects(engine.users.histories), now_ms)
    )
    list(run_engine(engine, rows, pauses=pauses))


def town(device):
    lives = simulate.lives(4, 8, seed=5)
    return table.in_time_order(pl.concat(reports_of(life, device) for life in lives))


@pytest.mark.parametrize("device", ["steady", "owntracks-ios", "tunnels"])
def test_chances_sum_to_one_and_nobody_is_at_a_place_before_arriving(device):
    states = set()

    def check(subjects, now_ms):
        for subject in subjects:
            now_ms = subject.renewed_ms(now_ms)
            outlook = subject.outlook_at(
                Settings(), now_ms, [now_ms + 3_600_000 * h for h in (1, 9, 48)]
            )
            states.add(outlook.state)
            for slot in outlook.slots:
                chances = [slot.p_moving, slot.p_elsewhere, *(each.p for each in slot.places)]
                assert min(chances) >= 0 and sum(chances) == pytest.approx(1, abs=1e-9)
            for each in outlook.slots[0].places:
                within = [
                    subject.time_to(Settings(), now_ms, each.place, m).p for m in (10, 60, 600)
                ]
                assert each.p <= within[1] and all(a <= b for a, b in pairwise(within))

    answers(town(device), check)
    assert {"staying", "moving"} <= states


def test_no_answer_depends_on_later_events():
    def said(rows):
        found = {}

        def note(subjects, now_ms):
            outlooks = [subject.outlook(Settings(), now_ms) for subject in subjects]
            loads = Fleet.of(subjects, Settings(), now_ms).loads.page(now_ms, 60, "", None)
            found[now_ms] = encode([outlooks, loads])

        answers(rows, note)
        return found

    rows = town("owntracks-ios")
    whole = said(rows)
    cut_ms = sorted(whole)[15]
    later = pl.col("time") > cut_ms
    other = said(rows.with_columns(lat=pl.col("lat") + 0.004 * later))
    assert [time_ms for time_ms in whole if whole[time_ms] == other[time_ms]] == sorted(whole)[:16]


def test_the_areas_file_leaves_out_those_of_fewer_than_five_users(tmp_path):
    pl.DataFrame(rounds(days=4)).write_parquet(trace := tmp_path / "vans.parquet")
    places, out = ("--places", depot_file(tmp_path)), tmp_path / "areas.csv"
    forecasts = roamcast("replay", trace, *places, "--areas-out", out).lines
    assert forecasts == roamcast("replay", trace, *places).lines
    areas = pl.read_csv(out, try_parse_dates=True)
    assert areas["area"].n_unique() == 2  # the depot and its zone, but no van's own site
    assert areas.select(pl.max_horizontal("now", "expected").min()).item() >= 5
    assert areas["now"].min() >= 5 and areas["now"].has_nulls()
    assert areas["id"].is_unique().all() and set(areas["time"].dt.minute()) == {0, 15, 30, 45}


def test_a_fleet_that_was_kept_up_equals_one_that_is_counted_afresh():
    kept, settings, compared = Fleet(Settings()), Settings(), []

    def said(fleet, now_ms):
        places = fleet.places(now_ms, "", 1000)
        arrivals = [fleet.arrivals(each.place, now_ms, 600) for each in places.places]
        return places, arrivals, fleet.users(now_ms, "", 9), fleet.loads.page(now_ms, 30, "", None)

    def check(subjects, now_ms):
        gone = f"user-{len(compared) % 5}"
        for subject in subjects:
            kept.renew(subject, now_ms)
        kept.remove(gone)
        afresh = Fleet.of([s for s in subjects if s.user != gone], settings, now_ms)
        compared.append(said(kept, now_ms) == said(afresh, now_ms))

    rows = town("steady")  # A second user at each position makes every place a shared one.
    answers(table.in_time_order(pl.concat([rows, rows.with_columns(pl.col("user") + "b")])), check)
    assert len(compared) > 20 and all(compared)
