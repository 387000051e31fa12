"""No model shows a home to a stranger, or a position that only a few users supplied."""

import polars as pl
import pytest

from roamcast import Forecaster
from tests.support.helpers import batch, event, roamcast
from tests.support.neighbourhood import (
    CAFE,
    EVERYONE,
    ROUTINES,
    SPOTS,
    STRANGERS,
    assert_hidden,
    neighbourhood,
    suggested,
)

KINDS = pytest.mark.parametrize("kind", ["check-ins", "fixes"])


def to_strangers(forecaster, events):
    forecasts = forecaster._forecasts_from(batch(events))  # One at a time would take far longer.
    return [f for f in forecasts if f.user in STRANGERS]


@KINDS
@pytest.mark.parametrize("routine", ROUTINES)
def test_a_house_with_six_ids_and_four_guests_is_hidden_and_a_cafe_is_suggested(kind, routine):
    if (kind, routine) == ("fixes", "out every evening"):
        pytest.skip("only check-ins leave out the way home; these fixes show a life elsewhere")
    forecasts = to_strangers(Forecaster(), neighbourhood(kind, routine))
    assert_hidden(forecasts)
    assert suggested(forecasts, CAFE)


@KINDS
def test_the_joint_zone_passes_over_the_house(kind):
    events = neighbourhood(kind)
    events += [event(20_000, user=user, place="station") for user in STRANGERS]
    assert_hidden(to_strangers(Forecaster("stmp-jsp"), events))


def test_hgarn_hides_the_house_and_suggests_the_cafe(tmp_path):
    pl.DataFrame(events := neighbourhood("check-ins")).write_csv(trace := tmp_path / "trace.csv")
    roamcast("hgarn", "train", trace, "--out", tmp_path / "model", "--epochs", 1)
    forecasts = to_strangers(Forecaster("markov", hgarn=tmp_path / "model"), events[:600])
    assert_hidden(forecasts := [f for f in forecasts if f.model == "hgarn"])
    assert suggested(forecasts, CAFE)


def test_a_place_that_becomes_a_home_is_private_again():
    forecaster, asker = Forecaster(), STRANGERS[2]
    to_strangers(forecaster, neighbourhood("check-ins"))
    assert suggested([forecaster.predict_one(asker)], CAFE)
    for night in range(4):
        for user in "xyz":
            forecaster.learn_one(event(1440 * night + 720, *SPOTS[CAFE], user=user, place=CAFE))
    assert not suggested([forecaster.predict_one(asker)], CAFE)


def test_a_position_is_shown_only_if_many_guests_gave_the_very_same():
    exact = event(0, *SPOTS[CAFE])
    shown = suggested(to_strangers(Forecaster(), neighbourhood("check-ins")), CAFE)
    assert {(p.lat, p.lon) for p in shown} == {(round(exact["lat"], 6), round(exact["lon"], 6))}

    events = neighbourhood("check-ins", noise_m=3)
    shown = suggested(to_strangers(Forecaster(), events), CAFE)
    given = {(round(each["lat"], 6), round(each["lon"], 6)) for each in events}
    assert shown and given.isdisjoint((p.lat, p.lon) for p in shown)


def test_the_first_visitors_position_goes_with_them(tmp_path):
    forecaster, events = Forecaster(), neighbourhood("check-ins", noise_m=3)
    to_strangers(forecaster, events)
    first = next(each for each in events if each["place"] == CAFE)
    forecaster.forget(first["user"])
    forecaster.save(tmp_path / "state.db")
    forecaster = Forecaster.load(tmp_path / "state.db")
    others = [f for user in EVERYONE if (f := forecaster.predict_one(user, first["time"] + 2e6))]
    assert round(first["lat"], 6) not in {p.lat for p in suggested(others, CAFE)} != set()
