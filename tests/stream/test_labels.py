"""Home and work, names that are given, and places that merge."""

import polars as pl
import pytest
from msgspec.structs import replace

from roamcast import Forecaster, RoamcastError
from roamcast.models.crowd.counts import negated_counts
from roamcast.models.settings import Settings
from roamcast.simulation.devices import reports_of
from roamcast.simulation.simulate import lives, stays_of
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.stays import Ledger
from roamcast.traces import table
from tests.support.helpers import batch, calls, event, metres, stay
from tests.support.vans import DAY_MIN, at_s, depot_file, rounds, shift, until


def labelled(forecaster, label):
    rows = forecaster.places().filter(label=label)
    return {row["user"]: row for row in rows.iter_rows(named=True)}


@pytest.mark.parametrize("device", ["steady", "owntracks-ios", "noisy", "check-ins"])
def test_home_and_work_are_found_within_a_week(device):
    people, forecaster = list(lives(40, 7, seed=5)), Forecaster("markov")
    truth = pl.concat(map(stays_of, people))
    if device == "check-ins":
        rows = truth.drop("until")
    else:
        rows = pl.concat(
            reports_of(life, device, 300 if device == "steady" else None) for life in people
        )
    forecaster.learn_many(table.with_dates(rows))
    for label, category, share in ("home", "home", 0.95), ("work", "office", 0.85):
        true = (
            truth.filter(category=category)
            .unique("user")
            .rows_by_key("user", named=True, unique=True)
        )
        found = labelled(forecaster, label)
        right = sum(
            user in true and metres(place, true[user]) < 600 for user, place in found.items()
        )
        assert right >= share * max(len(true), len(found))


def test_home_follows_a_move_of_house_but_not_a_short_holiday():
    def nights(days, east_m):
        for day in days:
            for start_h, end_h, at_m in (3, 11, 9000), (13, 25, east_m):
                end_s = event(day * DAY_MIN + 60 * end_h)["time"]
                forecaster.learn_one(event(day * DAY_MIN + 60 * start_h, at_m, until=end_s))
        return [
            round(metres(labelled(forecaster, each)["u"], event(0))) for each in ("home", "work")
        ]

    forecaster = Forecaster("markov")
    assert nights(range(40), 0) == [0, 9000]
    assert nights(range(40, 47), 50_000) == [0, 9000]
    assert nights(range(47, 70), 0) == [0, 9000]
    assert nights(range(70, 82), 3000) == [3000, 9000]


def test_a_name_is_a_label_everywhere_and_changes_no_chance(tmp_path):
    forecaster = Forecaster()
    forecaster.learn_many(pl.DataFrame(until(rounds(2, 6), at_s(5, 16.8))))
    before = forecaster.predict_one("van-0"), forecaster.eta("van-0", "home")
    for van in "van-0", "van-1":
        forecaster.name_place(van, "home", "Dépôt <1>")
    forecaster.save(tmp_path / "state.db")
    for each in forecaster, Forecaster.load(tmp_path / "state.db"):
        top, eta = each.predict_one("van-0").places[0], each.eta("van-0", "Dépôt <1>")
        assert top == replace(before[0].places[0], label="Dépôt <1>")
        assert (eta.p, eta.label) == (before[1].p, top.label) and eta == each.eta("van-0", "home")
        assert each.enroute("van-0").places[0].label == top.label == each.stays("van-0")["label"][0]
        assert each.arrivals(top.label).users == each.arrivals(top.place).users != []
        assert len(each.arrivals("work", 1440).users) == 2  # Each van has its own.

    forecaster.name_place("van-0", "work", "Dépôt <1>")  # The name moves.
    assert forecaster.places("van-0")["label"].to_list() == ["home", "Dépôt <1>"]
    forecaster.name_place("van-0", "Dépôt <1>", None)
    forecaster.name_place("van-0", "work", "home")  # A given name overrules the guess.
    assert forecaster.places("van-0")["label"].to_list() == [None, "home"]
    for place, name in (
        ("gym", "x"),
        ("home", ""),
        ("home", "a\nb"),
        ("home", "x" * 65),
        ("home", top.place),
    ):
        with pytest.raises(RoamcastError):
            forecaster.name_place("van-0", place, name)
    with pytest.raises(RoamcastError, match="no place"):
        forecaster.name_place("nobody", "home", "x")
    assert forecaster.export("nobody") is None


def test_a_named_place_is_not_dropped_and_names_are_bounded():
    forecaster = Forecaster("markov")
    for n, call in enumerate(calls(range(500), "check-ins")):
        forecaster.learn_one(call)
        if n < 40:
            forecaster.name_place("u", call["place"], f"{n:060}")
    assert forecaster.places()["label"].count() == 40
    with pytest.raises(RoamcastError, match="3,000 bytes"):
        for n in range(490, 500):
            forecaster.name_place("u", f"address {n}", f"{n:060}")


