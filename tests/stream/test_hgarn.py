"""HGARN's engine: visits in, forecasts out."""

import copy
from dataclasses import replace

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast.models.hgarn import folder
from roamcast.models.history.arrival import place_key
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.state.hgarn import decode_user_state, encode_user_state
from roamcast.stream.engine.core import Engine
from roamcast.stream.hgarn.engine import HgarnEngine
from roamcast.stream.messages.encoding import encode
from roamcast.traces.read import read
from tests.support.deployment import assert_alike
from tests.support.helpers import batch, drive, event, stay
from tests.support.strategies import cut


@pytest.fixture(scope="module")
def trained(model_folder):
    return folder.load(model_folder)


@pytest.fixture(scope="module")
def lived(town):
    """The town's visits, and the histories at their end."""
    engine = Engine(Settings(), models=[])
    arrivals = [a for output in run_engine(engine, read([town]).rows) for a in output.visits]
    return arrivals, engine.users.histories


def answers(trained, arrivals, memories=None, histories=None, **options):
    def stored(users):
        assert histories is not None, "a visit should have cost one step"
        return histories

    forecaster = HgarnEngine(trained, Settings(), **options)
    found = forecaster.forecast(arrivals, {} if memories is None else memories, stored)
    return [orjson.loads(encode(forecast)) for forecast in found.values()]


def arrivals_of(events):
    return Engine(Settings(), models=[]).process(batch(events)).visits


@settings(max_examples=5)
@given(data=st.data(), size=st.sampled_from([1, 3, 256]))
def test_batches_and_stored_memories_change_nothing(trained, lived, data, size):
    arrivals, memories, forecasts = lived[0][:200], {}, []
    for part in cut(arrivals, data):
        forecasts += answers(trained, part, memories, batch=size)
        memories = {user: decode_user_state(encode_user_state(m)) for user, m in memories.items()}
    assert_alike(forecasts, answers(trained, arrivals))


@pytest.mark.parametrize("kept", ["nothing", "another model's"])
def test_a_memory_is_rebuilt_from_the_history_and_not_from_its_future(trained, lived, kept):
    (arrivals, histories), memories = lived, {}
    if kept != "nothing":
        answers(replace(trained, id="old"), arrivals[:500], memories)
        for old in memories.values():
            old.state += 1
    forecasts = answers(trained, arrivals[500:], memories, histories)
    assert_alike(forecasts, answers(trained, arrivals)[500:])


def test_a_visit_that_is_resent_counts_once(trained, lived):
    arrivals = lived[0][:300]
    assert_alike(answers(trained, arrivals[:250] + arrivals[20:]), answers(trained, arrivals))


@pytest.mark.parametrize("cut", [1, 100])
def test_a_retracted_visit_is_unlearned(trained, cut):
    before = [*stay(0, 30), *drive(30, 40, 0, 5000)]
    tunnel, after = (
        drive(40, 60, 5000, 15_000),
        [*drive(60, 70, 15_000, 20_000), *stay(70, 90, 20_000)],
    )
    arrivals, memories = arrivals_of(before + after), {}
    assert [(a.visit, a.presumed) for a in arrivals] == [(1, False), (2, True), (2, False)]
    parts = (arrivals[i : i + cut] for i in range(0, 3, cut))
    forecasts = [f for part in parts for f in answers(trained, part, memories)]
    assert_alike(forecasts[::2], answers(trained, arrivals_of(before + tunnel + after)))
    assert not answers(trained, arrivals, memories)


def test_a_history_that_late_events_amended_is_read_again(trained):
    sound = [event(60 * i, place="abc"[i % 3]) for i in range(8)]
    engine, memories = Engine(Settings(), models=[]), {}
    arrivals = engine.process(batch(sound[:2] + sound[4:6] + sound[2:4] + sound[6:])).visits
    assert [a.visit for a in arrivals] == [1, 2, 3, 4, 7, 8]
    forecasts = answers(trained, arrivals, memories, engine.users.histories)
    assert_alike(forecasts[4:], answers(trained, arrivals_of(sound))[6:])
    assert not answers(trained, arrivals, memories)


def test_a_rebuild_from_a_history_amended_since_sees_no_later_visit(trained):
    sound = [event(60 * i, place="abc"[i % 3]) for i in range(8)]
    engine = Engine(Settings(), models=[])
    arrivals = engine.process(batch([*sound[1:7], sound[0], sound[7]])).visits
    (forecast,) = answers(trained, arrivals[3:4], {}, engine.users.histories)
    assert_alike([forecast], answers(trained, arrivals_of(sound))[4:5])


def test_a_user_whose_visits_are_numbered_afresh_is_still_answered(trained):
    memories = {}
    for first in 0, 40:
        events = [event(60 * i, place="abc"[i % 3]) for i in range(first, first + 40)]
        assert len(answers(trained, arrivals_of(events), memories)) == 40


def test_a_place_that_is_private_is_named_where_the_user_has_it(trained):
    words = trained.vocabulary
    i = words.is_public.index(False, 1)
    beside = {"place": words.locations[i], "lat": words.lats[i], "lon": words.lons[i] + 1e-5}
    (arrival,) = arrivals_of([event(0) | beside])
    assert place_key(arrival.place, arrival.lat, arrival.lon) == words.keys[i]
    (own,) = [c for c in answers(trained, [arrival])[0]["places"] if not c["new"]]
    assert own["lon"] == arrival.lon != words.lons[i]


def test_a_stranger_in_a_strange_city_is_offered_their_own_places(trained):
    far = {"origin": (-33.9, 151.2), "category": "unheard of", "user": "stranger"}
    events = [event(480 * i, 900 * (i % 3), place="abc"[i % 3], **far) for i in range(30)]
    forecasts = answers(trained, arrivals_of(events))
    assert [c["place"] for c in forecasts[0]["places"]] == ["a"]
    assert [f["places"][0]["place"] for f in forecasts[-3:]] == ["b", "c", "a"]
    assert {c["new"] for f in forecasts for c in f["places"]} == {False}
    assert forecasts[-1]["activity"]["category"] in trained.vocabulary.activities[1:]

    without_recall = replace(trained, model=copy.deepcopy(trained.model))
    without_recall.model.recall = None
    assert len(answers(without_recall, arrivals_of(events))[-1]["places"]) == 3


@pytest.mark.parametrize("hides_homes", [True, False])
def test_only_a_users_own_places_and_public_ones_are_named(trained, lived, hides_homes):
    is_public = dict(zip(trained.vocabulary.locations, trained.vocabulary.is_public, strict=True))
    been, named = {}, set()
    for forecast in answers(trained, lived[0], hides_homes=hides_homes):
        own = been.setdefault(forecast["user"], set())
        own.add(forecast["at"]["place"])
        assert sum(candidate["p"] for candidate in forecast["places"]) <= 1
        for candidate in forecast["places"]:
            assert candidate["new"] == (candidate["place"] not in own)
            if candidate["new"]:
                named.add(candidate["place"])
    assert all(map(is_public.get, named)) == hides_homes
