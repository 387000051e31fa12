"""A user's own model: the contract suite, its state, its failures and the privacy rule."""

import asyncio
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import pytest

from roamcast import Forecaster, Model, ModelError, Prediction, RoamcastError, Spot, Zone
from roamcast.models.registry import BUILT_IN, host_for
from roamcast.models.settings import Settings
from roamcast.state.sqlite import SqliteStore
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.messages.decoding import decode_objects
from roamcast.testing import check_model
from roamcast.web.embedded_service import EmbeddedService
from tests.support.helpers import CHECK_INS, START_S, days_of, event, metres, roamcast, run
from tests.support.neighbourhood import neighbourhood
from tests.support.own_models import COUNTING, Counting, moves_in

MANUAL = Path(__file__).parents[2] / "docs" / "own-models.md"


def learn(forecaster, events):
    return [msgspec.to_builtins(f) for each in events for f in forecaster.learn_one(each)]


def answering(answer):
    class Fixed(Model):
        def predict_one(self, context, query):
            return answer(context)

    return Fixed()


@pytest.mark.parametrize("model", [*BUILT_IN, COUNTING])
def test_the_built_in_models_keep_the_contract(model):
    check_model(model)


class Gossip(Model):
    """Tells everyone where the last move of anyone led."""

    last = None

    def predict_one(self, context, query):
        spot = self.last or context.here
        return Prediction([(spot, 0.5)], zone=Zone(spot.lat, spot.lon, context.zone_m, 0.5))

    def learn_one(self, context, arrival):
        self.last = Spot(arrival.place, arrival.lat, arrival.lon)


class SlowGossip(Gossip):
    """Is one move behind, so that it tells of other users more often."""

    latest = None

    def learn_one(self, context, arrival):
        self.last, self.latest = self.latest, context.here


class Unseeded(Counting):
    def predict_one(self, context, query):
        return Prediction([], p_explore=random.random())


class LearnsFromQueries(Counting):
    def predict_one(self, context, query):
        self.moves += 0.1
        return Prediction([], p_explore=self.moves / 10_000)


class DumpsNothing(Counting):
    dump = Model.dump


class LoadAdds(Counting):
    def load(self, data, version):
        self.moves += int(data) // 1000


class HidesItsUseOfTheCrowd(Model):
    uses_crowd = False

    def predict_one(self, context, query):
        return Prediction([], explore=bool(context.public_places(50_000)))


class StartsEmpty(Counting):
    def dump(self):
        return b"." * self.moves

    def load(self, data, version):
        self.moves = len(data)


class Hoards(Model):
    def __init__(self):
        self.seen = b""

    def predict_one(self, context, query):
        return Prediction([])

    def learn_one(self, context, arrival):
        self.seen += arrival.place.encode()

    def dump(self):
        return self.seen


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        (Model, "must define predict_one"),
        (SlowGossip, "may not see"),
        (Unseeded, "two instances"),
        (LearnsFromQueries, "must change nothing"),
        (DumpsNothing, "a restart changed"),
        (LoadAdds, "a restart changed"),
        (HidesItsUseOfTheCrowd, "set uses_crowd"),
        (dict, "subclass of roamcast.Model"),
        (lambda: answering(lambda c: Prediction([], leave_ms=(1, 2, 3))), "not durations"),
        (Hoards, "a user's home"),
        (
            lambda: answering(lambda c: Prediction([(s, 1) for s in c.places()])),
            "probabilities sum to 2",
        ),
        (lambda: answering(lambda c: Prediction([(c.here, 0.1)] * 2)), "twice"),
        (lambda: answering(lambda c: Prediction(list(c.places()))), "invalid prediction"),
    ],
)
def test_the_contract_suite_names_each_fault(model, fault):
    with pytest.raises(AssertionError, match=fault):
        check_model(model)


def test_the_manuals_model_and_its_commands_run(tmp_path):
    model, program = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)
    (commands,) = re.findall(r"```sh\n(.*?)```", MANUAL.read_text(), re.S)
    (tmp_path / "hourly.py").write_text(model)
    script = Path(sys.executable).with_name("roamcast")  # It has no working directory on its path.
    shown = [
        subprocess.check_output([script, *shlex.split(line)[1:]], cwd=tmp_path, text=True)
        for line in commands.splitlines()
    ]
    assert "Hourly" in shown[1] and "markov" in shown[1]
    assert set(pl.read_csv(tmp_path / "forecasts.csv")["model"]) == {"Hourly"}
    assert b"model='Hourly'" in subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path
    )


