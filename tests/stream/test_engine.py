"""What holds for every model: batches, restarts and the future make no difference."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast.models.base import Query
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history import history as limits
from roamcast.models.history.arrival import place_key
from roamcast.models.settings import ModelName, Settings
from roamcast.models.tracking.tracker import TRACKER
from roamcast.state import codec
from roamcast.stream.engine.core import Engine
from tests.support.helpers import NOW_MS, START_S, batch, event, fill_up, run, stay
from tests.support.strategies import STREAMS, cut

MODELS = pytest.mark.parametrize("model", get_args(ModelName))
DAY = 24 * 60


def published(engine, events):
    return engine.process(batch(events)).forecasts


@MODELS
@settings(max_examples=25)
@given(events=STREAMS, data=st.data())
def test_where_batches_are_cut_changes_nothing(model, events, data):
    engine = Engine(Settings(model))
    in_parts = [f for part in cut(events, data) for f in published(engine, part)]
    assert in_parts == published(Engine(Settings(model)), events)


@MODELS
@settings(max_examples=25)
@given(events=STREAMS, data=st.data())
def test_a_forecast_never_depends_on_a_later_event(model, events, data):
    earlier = published(Engine(Settings(model)), events[: data.draw(st.integers(0, len(events)))])
    assert earlier == published(Engine(Settings(model)), events)[: len(earlier)]


@MODELS
@settings(max_examples=25)
@given(events=STREAMS)
def test_forecasts_are_well_formed(model, events):
    for forecast in run(events, model=model).forecasts:
        p = [candidate["p"] for candidate in forecast["places"]]
        assert len({candidate["place"] for candidate in forecast["places"]}) == len(p) <= 10
        assert p == sorted(p, reverse=True)
        assert min(p, default=0) >= 0 and sum(p) <= 1 + 1e-9
        assert forecast["at"]["since"] <= forecast["time"]


@MODELS
def test_predicting_changes_nothing(model):
    engine = Engine(Settings(model), Crowd())
    run([event(i, i % 7 * 500, place=f"p{i % 7}") for i in range(30)], engine)
    history = engine.users.histories["u"]

    def everything():
        crowd = map(np.asarray, engine.crowd.tables_from(history.key))
        return codec.encode_history(history), engine.models[0].dump(), [a.tobytes() for a in crowd]

    before = everything()
    first, second = (
        engine.models[0].predict(history, engine.crowd, Query(NOW_MS)) for _ in range(2)
    )
    assert first == second
    assert everything() == before


def test_an_id_is_made_of_what_happened_and_cannot_be_forged():
    events = [event(0, user="a/b", place="c"), event(0, user="a%2Fb", place="c")]
    assert [forecast["id"] for forecast in run(events, model="markov").forecasts] == [
        f"a%2Fb/{START_S}000/c/arrived/markov",
        f"a%252Fb/{START_S}000/c/arrived/markov",
    ]


@pytest.mark.parametrize(
    ("reason", "fault"),
    [
        ("out_of_range", {"lat": 400.17}),
        ("out_of_range", {"lon": -180.1}),
        ("out_of_range", {"lat": "nan"}),
        ("null_island", {"lat": 0, "lon": 0}),
        ("late", {"time": START_S + 60}),
        ("future", {"time": NOW_MS + 601_000}),
        ("future", {"until": NOW_MS + 601_000}),
        ("bad_time", {"time": "yesterday"}),
        ("bad_time", {"until": START_S}),
        ("duplicate", {"time": START_S + 4 * 60}),
    ],
)
def test_a_rejected_event_is_named_and_harms_nothing(reason, fault):
    clean = stay(0, 20) + stay(25, 50, 3000)
    result = run([*clean[:5], event(4.5) | fault, *clean[5:]])
    assert result.reasons == [reason]
    assert result.forecasts == run(clean).forecasts


def test_no_event_moves_another_users_clock():
    assert not run([event(DAY, user="a"), event(0, user="b")]).reasons


@pytest.mark.parametrize("name", ["p{}", "{:026}", "é" * 120 + "{}"], ids=["short", "full", "long"])
def test_history_is_bounded_and_a_dropped_place_is_still_a_return(name):
    def at(minute, i):
        return event(minute, i % 50 * 300, i // 50 * 300, place=name.format(i))

    engine = Engine(Settings("stmp-jsp"))
    wandering = [at(3 * i + k, p) for i in range(1, 2500) for k, p in enumerate((i, i - 1, 0))]
    run(wandering, engine)
    history = engine.users.histories["u"]
    assert name.format(5) not in history.rows
    fill_up(history, np.random.default_rng(0))
    assert len(data := codec.encode_history(history)) < 64_000 - TRACKER.itemsize
    assert codec.encode_history(codec.decode_history(data)) == data
    keys = [place_key(e["place"], round(e["lat"], 6), round(e["lon"], 6)) for e in wandering]
    assert history.visits.rows["key"][-limits.KEPT_VISITS :].tolist() == keys[-limits.KEPT_VISITS :]
    kept = history.visits.rows[history.visits.rows["place"] >= 0]
    assert (history.places.rows["key"][kept["place"]] == kept["key"]).all()
    (forecast,) = run([at(9000, 5)], engine).forecasts
    assert forecast["at"]["move"] == "return"
    assert forecast["places"][0]["place"] == name.format(0)


def test_the_summary_scores_each_move_against_the_forecast_before_it():
    events = [event(i, place=place) for i, place in enumerate("ababac")]
    summary = run(events, model="markov").output.summary
    assert (summary.moves, summary.right_places, summary.right_decisions) == (5, 3, 3)