def test_a_place_named_after_four_weeks_is_forecast_as_if_named_from_the_start(tmp_path):
    rows = pl.DataFrame(rounds(2, 35)).with_columns(late=pl.col("time") > at_s(28, 0))
    first, last = (rows.filter(late=late).drop("late") for late in (False, True))
    named, unnamed = Forecaster(places=(file := depot_file(tmp_path))), Forecaster()
    for forecaster in named, unnamed:
        forecaster.learn_many(first)
    unnamed.save(tmp_path / "state.db")
    renamed = Forecaster.load(tmp_path / "state.db", places=file)
    assert renamed.stays().equals(named.stays())  # This holds before the user's next event too.
    assert renamed.predict_one("van-0").at.place == "depot"
    ours, theirs = renamed.learn_many(last), named.learn_many(last)
    assert ours.select("id", "next_place", "at_move").equals(
        theirs.select("id", "next_place", "at_move")
    )
    assert (ours["next_p"] - theirs["next_p"]).abs().max() < 0.02
    assert renamed.summary.corrections == {"merged": 2}

    file.write_bytes(file.read_bytes().replace(b"depot", b"yard"))
    renamed.save(tmp_path / "state.db")
    again = Forecaster.load(tmp_path / "state.db", places=file)
    again.learn_many(pl.DataFrame(shift(0, 35)))
    assert again.places("van-0")["place"][0] == "yard" and len(again.places("van-0")) == 2
    again.forget("van-0"), again.forget("van-1"), again.save(tmp_path / "empty.db")
    assert b"yard" not in (tmp_path / "empty.db").read_bytes()


def test_two_places_that_turn_out_to_be_one_spot_merge():
    events, spots_m = [], [0, 250, *[90, 170] * 3, *[110, 150] * 6]
    for n, east_m in enumerate(spots_m):
        at = 120 * n
        events += stay(at, at + 30, east_m) + stay(at + 60, at + 90, 5000)
    engine, ledger = Engine(Settings()), Ledger()
    output = engine.process(batch(events))
    (merger,) = (each for each in output.corrections if each.kind == "merged")
    history = engine.users.histories["u"]
    stays = engine.stays("u", history)
    assert merger.was not in history.names and history.n_explorations == len(history.names) == 2
    assert [each.move for each in stays] == ["explore"] * 2 + ["return"] * (len(stays) - 2)
    assert sorted(history.chain.rows["count"]) == [len(spots_m) - 1, len(spots_m)]
    ledger.follow(output.news)
    told = ledger.final(lambda _: {}.get)
    assert [(s.place, s.until, s.move) for s in told] == [(s.place, s.until, s.move) for s in stays]
    output.crowd_counts.add(negated_counts(history))
    assert not any(output.crowd_counts.totals.values())


def test_imported_stays_with_ids_of_their_own_join_a_named_place(tmp_path):
    stays = [
        event(600 * n, 5000 * (n % 2), place=f"ChIJ{n % 2}", until=event(600 * n + 500)["time"])
        for n in range(8)
    ]
    named, unnamed = Forecaster("markov", places=depot_file(tmp_path)), Forecaster("markov")
    for forecaster in named, unnamed:
        forecaster.learn_many(pl.DataFrame(stays))
        forecaster.learn_one(event(5000, place="canteen"))  # A check-in keeps its id.
    unnamed.save(tmp_path / "state.db")
    for each in named, Forecaster.load(tmp_path / "state.db", places=depot_file(tmp_path)):
        assert each.places()["place"].to_list() == ["depot", "ChIJ1", "canteen"]


def test_a_presumed_place_joins_a_named_one_or_takes_its_name_with_it(tmp_path):
    forecaster = Forecaster("markov")
    forecaster.learn_one(event(0))
    (arrived,) = forecaster.advance_to(event(20)["time"])
    forecaster.save(tmp_path / "state.db")
    named = Forecaster.load(tmp_path / "state.db", places=depot_file(tmp_path))
    named.learn_many(pl.DataFrame(stay(60, 80, 5000) + stay(100, 120)))
    assert named.stays()["place"].gather([0, 2]).to_list() == ["depot", "depot"]

    forecaster.name_place("u", arrived.at.place, "Home")
    assert forecaster.eta("u", "home").label == "Home"
    forecaster.learn_one(event(21, 9000))  # The user had never stopped.
    assert forecaster.export("u")["history"]["names"] == {}
