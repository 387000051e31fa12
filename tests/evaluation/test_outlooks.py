"""The scores of the answers with a horizon, on vans whose days are all the same."""

import numpy as np
import pytest

from roamcast.evaluation import report, results, text
from roamcast.evaluation.protocol import stream_trial
from roamcast.evaluation.whereabouts import AWAY, Whereabouts
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS
from tests.support.helpers import CHECK_INS, batch, table_of
from tests.support.vans import rounds


def evaluated(events):
    return results.evaluate(
        "stream", stream_trial(table_of(batch(events)), Settings()), ["adaptive"]
    )


def test_a_perfect_routine_is_scored_as_such():
    # They are made late, or they would arrive at the very times that are asked about.
    found = evaluated([{**e, "time": e["time"] + 840} for e in rounds(days=21)])
    figures = found.figures["outlook"]
    top1 = {h: {r: f["value"] for r, f in at["top1"].items()} for h, at in figures["hours"].items()}
    assert all(rules["usual_place"] == 1 and rules["outlook"] > 0.97 for rules in top1.values())
    assert top1["24"]["stays_put"] == 1 and top1["6"]["stays_put"] == pytest.approx(0.5, abs=0.1)
    place, depot = next(iter(figures["arrivals"].items()))
    assert depot["histogram"]["expected_over_actual"]["value"] == pytest.approx(1, abs=0.1)
    assert depot["outlook"]["expected_over_actual"]["value"] == pytest.approx(1, abs=0.05)
    errors = {rule: f["value"] for rule, f in figures["loads"]["rmse"]["60"].items()}
    assert max(errors["outlook"], errors["regression"]) < 0.2 < errors["stays_put"]

    assert "== Hours ahead ==" in text.report(found.figures)
    page = report.page(found, ["vans"]).decode()
    assert "How full an area will be" in page and place not in page


def test_check_ins_alone_are_not_scored():
    assert "outlook" not in evaluated(CHECK_INS).figures


def test_the_simple_rules_go_by_earlier_days_alone():
    since_ms = DAY_MS * np.arange(5)
    own = Whereabouts(
        ["a", "b"], np.array([0, 1, 1, 0, 0]), since_ms, since_ms + 100, since_ms + 10
    )
    assert own.at(np.array([-1, 0, 99, 100, DAY_MS])).tolist() == [AWAY, 0, 0, AWAY, 1]
    assert own.named(own.usual_at(since_ms[[1, 3]] + 50)).to_list() == ["a", "b"]
    assert own.arrives("b", DAY_MS + np.array([9, 10]), np.full(2, DAY_MS + 50)).tolist() == [1, 0]
    assert own.usually_arrives("b", since_ms[3:] - 5, since_ms[3:] + 5).tolist() == [2 / 3, 2 / 4]