def test_the_context_shows_the_users_history_and_only_public_places():
    seen = []
    forecaster = Forecaster(
        answering(
            lambda c: (
                seen.append(
                    (c.visits(), c.places(), c.own_moves(), c.crowd_moves(), c.public_places(2000))
                )
                or Prediction([])
            )
        )
    )
    learn(forecaster, [each for user in ("a", "bb", "ccc") for each in days_of(user, n=3)])
    learn(forecaster, [event(0, 901, user="d", place="cafe", until=START_S + 60)])
    (visit,), places, own_moves, crowd_moves, public = seen[-1]
    assert (visit.since_ms, visit.left_ms) == (START_S * 1000, START_S * 1000 + 60_000)
    assert (visit.spot.name, visit.utc_offset_min, visit.explored) == ("cafe", 120, True)
    assert (places, own_moves, crowd_moves) == ({visit.spot: 1}, {}, {})
    assert public == {}
    _, places, own_moves, *_ = seen[8]
    assert [(spot.name, n) for spot, n in places.items()] == [("home of ccc", 2), ("cafe", 1)]
    assert [(spot.name, n) for spot, n in own_moves.items()] == [("cafe", 1)]

    learn(forecaster, neighbourhood("check-ins", days=6))
    learn(forecaster, [event(9999, user="e", place="station")])
    *_, crowd_moves, public = seen[-1]
    assert [spot.name for spot in crowd_moves] == ["cafe"]
    assert {spot.name: n for spot, n in public.items()}["cafe"] == 16


@pytest.mark.parametrize("away_m", [700, 30_000])
def test_a_home_that_a_model_offers_to_a_stranger_is_neither_named_nor_centred_on(away_m):
    home = event(60, away_m, user="owner", place="home")
    events = [event(0, user="owner", place="shop"), home, event(90, user="other", place="shop")]
    _, to_owner, to_other = learn(Forecaster(Gossip()), events)
    assert to_owner["places"][0]["place"] == "home" and metres(to_owner["zone"], home) < 1
    assert to_other["places"] == [] and metres(to_other["zone"], home) > 20
    assert metres(to_other["zone"], event(0)) < 1500


def test_both_kinds_of_state_outlive_a_restart_and_another_model(tmp_path):
    forecaster, path = Forecaster(Counting()), tmp_path / "state.db"
    learn(forecaster, days_of("a", n=4) + days_of("b", n=3))
    forecaster.save(path)
    with pytest.raises(RoamcastError, match="give that model again"):
        Forecaster.load(path)
    other = Forecaster.load(path, model="adaptive")
    learn(other, days_of("c"))
    other.save(path)
    (forecast,) = learn(Forecaster.load(path, model=COUNTING), days_of("b", 3, n=1))
    assert moves_in(forecast) == (3 + 2 + 1, 2 + 1)


def test_a_trained_instance_is_saved_before_it_has_seen_a_move(tmp_path):
    trained = Counting()
    trained.moves = 500
    Forecaster(trained).save(path := tmp_path / "state.db")
    assert moves_in(learn(Forecaster.load(path, model=COUNTING), CHECK_INS[:1])[0]) == (500, 0)


def test_a_model_goes_back_to_its_first_state_even_if_that_is_empty():
    engine = Engine(Settings(), models=[host := host_for(Settings(), StartsEmpty())])
    run(CHECK_INS, engine)
    assert host.model.moves == 9
    host.load({})
    assert host.model.moves == 0


def test_a_question_that_the_model_fails_on_costs_no_other_request_its_events(monkeypatch):
    monkeypatch.setenv("FAIL_AT", "a")
    store, models = SqliteStore.in_memory(Settings().visit_rule), [host_for(Settings(COUNTING))]
    service = EmbeddedService(EmbeddedEngine(store, Settings(), models))

    async def post_while_asking():
        await service.post(decode_objects(CHECK_INS[:1]))
        post = service.post(decode_objects(days_of("other")))
        return await asyncio.gather(post, service.forecast("u"), return_exceptions=True)

    assert list(map(type, asyncio.run(post_while_asking()))) == [list, ModelError]
    assert store.histories(["other"])


