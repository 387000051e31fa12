"""Forecasts on the way: when they come, what they say, and what they may depend on."""

from itertools import pairwise

import numpy as np
import orjson
import polars as pl
import pytest

from roamcast import Forecaster
from roamcast.models.enroute import inference
from roamcast.models.history.route import KEPT_WAYPOINTS, SPARE_WAYPOINTS
from roamcast.models.settings import Settings
from roamcast.simulation import simulate
from roamcast.simulation.devices import reports_of
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.engine.warmup import warm_up
from roamcast.stream.messages.encoding import encode
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.traces import table
from tests.support.helpers import START_S, batch, drive, errand, event, metres, records, stay
from tests.support.partitions import opened

DAY = 1440


def engine():
    return Engine(Settings("markov"), enroute=enroute_host(Settings()))


def on_the_way(events, using=None):
    return (using or engine()).process(batch(events)).enroute


def minute(time):
    return (time.timestamp() - START_S) / 60


def east_km(point):
    return round(metres({"lat": point.lat, "lon": point.lon}, event(0)) / 1000, 1) * np.sign(
        point.lon - event(0)["lon"]
    )


def simulated(device="steady", users=3, days=5):
    lives = simulate.lives(users, days, 7)
    rows = table.in_time_order(pl.concat(reports_of(life, device) for life in lives))
    return list(map(orjson.loads, table.as_json(rows)))


@pytest.mark.parametrize("every", [1 / 60, 1, 2])
def test_on_the_first_day_heading_alone_tells_the_place_and_the_time(every):
    events = [*errand(0, 8000, every), *errand(100, -8000, every), *errand(200, 8000, every)]
    (*_, late) = [f for f in on_the_way(events) if 230 < minute(f.time) <= 245]
    top = late.places[0]
    assert east_km(top) == 8 and top.p > 5 * max(p.p for p in late.places[1:])
    assert minute(top.eta.p10) <= 250.5 and minute(top.eta.p90) >= 249.5
    assert minute(top.eta.p50) == pytest.approx(250, abs=2)
    assert east_km(late.zone) > east_km(late)


@pytest.mark.parametrize("every", [1 / 60, 0.5, 2.4, 4.9])
def test_they_come_at_most_once_a_minute_and_at_least_every_five(every):
    at = np.arange(0, 160, every)
    events = map(event, at, np.interp(at, [30, 50, 110], [0, 10_000, 14_000]), strict=True)
    output = engine().process(batch(list(events)))
    minutes = [minute(f.time) for f in output.enroute]
    _, departed, arrived = (minute(f.time) for f in output.forecasts)
    assert minutes[0] == departed and minutes[-1] < arrived
    assert all(1 <= b - a + 1e-9 <= 5 for a, b in pairwise(minutes)) and arrived - minutes[-1] <= 5


def test_a_route_that_first_leads_away_is_learned():
    def by_the_bridge(start):
        path = [(0, 0), (0, 3000), (6000, 3000), (6000, -3000)]
        east, north = (np.interp(range(20), [0, 4, 12, 20], m) for m in zip(*path, strict=True))
        there = [event(start + 30 + i, *xy) for i, xy in enumerate(zip(east, north, strict=True))]
        back = [event(start + 80 + i, 6000 - 300 * i, 150 * i - 3000) for i in range(20)]
        return [*stay(start, start + 30), *there, *stay(start + 50, start + 80, 6000, -3000), *back]

    def chance_after(days):
        events = [e for day in range(days + 1) for e in by_the_bridge(day * DAY)]
        (*_, early) = [f for f in on_the_way(events) if minute(f.time) <= days * DAY + 36]
        return next(p.p for p in early.places if east_km(p) > 6)

    assert chance_after(1) < chance_after(10) > 0.8


