"""The protocols, the figures, and the command."""

from dataclasses import replace

import numpy as np
import orjson
import polars as pl
import pytest
from river import metrics as reference

from roamcast.evaluation import (
    amichi_protocol,
    hgarn_protocol,
    last_protocol,
    limits,
    metrics,
    results,
)
from roamcast.evaluation.protocol import stream_trial
from roamcast.models.base import Activity, Model, Prediction
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages.encoding import encode
from roamcast.traces import table
from roamcast.traces.read import read
from tests.support.helpers import batch, event, roamcast, table_of

DAY = 24 * 60
MONDAY = 5 * DAY  # from the helpers' Wednesday


def rows_of(events):
    return table.in_time_order(table_of(batch(events)))


@pytest.fixture(scope="module")
def events():
    lives = simulate.lives(25, 30, seed=2)
    return table.in_time_order(pl.concat(simulate.fixes_of(life, 600) for life in lives))


@pytest.fixture(scope="module")
def streamed(events):
    names = ["adaptive", "markov", "stmp-psp", "frequent"]
    with pytest.MonkeyPatch.context() as patch:  # Outlooks take long, and have tests of their own.
        patch.setattr(results, "Outlooks", lambda trial: None)
        return results.evaluate("stream", stream_trial(events, Settings()), names)


def test_what_is_scored_is_what_replay_publishes(events, streamed):
    outputs = run_engine(Engine(Settings()), events)
    forecasts = (
        orjson.loads(encode(message)) for output in outputs for message in output.forecasts
    )
    published = {(f["user"], f["visit"], f["trigger"]): f for f in forecasts}
    rows = streamed.rows.filter(pl.col("moment") != "given", model="adaptive")
    assert len(rows) > 1000
    for row in rows.iter_rows(named=True):
        forecast = published[row["user"], row["visit"], row["moment"]]
        following = published[row["user"], row["visit"] + 1, "arrived"]["at"]
        ten = [candidate["place"] for candidate in forecast["places"]]
        assert (row["p_explore"], row["top_place"]) == (forecast["p_explore"], ten[0])
        assert (row["next_place"], row["next_explored"]) == (
            following["place"],
            following["move"] == "explore",
        )
        if following["place"] != forecast["at"]["place"]:
            ten = [place for place in ten if place != forecast["at"]["place"]]
        if following["place"] in ten:
            assert row["rank"] == ten.index(following["place"]) + 1
        else:
            assert (row["rank"] or 11) > len(ten)


def test_adaptive_beats_the_first_paper_on_people_it_has_not_met(streamed):
    def figure(moment, model, *path):
        found = streamed.figures["moments"][moment][model]
        for name in path:
            found = found[name]
        return found["value"]

    top = ("places", "all", "recall@1")
    assert figure("arrived", "adaptive", *top) > 1.15 * figure("arrived", "markov", *top)
    assert figure("given", "adaptive", *top) > figure("arrived", "adaptive", *top)
    rows = streamed.rows.filter(model="adaptive", moment="departed")
    p_explore = dict(rows.group_by("next_explored").agg(pl.col("p_explore").mean()).rows())
    assert p_explore[True] > 1.4 * p_explore[False]
    pinball = ("leave", "pinball_h")
    assert figure("arrived", "adaptive", *pinball) < 0.8 * figure("arrived", "frequent", *pinball)
    assert figure("arrived", "adaptive", "decision", "ece") < 0.05


def test_figures_equal_a_plain_reckoning(streamed):
    rows = streamed.rows.filter(model="adaptive", moment="arrived").to_dicts()
    assert not any(row["too_late"] for row in rows)
    timely = [row for row in rows if row["published"] < row["left"]]
    moves = [row for row in rows if row["next_place"] != row["place"]]
    figures = streamed.figures["moments"]["arrived"]["adaptive"]
    expected = {}
    for name in ("Precision", "Recall", "F1", "MCC"):
        metric = getattr(reference, name)()
        for row in moves:
            metric.update(row["next_explored"], row["decision"] == "explore")
        expected["decision", name.lower()] = metric.get()
    gaps = np.zeros(10)
    for row in rows:
        gaps[int(row["p_explore"] * 10)] += row["p_explore"] - row["next_explored"]
    expected["decision", "ece"] = np.abs(gaps).sum() / len(rows)
    expected["zone", "hits"] = np.mean([row["zone_hit"] for row in rows if row["next_explored"]])
    expected["leave", "coverage"] = sum(
        r["leave_p10"] <= r["left"] <= r["leave_p90"] for r in timely
    ) / len(rows)
    errors = [(q / 100, r["left"] - r[f"leave_p{q}"]) for r in timely for q in (10, 50, 90)]
    expected["leave", "pinball_h"] = np.mean([max(q * e, (q - 1) * e) for q, e in errors]) / 3.6e6
    ranks = np.array([row["rank"] or 99 for row in moves])
    expected["all", "recall@5"] = np.mean(ranks <= 5)
    expected["all", "ndcg@10"] = np.mean((ranks <= 10) / np.log2(ranks + 1))
    for (part, name), value in expected.items():
        figure = (figures | figures["places"])[part][name]
        assert figure["value"] == pytest.approx(value, abs=1e-4), name
        assert figure["low"] < figure["high"]


