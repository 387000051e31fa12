"""How early forecasts came, and which of them earn credit."""

from dataclasses import replace
from datetime import timedelta
from functools import reduce
from operator import getitem

import polars as pl
import pytest
from msgspec import structs

from roamcast import Model, Prediction
from roamcast.evaluation import metrics, report, results, runner, text
from roamcast.evaluation.protocol import stream_trial
from roamcast.evaluation.report import charts
from roamcast.models.base import Activity, Zone
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from tests.evaluation.test_evaluate import rows_of
from tests.support.helpers import START_S, event

# A stay of an hour begins every 100 minutes. The moves from visits 8 to 11 are scored, and they are
# a return, an exploration, a return and an exploration.
ROUTE = "abababab" + "axby"
# The new places are near a known one, or the privacy rule would move their zones.
EAST_M = {"a": 0, "b": 2000, "x": 300, "y": -300}
DELAYS_MIN = {8: 10, 9: 70, 10: 100, 11: 120}


def ms(minute):
    return (START_S + 60 * minute) * 1000


class Seer(Model):
    """Knows the route, so that only lateness can make it wrong about a return or a decision."""

    shares_positions = False

    def predict_one(self, context, query):
        visit = (context.visit.since_ms - ms(0)) // 6_000_000 + 1
        following, end = ROUTE[visit], 100 * visit - 40
        p = {8: 0.1, 9: 0.7}.get(visit, 0.5)
        spots = {spot[0]: spot for spot in context.places()}
        there, spread = event(0, EAST_M[following]), 10 if visit == 8 else 20
        return Prediction(
            [(spots.get(following) or spots["a"], 1 - p)],
            explore=following not in spots,
            p_explore=p,
            zone=Zone(there["lat"], there["lon"], 1000, p),
            leave_ms=(ms(end - spread), ms(end), ms(end + spread)),
            activity=Activity(following, 1.0),
        )