def test_a_trip_that_passes_every_known_place_is_expected_to_end_somewhere_new():
    events = [e for day in range(5) for e in errand(day * DAY, 4000)]
    events += [*stay(5 * DAY, 5 * DAY + 30), *drive(5 * DAY + 30, 5 * DAY + 80, 0, 10_000)]
    today = [f for f in on_the_way(events) if minute(f.time) > 5 * DAY + 30]
    assert today[2].p_explore < 0.3 and today[-1].p_explore > 0.5


@pytest.mark.parametrize("device", ["steady", "owntracks-ios", "ignition", "tunnels"])
def test_a_forecast_depends_on_no_later_fix_and_on_no_batch(device):
    events = simulated(device)
    whole = on_the_way(events)
    assert len({f.id for f in whole}) == len(whole) > 50
    assert all(0 < f.p_explore + sum(p.p for p in f.places) <= 1 for f in whole)
    assert all(f.time <= p.eta.p10 <= p.eta.p50 <= p.eta.p90 for f in whole for p in f.places)
    using, cut = engine(), []
    for some in np.array_split(np.array(events), 300):
        cut += on_the_way(some.tolist(), using)
    assert cut == whole


def test_restarts_change_no_forecast(store):
    events, sent = simulated(days=3), []
    for some in np.array_split(np.array(events), 25):
        partition = opened(store, model="markov")
        partition.apply(records(some.tolist(), partition.stored.offset))
        sent += partition.unsent
        partition.mark_sent()
    expected = list(map(encode, on_the_way(events)))
    assert [record.value for record in sent if record.topic == "enroute"] == expected != []
    triggers = {orjson.loads(r.value)["trigger"] for r in sent if r.topic == "predictions"}
    assert triggers == {"arrived", "departed"}


def test_following_trips_changes_no_visit_and_no_other_forecast():
    events = simulated("tunnels")
    events[2000:4000] = [*events[3000:4000], *events[2000:3000]]
    with_trips, without = (e.process(batch(events)) for e in (engine(), Engine(Settings("markov"))))
    assert with_trips.news == without.news and with_trips.forecasts == without.forecasts
    assert with_trips.corrections and not without.enroute


def test_a_trip_goes_on_after_a_tunnel_and_says_nothing_while_a_stay_is_presumed():
    forecaster = Forecaster("markov")
    for fix in *stay(0, 30), *drive(30, 40, 0, 5000):
        forecaster.learn_one(fix)
    before = forecaster.enroute("u")
    forecaster.advance_to(START_S + 55 * 60)
    assert forecaster.enroute("u") is None
    for fix in drive(60, 70, 15_000, 20_000):
        forecaster.learn_one(fix)
    after = forecaster.enroute("u")
    assert after.origin == before.origin and minute(after.time) == 69
    for fix in stay(70, 90, 20_000):
        forecaster.learn_one(fix)
    assert forecaster.enroute("u") is forecaster.enroute("nobody") is None


def test_a_short_round_trip_is_learned_although_it_leaves_no_visit():
    def school_run(start):
        there, back = drive(start, start + 8, 0, 3000), drive(start + 8, start + 16, 3000, 0)
        return [*stay(start - 60, start), *there, *back, *stay(start + 16, start + 60)]

    events = [e for day in range(11) for e in school_run(day * DAY + 60)]
    outward = [f for f in on_the_way(events) if 64 < minute(f.time) % DAY <= 65]
    assert len(outward) == 11 and outward[0].places[0].p < 0.5 and outward[-1].places[0].p > 0.7
    assert minute(outward[-1].places[0].eta.p50) % DAY == pytest.approx(76, abs=2)


def test_a_trip_goes_on_after_a_fix_that_was_dated_days_ahead():
    for wrong in range(24, 28):
        road = drive(30, 60, 0, 12_000, every=0.25)
        road[wrong]["time"] += 3 * 86_400
        today = [f for f in on_the_way([*stay(0, 30), *road]) if minute(f.time) < DAY]
        assert minute(today[-1].time) >= 59 and today[-1].origin == today[0].origin
        assert all(minute(b.time) - minute(a.time) >= 1 for a, b in pairwise(today))


