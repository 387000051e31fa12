"""From fixes to visits."""

from pathlib import Path

import numpy as np
import pytest

from roamcast.models.geo import grid
from roamcast.models.geo.places import Area, NamedPlaces, circle
from roamcast.models.settings import Settings
from roamcast.models.tracking.tracker import TRACKER
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.traces.read import read
from tests.support.helpers import LYON, START_S, drive, event, metres, run, stay, stays_in


def triggers(result):
    return [forecast["trigger"] for forecast in result.forecasts]


def moves(result):
    return [visit["move"] for visit in result.visits]


def commute(**how):
    return [
        *stay(0, 120, **how),
        *drive(120, 140, 0, 6000, **how),
        *stay(140, 300, 6000, **how),
        *drive(300, 320, 6000, 0, **how),
        *stay(320, 440, **how),
    ]


@pytest.mark.parametrize("every", [1 / 60, 1 / 6, 1, 5, 20])
@pytest.mark.parametrize("origin", [LYON, (-16.8, 179.9999), (78.2, 15.6), (-90, 0), (0, 10)])
def test_a_commute_at_any_rate_anywhere(every, origin):
    rng = np.random.default_rng(0)
    fixes = [
        event((fix["time"] - START_S) / 60, *rng.normal(0, 25, 2), origin=(fix["lat"], fix["lon"]))
        for fix in commute(every=every, origin=origin)
    ]
    result = run(fixes)
    assert moves(result) == ["explore", "explore", "return"]
    assert triggers(result) == ["arrived", "departed"] * 2 + ["arrived"]
    assert metres(result.visits[0], event(0, origin=origin)) < 60
    assert metres(result.visits[1], event(0, 6000, origin=origin)) < 60


def test_arrival_is_published_as_soon_as_the_dwell_has_passed():
    assert not run(stay(0, 10)).visits
    (visit,) = run(stay(0, 11)).visits
    assert (visit["since"], visit["time"]) == ("2024-05-01T06:00:00Z", "2024-05-01T06:10:00Z")


def test_a_short_stop_is_no_stay():
    assert not run(drive(0, 10, 0, 3000) + stay(10, 17, 3000) + drive(17, 30, 3000, 7000)).visits


def test_a_departure_does_not_use_where_the_user_went():
    east, west = (run(stay(0, 30) + drive(30, 36, 0, to_m)) for to_m in (3000, -3000))
    assert triggers(east) == ["arrived", "departed"]
    assert east.forecasts == west.forecasts


def test_a_phone_that_goes_silent_indoors():
    result = run([*drive(0, 10, -3000, 0), event(10), *drive(250, 260, 0, 3000)])
    (visit,) = result.visits
    assert visit["since"] == "2024-05-01T06:10:00Z"
    assert triggers(result) == ["arrived", "departed"]


@pytest.mark.parametrize("every", [1 / 60, 1 / 6, 1])
@pytest.mark.parametrize("way", [1, -1])
def test_a_van_that_wakes_down_the_road_stayed_where_it_parked(every, way):
    to_the_depot = [*drive(0, 10, -6000, 0, every=every), event(10)]
    result = run(to_the_depot + drive(600, 610, 300 * way, 6000 * way, every=every))
    (visit,) = result.visits
    assert metres(visit, event(0)) < 20
    assert triggers(result) == ["arrived", "departed"]


@pytest.mark.parametrize(("east_m", "minutes", "stays"), [(5000, 250, 1), (30_000, 60, 0)])
def test_silence_is_a_stay_unless_the_journey_explains_it(east_m, minutes, stays):
    engine = Engine(Settings("markov"))
    run(drive(0, 10, -3000, 0) + drive(minutes, minutes + 10, east_m, east_m + 3000), engine)
    assert len(stays_in(engine)) == stays


