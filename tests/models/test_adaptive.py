"""The default model. What holds for every model is in test_engine.py."""

from datetime import datetime

import numba
import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast.models.adaptive import leave, network, novelty, returns
from roamcast.models.adaptive.inference import Networks
from roamcast.models.adaptive.model import Adaptive
from roamcast.models.adaptive.situation import AT_ARRIVAL, situate
from roamcast.models.base import Query
from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd, CrowdTables
from roamcast.models.host import ModelHost
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.stream.engine.core import Engine
from roamcast.traces import table
from tests.support.helpers import START_S, event, metres, run

HOUR, DAY = 60, 24 * 60


def compiled(function):
    return numba.njit(error_model="numpy")(function)


def visit(day, hour, hours, place, east_m, **more):
    minute = day * DAY + (hour - 8) * HOUR  # START_S is 08:00 in Lyon
    return event(minute, east_m, place=place, until=START_S + 60 * (minute + hours * HOUR), **more)


def commuting(days, home="home", home_m=0):
    return [
        stay
        for day in days
        for stay in (visit(day, 9, 8, "work", 5000), visit(day, 18, 14.5, home, home_m))
    ]


def city(users, days, seed):
    stays = pl.concat(map(simulate.stays_of, simulate.lives(users, days, seed)))
    return table.in_time_order(stays)


def test_a_routine_is_known_within_days():
    *_, at_work, _, _, _ = run(commuting(range(5))).forecasts
    assert (at_work["decision"], at_work["places"][0]["place"]) == ("return", "home")
    assert at_work["places"][0]["p"] > 0.5 > at_work["p_explore"]
    since = datetime.fromisoformat(at_work["at"]["since"])
    times = map(datetime.fromisoformat, at_work["leave"].values())
    p10, p50, p90 = ((time - since).total_seconds() for time in times)
    assert p10 < 8 * 3600 < p90 and 7 * 3600 < p50 < 9 * 3600


def test_someone_who_moves_house_is_followed_within_weeks():
    forecasts = run(commuting(range(365)) + commuting(range(365, 393), "new", -4000)).forecasts
    from_work = [f["places"][0] for f in forecasts if f["at"]["place"] == "work"]
    assert from_work[2 * 364]["place"] == "home"
    assert {top["place"] for top in from_work[2 * (365 + 14) :]} == {"new"}
    assert from_work[-1]["p"] > 0.7


def test_the_time_of_the_move_sharpens_the_forecast():
    rng, events = np.random.default_rng(0), []
    for day in range(60):
        early = rng.random() < 0.5
        events.append(visit(day, 7, 2 if early else 11, "home", 0))
        events.append(
            visit(day, 9.5, 1, "market", 2000) if early else visit(day, 18.5, 1, "bar", -2000)
        )
    engine = Engine(Settings())
    forecasts = run([*events, event(60 * DAY - HOUR, place="home")], engine).forecasts
    hits = {"arrived": [], "departed": []}
    for i in range(60, 120, 2):
        for forecast in forecasts[2 * i : 2 * i + 2]:
            hits[forecast["trigger"]].append(
                forecast["places"][0]["place"] == events[i + 1]["place"]
            )
    assert np.mean(hits["arrived"]) < 0.7 and np.mean(hits["departed"]) > 0.9

    history, eight_ms = engine.users.histories["u"], (START_S + 60 * 86_400) * 1000
    for hours, place in (1.5, "market"), (10.5, "bar"):
        forecast = engine.answer("u", history, eight_ms + int(hours * 3_600_000))
        assert forecast.places[0].place == place


def test_three_users_with_a_home_each_do_not_make_it_public():
    homes = [event(i, 3000 * i, user=user, place="home") for i, user in enumerate("abc")]
    *_, forecast = run([*homes, event(9, user="d", place="station")]).forecasts
    assert [candidate["place"] for candidate in forecast["places"]] == ["station"]