def test_a_trip_begins_at_a_check_in_once_the_user_moves_away_from_it():
    waiting, road = stay(1, 8), drive(8, 20, 0, 6000)
    first, *_, last = on_the_way([event(0, place="customer"), *waiting, *road])
    assert (minute(first.time), minute(last.time), last.origin.place) == (9, 19, "customer")


@pytest.mark.parametrize("cuts", [1, 7, 141])
def test_asking_gives_the_published_forecast_whatever_has_been_learned_since(cuts):
    mine = [*errand(0, 8000), *errand(100, 8000)[:41]]
    forecaster = Forecaster("markov")
    for some in np.array_split(np.array(mine), cuts):
        forecaster.learn_many(pl.DataFrame(some.tolist()))
    for fix in (e for n in range(3, 20) for e in errand(100 * n, -5000, user="other")):
        forecaster.learn_one(fix)
    assert forecaster.enroute("u") == on_the_way(mine)[-1]


def test_nobody_is_shown_a_place_or_a_route_of_anyone_else():
    others = [e for day in range(9) for user in "abc" for e in errand(day * DAY, 8000, user=user)]
    mine = errand(10 * DAY, 8000)[:50]
    (*_, last) = [f for f in on_the_way([*others, *mine]) if f.user == "u"]
    assert [east_km(place) for place in last.places] == [0]


def test_the_memory_of_routes_is_bounded_exported_saved_and_erased(tmp_path):
    forecaster = Forecaster("markov")
    fixes = [e for n in range(40) for e in errand(100 * n, 8000)]
    forecaster.learn_many(pl.DataFrame(fixes))
    waypoints = forecaster.export("u")["history"]["waypoints"]
    assert KEPT_WAYPOINTS <= len(waypoints) <= KEPT_WAYPOINTS + SPARE_WAYPOINTS
    assert waypoints[0]["time_ms"] > 1000 * fixes[400]["time"]
    assert metres(waypoints[-1], fixes[-1]) < 1
    forecaster.save(tmp_path / "state.db")
    loaded = Forecaster.load(tmp_path / "state.db").enroute("u")
    assert loaded and loaded == forecaster.enroute("u")
    forecaster.forget("u")
    assert forecaster.enroute("u") is forecaster.export("u") is None


def test_live_accuracy_counts_each_trip_once_and_apart_from_arrivals():
    monitor, using = Monitor(), engine()
    for n in range(8):
        output = using.process(batch(errand(100 * n, 8000)))
        monitor.note(output.summary, output.forecasts, output.enroute)
    trips = monitor.scores.enroute
    assert trips.trips == monitor.scores.models["markov"].moves == 15
    assert trips.place.get() == pytest.approx(14 / 15)  # the first trip was to a new place
    assert b"roamcast_enroute_accuracy 0.93" in monitor.metrics()


def test_live_accuracy_of_long_trips_does_not_depend_on_the_batches():
    def haul(start, from_m, to_m):
        return [*stay(start, start + 30, from_m), *drive(start + 30, start + 210, from_m, to_m)]

    ends = [0, 150_000, 0, 150_000, 0]
    events = [e for n, way in enumerate(pairwise(ends)) for e in haul(210 * n, *way)]
    scores = []
    for cuts in 1, 90:
        monitor, using = Monitor(), engine()
        for some in np.array_split(np.array(events), cuts):
            output = using.process(batch(some.tolist()))
            monitor.note(output.summary, output.forecasts, output.enroute)
        trips = monitor.scores.enroute
        scores.append((trips.trips, trips.place.get(), trips.miss_s.get()))
    assert scores[0] == scores[1] and scores[0][0] == 3


def test_warming_up_loads_all_that_a_trip_needs(monkeypatch):
    called = set()
    for name in "forecast", "learn":
        real = getattr(inference, name)
        monkeypatch.setattr(inference, name, lambda *a, f=real: called.add(f.__name__) or f(*a))
    warm_up(Settings())
    assert called == {"forecast", "learn"}