def test_the_bootstrap_draws_users_and_not_moves(monkeypatch):
    monkeypatch.setattr(metrics, "FEW_USERS", 2)
    rows = pl.DataFrame({"user": ["a"] * 900 + ["b"] * 100, "hit": [True] * 900 + [False] * 100})
    pooled, per_user = (
        metrics.Sample(rows, mode).mean(pl.col("hit"), pl.lit(True)) for mode in (False, True)
    )
    assert pooled == {"value": 0.9, "low": 0, "high": 1}
    assert per_user["value"] == 0.5


@pytest.mark.parametrize(("early", "scored"), [(False, "ccb"), (True, "bab")])
def test_stream_scores_a_third_and_counts_repeats_apart(early, scored):
    events = rows_of([event(i, place=place) for i, place in enumerate("ababab" + "ccb")])
    figures, rows, *_ = results.evaluate(
        "stream", stream_trial(events, Settings(), early), ["markov"]
    )
    assert "".join(rows.filter(moment="arrived")["next_place"]) == scored
    assert list(figures["moments"]) == ["arrived", "given"]
    groups = figures["moments"]["arrived"]["markov"]["places"]
    counts = [groups[name]["moves"] for name in ("all", "returns", "explorations", "repeats")]
    assert counts == ([3, 3, 0, 0] if early else [2, 1, 1, 1])


def test_sessions_are_weeks_and_each_has_one_sample():
    days = [week * 7 + day for week in range(10) for day in (0, 6)]
    events = [event(MONDAY + day * DAY + i, place=p) for day in days for i, p in enumerate("aab")]
    events += [event(MONDAY + 5, place="rare"), event(MONDAY + 70 * DAY, place="a")]
    events += [event(MONDAY + i * DAY, place="a", user="brief") for i in range(14)]
    rows, counts = hgarn_protocol.prepare(rows_of(events), Settings())
    assert counts == {
        "check-ins": 76,
        "dropped as rare": 1,
        "dropped as a repeat within a day": 20,
        "dropped as alone in a week": 1,
        "dropped with a user of few weeks": 14,
        "users": 1,
        "activities": 0,
        "locations": 2,
        "test samples": 2,
    }
    samples = rows.filter("sample")
    assert samples["split"].to_list() == ["training"] * 5 + ["validation"] * 2 + ["test"] * 2
    assert set(samples["place"]) == {"b"}


def test_each_test_sample_of_the_hgarn_protocol_is_scored(check_ins):
    chosen = hgarn_protocol.trial(read([check_ins]).rows, Settings())
    assert chosen.visits["scored"].sum() == chosen.counts["test samples"] > 0


@pytest.mark.exhaustive
def test_foursquare_is_prepared_and_scored_as_for_hgarns_paper(public_trace):
    chosen = hgarn_protocol.trial(read([public_trace("foursquare-nyc")]).rows, Settings())
    expected = {"users": 1065, "activities": 308, "locations": 4635, "test samples": 4447}
    assert expected.items() <= chosen.counts.items()
    assert chosen.visits["scored"].sum() == 4447
    figures, *_ = results.evaluate("hgarn", chosen, ["decayed"])
    ranks = figures["moments"]["arrived"]["decayed"]["places"]["all"]
    recalls = [ranks[f"recall@{k}"]["value"] for k in (1, 5, 10)]
    assert recalls == pytest.approx([0.265, 0.560, 0.639], abs=0.002)


@pytest.mark.parametrize(
    ("name", "top_one", "mcc"),  # A little below the figures in docs/accuracy.md.
    [
        ("studentlife", 0.49, 0.19),
        ("cabspotting", 0.265, 0.145),
        pytest.param("foursquare-nyc", 0.196, 0.364, marks=pytest.mark.exhaustive),
    ],
)
def test_adaptive_keeps_its_accuracy_on_real_traces(public_trace, name, top_one, mcc, monkeypatch):
    for unchecked in "_trips", "Outlooks":  # These would take most of the time.
        monkeypatch.setattr(results, unchecked, lambda trial: None)
    chosen = stream_trial(read([public_trace(name)]).rows, Settings())
    chosen = replace(chosen, moments=("arrived",))
    figures = results.evaluate("stream", chosen, ["adaptive"]).figures
    figures = figures["moments"]["arrived"]["adaptive"]
    assert figures["places"]["all"]["recall@1"]["value"] >= top_one
    assert figures["decision"]["mcc"]["value"] >= mcc
    assert max(figures["decision"]["ece"]["value"], figures["top_place_ece"]["value"]) <= 0.03