def test_a_timetable_is_kept_to_the_minute():
    forecast = run(commuting(range(40))).forecasts[-4]
    assert forecast["at"]["place"] == "work"
    assert forecast["leave"]["p10"][11:] <= forecast["leave"]["p50"][11:] == "15:00:00Z"


def test_a_flood_from_one_user_teaches_the_others_nothing():
    engine = Engine(Settings())
    flood = [event(i / 10, i, place=f"p{i}") for i in range(300)]
    run(flood[:40], engine)
    before = engine.models[0].dump()
    run(flood[40:], engine)
    assert engine.models[0].dump() == before


@pytest.mark.parametrize(("steps", "share"), [(0, 1), (60_000, 1 / 2), (900_000, 1 / 4)])
def test_settled_weights_learn_from_a_share_of_the_moves_at_each_place(steps, share):
    networks = Networks.untrained(0)
    networks.returns[:, -1] = steps
    engine = Engine(Settings(), models=[ModelHost(Adaptive(networks), Settings())])
    learned = []
    for stay in commuting(range(100)):
        before = networks.returns[0, -1]
        run([stay], engine)
        learned.append(networks.returns[0, -1] > before)
    assert [np.mean(learned[1::2]), np.mean(learned[2::2])] == pytest.approx([share] * 2, abs=0.03)


def test_settled_weights_learn_from_that_share_of_users_who_move_only_once():
    networks = Networks.untrained(0)
    networks.leave[:, -1], networks.returns[:, -1] = 0, 900_000
    engine = Engine(Settings(), models=[ModelHost(Adaptive(networks), Settings())])
    run([event(7 * i + n, user=str(i), place=f"p{n}") for i in range(400) for n in (0, 1)], engine)
    assert network.steps_of(networks.leave) == pytest.approx(100, abs=15)


@pytest.mark.parametrize("is_public", [True, False])
def test_each_exploration_of_a_public_place_is_learned_however_settled_the_weights_are(is_public):
    networks = Networks.untrained(0)
    model = ModelHost(Adaptive(networks), Settings())
    engine = Engine(Settings(), Crowd(hides_homes=not is_public), [model])
    model.model._is_sampled = lambda history: False
    run([event(i, 100 * i, user="first", place=place) for i, place in enumerate("abc")], engine)
    before = networks.discoveries[0].copy()
    run([event(10, place="a"), event(20, 200, place="c")], engine)
    assert (networks.discoveries[0, :-1] != before[:-1]).any() == is_public


def test_a_user_below_the_threshold_is_offered_no_new_place(taught):
    engine, _ = taught
    cautious = Engine(Settings(explore_threshold=1), engine.crowd)
    for user, history in engine.users.histories.items():
        forecast = cautious.answer(user, history)
        assert forecast.decision == "return" and not any(place.new for place in forecast.places)


def test_the_starting_weights_fit_the_features():
    assert len(Adaptive().dump()) == len(Adaptive(Networks.untrained(0)).dump())


def test_features_have_the_values_that_their_definitions_give():
    engine = Engine(Settings())
    run([*commuting(range(3)), event(3 * DAY + HOUR, 5000, place="work")], engine)
    history = engine.users.histories["u"]
    places, visits = history.places.rows, history.visits.rows
    crowd = CrowdTables(*engine.crowd.tables_from(history.key))
    now = compiled(situate)(places, visits, AT_ARRIVAL, 0)

    rows, options = compiled(returns.options)(places, visits, crowd, now)
    home, work = (options[rows.tolist().index(history.rows[name])] for name in ("home", "work"))
    assert (home["visits"], work["visits"], home["visits_ago"]) == (3, 4, 1)
    assert (home["is_here"], home["is_previous"], work["is_here"]) == (0, 15, 15)
    assert (home["distance"], home["hours_ago"]) == pytest.approx((5000 / 200, 15), rel=1e-3)
    assert (home["crowd_moves"], work["here"]) == (3, 0)
    from_work = sum(0.5 ** (age / 120) for age in (1, 3, 5))
    assert home["here"] == pytest.approx(100 * from_work / (from_work + 0.5))

    other, new = compiled(novelty.options)(places, visits, crowd, now, rows)
    assert (other["is_new"], new["is_new"], new["pace"], new["unlisted"]) == (0, 255, 7, 0)
    assert new["since_hours"] == pytest.approx(2 * 24 + 15)

    spans = compiled(leave.options)(visits, now)
    assert np.flatnonzero(spans["place"]).tolist() == [leave.span_of(8 * 3_600_000)]