def test_a_short_excursion_does_not_split_a_stay():
    engine = Engine(Settings("markov"))
    errand = drive(60, 68, 0, 600) + drive(68, 76, 600, 0)
    result = run(stay(0, 60) + errand + stay(76, 120) + drive(120, 130, 0, 4000), engine)
    assert stays_in(engine) == [(0, 0, 120)]
    assert [correction.kind for correction in result.output.corrections] == ["resumed"]
    assert triggers(result) == ["arrived", "departed", "departed"]
    assert len({forecast["id"] for forecast in result.forecasts}) == 3


@pytest.mark.parametrize("east_m", [30_000, 3e6])
def test_a_run_of_wild_fixes_neither_splits_a_stay_nor_invents_a_place(east_m):
    wild = stay(0, 60, every=5) + stay(60, 85, east_m, every=5) + stay(85, 120, every=5)
    assert run(wild).forecasts == run(stay(0, 120, every=5)).forecasts


def test_a_stale_fix_from_a_receiver_that_restarts_holds_nobody_up_for_long():
    result = run(stay(0, 5, every=0.05) + drive(5, 30, 3000, 9000, every=0.5))
    assert 0 < len(result.reasons) <= 6 and not result.visits


def test_a_place_s_position_improves_with_its_visits():
    engine, rng = Engine(Settings("markov")), np.random.default_rng(0)
    offsets_m = [[100, 0], *rng.normal(0, 40, (20, 2))]
    for day, offset_m in enumerate(offsets_m):
        run(
            stay(600 * day, 600 * day + 15, *offset_m)
            + stay(600 * day + 30, 600 * day + 590, 4000),
            engine,
        )
    _, lat, lon = engine.users.histories["u"].spots[0]
    assert len(engine.users.histories["u"].spots) == 2
    assert metres({"lat": lat, "lon": lon}, event(0)) < 30


def test_moving_about_inside_one_named_place_is_one_stay():
    site = NamedPlaces([Area("site", None, circle(*LYON, 900))], Path())
    about = [f for i in range(6) for f in stay(40 * i, 40 * i + 40, 700 * (i % 3 - 1))]
    assert [visit["place"] for visit in run(about, places=site).visits] == ["site"]
    assert triggers(run(about, places=site)) == ["arrived"]


def test_the_usual_gap_of_a_sparse_phone_is_not_a_silence():
    fixes = [*stay(0, 200, every=20), event(200, 2000), *stay(220, 300, 2400, every=20)]
    assert [round(metres(visit, event(0))) for visit in run(fixes).visits] == [0, 2400]


@pytest.mark.parametrize("every", [1 / 6, 1, 20])
@pytest.mark.parametrize("at", [0.05, 0.5, 0.9])
@pytest.mark.parametrize(
    "fault", [{"east_m": 400}, {"east_m": 900}, {"east_m": 3e6}, {"east_m": 700, "accuracy_m": 900}]
)
def test_one_bad_fix_changes_nothing(every, at, fault):
    clean = stay(0, 160, every=every)
    i = max(2, int(at * 120 / every))
    engine = Engine(Settings())
    result = run([*clean[:i], event((i - 0.5) * every, **fault), *clean[i:]], engine)
    assert stays_in(engine) == [(0, 0, None)]
    # Where fixes are far apart, the first that is clearly away is a departure until the next comes.
    assert result.forecasts[: 1 if every == 20 else None] == run(clean).forecasts


def test_an_hour_of_poor_fixes_neither_ends_a_stay_nor_invents_a_place():
    result = run(stay(0, 30) + stay(30, 90, 1200, accuracy_m=1500) + stay(90, 120))
    assert triggers(result) == ["arrived"]
    assert result.reasons == ["inaccurate"] * 60


def test_jitter_just_before_a_silence_does_not_move_the_place():
    for before in (3, 30):
        (visit,) = run([*stay(0, before), event(before, 300), *stay(400, 430)]).visits
        assert metres(visit, event(0)) < 1


def test_a_spike_just_before_a_silence_does_not_lose_the_stay():
    (visit,) = run([*stay(0, 3), event(3, 900), *drive(400, 410, 100, 3000)]).visits
    assert metres(visit, event(0)) < 1