def test_a_users_state_is_exported_and_erased_with_them_even_without_the_models_code(tmp_path):
    forecaster, path = Forecaster(answering(lambda c: Prediction([]))), tmp_path / "state.db"
    learn(forecaster, days_of("a"))
    forecaster.save(path)
    assert "is forgotten" in roamcast("forget", "a", "--state", path).said

    learn(forecaster := Forecaster(Counting()), days_of("a") + days_of("b"))
    states = forecaster.export("a")["history"]["model_states"]
    assert states == {"Counting": {"version": 1, "hex": b"5".hex()}}
    forecaster.forget("a")
    assert moves_in(learn(forecaster, days_of("a", 10, n=2))[1]) == (11, 1)


def test_a_model_is_told_the_version_of_old_state_and_later_state_is_refused(tmp_path):
    class Later(Counting):
        name, state_version = "Counting", 2

        def load(self, data, version):
            self.moves = int(data) * (10 if version == 1 else 1)

        def predict_one(self, context, query):
            return Prediction(
                [(context.here, context.user_state_version / 1000)], p_explore=self.moves / 1000
            )

    forecaster, path = Forecaster(Counting()), tmp_path / "state.db"
    learn(forecaster, days_of("a", n=3))
    forecaster.save(path)
    later = Forecaster.load(path, model=Later())
    assert moves_in(msgspec.to_builtins(later.predict_one("a", at="2025-01-01"))) == (20, 1)
    assert moves_in(learn(later, days_of("a", 3, n=1))[0]) == (21, 2)
    later.save(path)
    with pytest.raises(ModelError, match="has version 2"):
        Forecaster.load(path, model=Counting())


def test_a_model_that_raises_is_named_and_the_events_are_still_learned(monkeypatch):
    monkeypatch.setenv("FAIL_AT", "b")
    forecaster = Forecaster(Counting())
    where = r"Counting failed in predict_one: ZeroDivisionError: on purpose \(.*own_models.py, line"
    with pytest.raises(ModelError, match=where):
        forecaster.learn_many(pl.DataFrame(CHECK_INS[:7]))
    with pytest.raises(ModelError):
        forecaster.learn_one(CHECK_INS[7])
    monkeypatch.delenv("FAIL_AT")
    assert forecaster.predict_one("u").visit == 8
    assert moves_in(learn(forecaster, CHECK_INS[8:9])[0]) == (8, 8)


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (lambda c: None, "expected a Prediction, not NoneType"),
        (lambda c: Prediction([(c.here, float("nan"))]), "from 0 to 1"),
        (lambda c: Prediction([(c.here, 0.1), (c.here, 0.2)]), "likeliest first"),
        (lambda c: Prediction({c.here: 0.5}), "list of .Spot, probability. pairs"),
        (lambda c: Prediction([], zone=(45, 4, 1000, None)), "must be a roamcast.Zone"),
        (lambda c: Prediction([], p_explore=1.5), "not 1.5"),
        (lambda c: Prediction([], zone=Zone(91, 0, 1000, None)), "on the globe"),
        (lambda c: Prediction([], leave_ms=(3, 2, 1)), "in that order"),
    ],
)
def test_an_invalid_answer_says_why(answer, fault):
    with pytest.raises(ModelError, match=f"Fixed gave an invalid prediction: .*{fault}"):
        Forecaster(answering(answer)).learn_one(CHECK_INS[0])


def test_numpys_numbers_are_taken_as_pythons():
    half = np.float32(0.5)
    model = answering(lambda c: Prediction([(c.here, half)], half > 0, half, None, np.arange(3)))
    (forecast,) = learn(Forecaster(model), CHECK_INS[:1])
    assert (forecast["decision"], forecast["places"][0]["p"]) == ("explore", 0.5)


@pytest.mark.parametrize(
    ("model", "fault"),
    [
        ("hourly", "or package.module:Class"),
        ("no_such_module:Model", "cannot import model no_such_module:Model: ModuleNotFoundError"),
        ("hourly.py:Hourly", "without .py"),
        ("json:loads", "must be a subclass of roamcast.Model"),
        (Counting, "an instance of a Model"),
        (type("Impostor", (Model,), {"name": "adaptive"})(), "name of a built-in model"),
        (type("Slashed", (Model,), {"name": "a/b"})(), "letters, digits"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(model, fault):
    with pytest.raises(RoamcastError, match=fault):
        Forecaster(model)