def test_the_zone_goes_where_a_user_explores():
    rng, events = np.random.default_rng(0), []
    for day in range(30):
        east_m, north_m = rng.normal((6000, 0), 150)
        events += [
            visit(day, 7, 9, "home", 0),
            visit(day, 17, 2, f"p{day}", east_m, north_m=north_m),
        ]
    forecast = run([*events, visit(30, 7, 9, "home", 0)]).forecasts[-1]
    assert forecast["decision"] == "explore" and forecast["p_explore"] > 0.6
    assert metres(forecast["zone"], event(0, 6000)) < 200


@pytest.fixture(scope="module")
def taught():
    engine = Engine(Settings())
    return engine, [output.crowd_counts for output in run_engine(engine, city(60, 14, seed=5))]


@settings(max_examples=5)
@given(random=st.randoms(use_true_random=True))
def test_the_order_in_which_a_crowd_is_read_back_changes_no_forecast(taught, random):
    engine, additions = taught
    whole, crowd = CrowdCounts(), Crowd()
    for added in additions:
        whole.add(added)
    tables = (list(table.items()) for table in (whole.places, whole.totals, whole.latest_ms))
    crowd.absorb(CrowdCounts(*(dict(random.sample(items, len(items))) for items in tables)))
    (model,) = engine.models
    for history in engine.users.histories.values():
        query = Query(history.since_ms, n_places=100)
        expected = model.predict(history, engine.crowd, query)
        assert any(spot in crowd.public_spots for spot, _ in expected.places)
        assert model.predict(history, crowd, query) == expected


@pytest.mark.parametrize("settled", [False, True])
def test_a_step_follows_the_gradient_which_is_whitened_once_the_weights_have_settled(settled):
    rng, kind = np.random.default_rng(0), network.feature_dtype(a="", b="", c="")
    weights = network.untrained(kind, rng)
    options = rng.exponential(5, 6 * 4).astype("f4")

    def loss(flat):
        return -np.log(network.softmax(network.score(flat, options.copy()).scores)[2])

    weights[:, -1] = steps = settled * (network.SETTLED_STEPS + 1)
    gains = np.array([0.5, 1, 2, 3], "f4")
    before = weights[network.LATEST].copy()
    nudges = 1e-3 * np.eye(len(before), dtype="f4")[:-1]
    gradient = [(loss(before + nudge) - loss(before - nudge)) / 2e-3 for nudge in nudges]
    network.train_on_choice(weights, np.diag(gains), network.score(before, options.copy()), 2)
    rate = network.RATE / np.sqrt(1 + (steps + 1) / network.SLOWING_STEPS)
    step = (before - weights[network.LATEST])[:-1] / rate
    if settled:
        step /= np.concatenate([gains.repeat(network.HIDDEN), np.ones(network.HIDDEN), gains])
    assert np.abs(step).max() > 0.02
    assert step == pytest.approx(gradient, abs=2e-3)


def test_what_is_learned_does_not_depend_on_where_arrays_lie_in_memory():
    rng, litter, learned = np.random.default_rng(0), {}, set()
    for _ in range(100):
        engine = Engine(Settings())
        for stay in commuting(range(4)):
            litter |= {i: np.empty(rng.integers(1, 60), "f4") for i in rng.integers(2000, size=40)}
            run([stay], engine)
        learned.add(engine.models[0].model.dump())
    assert len(learned) == 1