def test_amichi_fills_gaps_and_keeps_users_with_a_month():
    def day(n, user, night=True):
        spots = {10: 3000, 15: 6000, 19: 9000 + 1000 * n} | ({3: 0} if night else {})
        return [
            event(n * DAY + (hour - 8) * 60 + i / 2, east_m, user=user)
            for hour, east_m in spots.items()
            for i in range(30)
        ]

    events = [fix for n in range(30) for fix in day(n, "kept", night=n % 2)]
    events += [fix for n in range(27) for fix in day(n, "dropped")]
    chosen = amichi_protocol.trial(rows_of(events), Settings())
    assert chosen.counts["users"] == chosen.counts["users without a month of complete days"] == 1
    assert chosen.counts["quarter hours kept"] == 28 * (16 + 4 + 12 + 1)
    assert (len(chosen.visits), chosen.visits["explored"].sum()) == (28 * 4, 3 + 28)

    paper = results.evaluate("amichi", chosen, ["markov"]).figures["paper"]
    markov, oracle = (
        paper["spatial"][name]["1000"]["accuracy"]["value"]
        for name in ("markov", "location oracle")
    )
    # Of each day's four moves, the chain misses the exploration and the way home from it.
    assert (markov, oracle) == pytest.approx((18 / 37, 28 / 37), abs=1e-4)
    assert paper["purpose"]["stmp (0.6)"]["explorations"]["recall"]["value"] == 0
    assert set(paper["table_3"]["ieip (0.2)"]) == {"800", "1000", "2000", "4000"}
    with pytest.raises(RoamcastError, match="a lower --day-records"):
        amichi_protocol.trial(rows_of(events), Settings(), day_records=200)


def test_the_command(tmp_path):
    path, out = tmp_path / "trace.jsonl", tmp_path / "rows.csv"
    events = [event(i * 300, i % 3 * 900, user="=1+1", place="abc"[i % 3]) for i in range(30)]
    path.write_bytes(b"\n".join(map(orjson.dumps, events)))
    lines = roamcast("evaluate", path, "--rows-out", out).lines
    assert b"Next place: 10 moves" in lines and max(map(len, lines)) <= 100
    assert pl.read_csv(out)["user"].value_counts().rows() == [("'=1+1", 10 * 8 * 2)]
    first = pl.read_csv(out, try_parse_dates=True).row(0, named=True)
    assert list(first)[-2:] == ["published", "too_late"]
    assert (first["published"], first["too_late"]) == (first["since"], False)
    (line,) = roamcast("evaluate", path, "--json", "--model", "markov").lines
    top = orjson.loads(line)["moments"]["arrived"]["markov"]["places"]["all"]["recall@1"]
    assert top["value"] == 1
    assert "no move to score" in roamcast("evaluate", path, "--protocol", "hgarn", fails=True).said


@pytest.mark.parametrize(("early", "scored_visits"), [(False, [("a", 21)]), (True, [("a", 14)])])
def test_last_scores_a_final_check_in_that_is_in_the_last_fifth(early, scored_visits):
    events = [event(100 * i, user="a", place="xy"[i % 2]) for i in range(21)]
    events += [event(10 * i, user="gone", place="x") for i in range(10)]
    events += [event(1999, user="rare", place="x"), event(2001, user="a", place="rare")]
    chosen = last_protocol.trial(rows_of(events), Settings(), early)
    assert chosen.counts["dropped as rare"] == 2
    assert chosen.visits.filter("scored").select("user", "visit").rows() == scored_visits


def test_a_model_leads_only_by_more_than_chance():
    def leader(hits):
        rows = [
            {
                "user": f"u{n % 20}",
                "visit": n,
                "model": model,
                "rank": 1 + (n >= right),
                "too_late": False,
            }
            for model, right in hits.items()
            for n in range(400)
        ]
        return limits.leader(pl.DataFrame(rows), per_user=False)

    assert leader({"a": 100, "b": 140, "c": 0}) == "b"
    assert leader({"a": 3, "b": 2}) is leader({"a": 0, "b": 0}) is None


class CrowdWatcher(Model):
    def predict_one(self, context, query):
        return Prediction([], activity=Activity(str(len(context.crowd_moves())), 1.0))


def test_a_given_time_is_asked_with_the_crowd_as_it_is_then_and_no_later():
    events = [event(0, place="x"), event(1, place="a"), event(20, place="y")]
    for minute, user in (10, "before"), (20.5, "after"):
        events += [event(minute, user=user, place="a"), event(minute + 1, user=user, place=user)]
    trial = replace(stream_trial(rows_of(events), Settings()), hides_homes=False)
    rows = results.evaluate("stream", trial, [f"{__name__}:CrowdWatcher"]).rows
    assert rows.select("moment", "activity").rows() == [("arrived", "0"), ("given", "1")]