class Clock(Model):
    """Gives the minute at which it was asked as its activity."""

    def predict_one(self, context, query):
        return Prediction([], activity=Activity(str((query.time_ms - ms(0)) // 60_000), 1.0))


SEER, CLOCK = f"{__name__}:Seer", f"{__name__}:Clock"


@pytest.fixture
def trial():
    stays = [
        event(100 * i, EAST_M[place], place=place, category=place, until=ms(100 * i + 60) // 1000)
        for i, place in enumerate(ROUTE)
    ]
    return stream_trial(rows_of(stays), Settings())


@pytest.fixture
def publish(monkeypatch):
    """A function that has the engine publish `instead(forecast)` in place of each forecast."""

    def install(instead):
        def run(engine, events, sink, pauses):
            return run_engine(engine, events, sink=lambda f: [sink(g) for g in instead(f)])

        monkeypatch.setattr(runner, "run_engine", run)

    return install


def later(forecast, minutes, **changes):
    return structs.replace(forecast, time=forecast.time + timedelta(minutes=minutes), **changes)


@pytest.fixture
def delayed(trial, publish):
    publish(lambda f: [later(f, DELAYS_MIN.get(f.visit, 0)) if f.trigger == "arrived" else f])
    return results.evaluate("stream", replace(trial, sampled=True), ["markov", SEER])


def values(figures):
    """Return the figures without their intervals."""
    if isinstance(figures, dict):
        return figures.get("value", {name: values(part) for name, part in figures.items()})
    return figures


def test_each_moment_says_how_early_its_forecasts_came(delayed):
    def span(median_min, ahead, late):
        return {"forecasts": 4, "median_min": median_min, "ahead_5_min": ahead, "too_late": late}

    assert values(delayed.figures["timeliness"]) == {
        "arrived": {
            "after_start": {"forecasts": 4, "median_min": 85},
            "before_end": span(-25, 0.25, 0.75),  # 50, -10, -40 and -60 minutes
            "before_next": span(15, 0.5, 0.5),  # 90, 30, 0 and -20 minutes
        },
        "departed": {"before_next": span(40, 1, 0)},
    }
    rows = delayed.rows.filter(model="Seer", moment="arrived")
    assert rows["published"].to_list() == [ms(710), ms(870), ms(1000), ms(1120)]
    assert rows["too_late"].to_list() == [False, False, True, True]


def test_five_minutes_ahead_includes_exactly_five(trial, publish):
    publish(lambda f: [later(f, 35 if f.visit == 8 else 35.01)])
    figures = results.evaluate("stream", trial, ["markov"]).figures
    assert figures["timeliness"]["departed"]["before_next"]["ahead_5_min"]["value"] == 0.25


@pytest.mark.parametrize(
    ("path", "late", "in_time"),
    [
        ("places returns recall@1", 0.5, 1),
        ("places returns ndcg@20", 0.5, 1),
        ("decision precision", 0.5, 1),
        ("decision recall", 0.5, 1),
        ("decision mcc", 0, 1),
        ("zone hits", 0.5, 1),
        ("activity accuracy", 0.5, 1),
        # The first two forecasts are off by 0.1 and 0.3, and the last two cancel out.
        ("decision ece", 0.4 / 2, 0.4 / 4),
        ("top_place_ece", 0.4 / 2, 0.4 / 4),
        ("zone ece", 0.3, (0.3 + 0.5) / 2),
    ],
)
def test_a_forecast_that_is_too_late_is_wrong(delayed, path, late, in_time):
    found = {
        moment: reduce(getitem, path.split(), models["Seer"])["value"]
        for moment, models in delayed.figures["moments"].items()
    }
    expected = {"arrived": late, "departed": in_time, "given": in_time}
    assert found == pytest.approx(expected, abs=1e-3)


def test_leave_earns_nothing_once_the_stay_has_ended(delayed):
    leave = values(delayed.figures["moments"]["arrived"]["Seer"]["leave"])
    assert leave["coverage"] == 0.25
    # Only the first forecast counts. Its p10 and p90 each lose a tenth of ten minutes.
    assert leave["pinball_h"] == pytest.approx(2 / 3 / 60, abs=1e-4)


def test_lateness_gives_no_figure_to_a_model_that_has_no_estimate(delayed):
    markov = delayed.figures["moments"]["arrived"]["markov"]
    assert markov["zone"]["hits"] is markov["leave"]["coverage"] is None
    assert markov["activity"]["accuracy"] is None


def test_the_terminal_and_the_page_show_it_once_for_each_moment(delayed):
    lines = [" ".join(line.split()) for line in text.report(delayed.figures).splitlines()]
    assert [line for line in lines if line.startswith(("after the", "before the"))] == [
        "after the visit began 85.000 - -",
        "before the stay ended -25.000 0.250 0.750",
        "before the next visit 15.000 0.500 0.500",
        "before the next visit 40.000 1.000 0.000",
    ]
    page = report.page(delayed, ["route"]).decode().replace("</td><td>", "|")
    assert page.count("On arrival, before the stay ended|4|-25.0|25.0%|75.0%") == 1
    assert page.count("On departure, before the next visit|4|40.0|100.0%|0.0%") == 1


def test_the_charts_give_no_credit_either(delayed, monkeypatch):
    monkeypatch.setattr(charts, "MIN_MOVES", 1)
    monkeypatch.setattr(charts, "FEW_USERS", 1)
    drawn = {
        title: next(line for line, names in chart.lines.items() if "Seer" in names)
        for title, chart in charts.of(delayed).items()
        if title in ("zone", "explore", "learning")
    }
    assert {hits for _, hits in drawn["zone"]} == {0.5}
    assert drawn["explore"] == ((0.1, 0), (0.7, 1))
    assert drawn["learning"][-1] == (9.5, 0.25)  # Visits 8 to 11.


def test_check_ins_of_equal_time_are_not_too_late():
    check_ins = [event(60 * (i // 2), place=place) for i, place in enumerate("ab" * 6)]
    found = results.evaluate("stream", stream_trial(rows_of(check_ins), Settings()), ["markov"])
    assert found.figures["moments"]["arrived"]["markov"]["places"]["all"]["recall@1"]["value"] == 1
    spans = values(found.figures["timeliness"]["arrived"])
    assert spans["before_end"]["forecasts"] == 0
    assert spans["before_next"] == {
        "forecasts": 4,
        "median_min": 30,
        "ahead_5_min": 0.5,
        "too_late": 0,
    }
    assert b"before the stay ended" not in report.page(found, ["check-ins"])


def asked(trial, visit):
    """Return the moment and the minute of each scored forecast at a visit."""
    rows = results.evaluate("stream", trial, [CLOCK]).rows
    return rows.filter(visit=visit).select("moment", "activity").rows()


AS_PUBLISHED = [("arrived", "800"), ("departed", "860"), ("given", "900")]


def test_a_retracted_visit_is_not_scored_as_the_next_of_its_number(trial, publish):
    def at_another_visit(f):
        at = structs.replace(f.at, since=f.at.since - timedelta(minutes=20))
        return later(f, -20, at=at, activity=Activity("retracted", 1.0))

    publish(lambda f: [at_another_visit(f), f, at_another_visit(f)])
    assert asked(trial, 9) == AS_PUBLISHED


def test_only_the_last_departure_is_scored(trial, publish):
    withdrawn = Activity("withdrawn", 1.0)
    publish(lambda f: [f] if f.trigger == "arrived" else [later(f, -30, activity=withdrawn), f])
    assert asked(trial, 9) == AS_PUBLISHED


def test_a_departure_that_is_withdrawn_for_good_is_not_scored(trial):
    visits = trial.visits.with_columns(
        left=pl.when(pl.col("visit") != 9).then("left"), announced=pl.col("time") + 1
    )
    assert asked(replace(trial, visits=visits), 9) == [("arrived", "800"), ("given", "800")]


def test_a_median_is_drawn_by_user_and_skips_users_without_rows(monkeypatch):
    monkeypatch.setattr(metrics, "FEW_USERS", 2)
    rows = pl.DataFrame({"user": list("aaabbc"), "x": [1, 2, 9, 20, 30, -1]})
    median = metrics.Sample(rows, False).median(pl.col("x"), pl.col("x") > 0)
    assert median == {"value": 9, "low": 2, "high": 25}