def test_a_lone_fix_next_door_is_a_stay_if_the_silence_ends_there():
    visits = run([*stay(0, 30), event(30, 300), *drive(400, 410, 300, 3000)]).visits
    assert [round(metres(visit, event(0))) for visit in visits] == [0, 300]


def test_a_flight_locks_nobody_out():
    result = run(stay(0, 30) + stay(510, 540, origin=(40.64, -73.78)))
    assert (moves(result), result.reasons) == (["explore", "explore"], [])
    assert [visit["utc_offset_min"] for visit in result.visits] == [120, -240]


def test_a_bad_first_fix_locks_nobody_out():
    result = run([event(0, origin=(-45.764, 4.8357)), *stay(1, 30)])
    (visit,) = result.visits
    assert metres(visit, event(0)) < 1
    assert result.reasons == ["too_fast"]


def test_a_known_place_is_the_same_across_a_cell_edge():
    centre = grid.centre_of(grid.cell_of(*LYON, 200), 200)
    sides = [stay(0, 20, 80, origin=centre), stay(60, 80, 130, origin=centre)]
    assert len({run(side).visits[0]["place"] for side in sides}) == 2
    result = run(sides[0] + stay(25, 50, 3000) + sides[1])
    assert moves(result) == ["explore", "explore", "return"]


def test_cells_takes_the_first_fix_in_each_quarter_hour():
    fixes = [event(0), event(5, 1000), event(16), event(31, 2000), event(40, 3000), event(45)]
    result = run(fixes, visits="cells")
    assert [visit["since"][11:16] for visit in result.visits] == ["06:00", "06:31", "06:45"]
    assert moves(result) == ["explore", "explore", "return"]
    assert set(triggers(result)) == {"arrived"}


def test_every_check_in_is_a_visit_bar_an_exact_repeat():
    a, b = event(0, place="a", accuracy_m=5000), event(0, 4e6, place="b", category="bar")
    result = run([a, b, a, b, event(1, place="a"), event(2, place="a")])
    assert [visit["place"] for visit in result.visits] == ["a", "b", "a", "a"]
    assert result.visits[1]["category"] == "bar"
    assert result.reasons == ["duplicate"] * 2


def test_a_known_stay_arrives_and_departs_each_at_its_own_time():
    known = event(0, until=START_S + 3600)
    result = run([known, known])
    assert [(f["trigger"], f["time"][11:16]) for f in result.forecasts] == [
        ("arrived", "06:00"),
        ("departed", "07:00"),
    ]


def test_fixes_inside_a_known_stay_do_not_find_it_again():
    result = run([event(0, until=START_S + 3600), *stay(1, 60), *stay(70, 90, 3000)])
    assert triggers(result) == ["arrived", "departed", "arrived"]


def test_a_check_in_ends_the_stay_under_way():
    assert triggers(run([*stay(0, 20), event(30, 5000, place="a")])) == [
        "arrived",
        "departed",
        "arrived",
    ]


@pytest.mark.parametrize(
    ("given", "offset_min"),
    [
        ({"time": "2024-05-01T08:00:00-03:00", "utc_offset_min": 60}, -180),
        ({"time": "2024-05-01T08:00:00Z", "utc_offset_min": 0}, 0),
        ({"time": "2024-05-01T08:00:00Z"}, 120),
        ({"time": "2024-01-01T08:00:00Z"}, 60),
    ],
)
def test_local_time(given, offset_min):
    assert run([event(0, place="a") | given]).visits[0]["utc_offset_min"] == offset_min


def test_a_tracker_is_small():
    assert TRACKER.itemsize <= 256


def test_every_distinct_check_in_of_foursquare_is_a_visit(public_trace):
    outputs = run_engine(Engine(Settings(), models=[]), read([public_trace("foursquare-nyc")]).rows)
    assert sum(len(output.visits) for output in outputs) == 227_178
