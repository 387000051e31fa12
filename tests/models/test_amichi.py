"""The incremental models against the batch transcription, after every visit of generated traces."""

from collections import defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.geo import grid
from roamcast.models.settings import ZONE_SIDES_M, Settings
from roamcast.stream.engine.core import Engine
from tests.support import amichi_paper
from tests.support.helpers import event, run

SPOTS = {f"p{i}": (i % 5 * 700, i // 5 * 900) for i in range(25)}
# Few places and whole gaps make for ties, and for values on the very end of an interval.
VISITS = st.tuples(
    st.sampled_from(list(SPOTS)[:3]) | st.sampled_from(list(SPOTS)), st.integers(1, 4)
)
TRACES = st.lists(VISITS, min_size=10, max_size=70)
CROWDS = st.lists(st.tuples(st.sampled_from("abcde"), VISITS), min_size=40, max_size=120)


def check_ins(visits):
    minute = 0
    for user, (place, gap) in visits:
        minute += gap
        yield event(minute, place=place, user=user) | position_of(place)


def position_of(place):
    """The centre of a grid cell, as in the paper, and as the crowd has every private place."""
    spot = event(0, *SPOTS[place])
    lat, lon = grid.centre_of_place(place, spot["lat"], spot["lon"])
    return {"lat": lat, "lon": lon}


def prefixes(trace, **options):
    """Each forecast, with the places and times that it was made from."""
    events = list(check_ins(("u", visit) for visit in trace))
    for n, forecast in enumerate(run(events, **options).forecasts, 1):
        yield forecast, [e["place"] for e in events[:n]], [e["time"] for e in events[:n]]


def zone_of(side_m):
    def zone(place):
        spot = position_of(place)
        return grid.cell_of(spot["lat"], spot["lon"], side_m)

    return zone


def zone_in(forecast):
    return grid.cell_of(*(forecast["zone"][name] for name in ("lat", "lon", "side_m")))


@given(TRACES)
def test_labels_and_the_markov_chain(trace):
    for forecast, places, _ in prefixes(trace, model="markov"):
        assert forecast["at"]["move"] == amichi_paper.labels(places)[-1]
        assert [candidate["place"] for candidate in forecast["places"]] == amichi_paper.markov(
            places
        )
        assert (forecast["decision"], forecast["zone"]) == ("return", None)
        if counts := [count for _, count in amichi_paper.successors(places)]:
            p = [candidate["p"] for candidate in forecast["places"][: len(counts)]]
            assert p == pytest.approx([count / sum(counts) for count in counts[:10]], abs=1e-4)


@given(TRACES)
def test_stmp(trace):
    for forecast, places, _ in prefixes(trace, model="stmp-psp"):
        assert forecast["decision"] == amichi_paper.stmp(places)


@given(TRACES, st.lists(st.integers(0, 5), min_size=70, max_size=70))
def test_ieip_on_arrival_and_on_departure(trace, stays):
    events = list(check_ins(("u", (place, gap + 5)) for place, gap in trace))
    for check_in, minutes in zip(events, stays, strict=False):
        check_in["until"] = check_in["time"] + 60 * minutes
    forecasts = iter(run(events, model="ieip-psp").forecasts)
    for n, check_in in enumerate(events, 1):
        places, times = [e["place"] for e in events[:n]], [e["time"] for e in events[:n]]
        for now in (check_in["time"], check_in["until"]):
            assert next(forecasts)["decision"] == amichi_paper.ieip(places, times, now)


@pytest.mark.parametrize("side_m", ZONE_SIDES_M)
@settings(max_examples=40)
@given(trace=TRACES)
def test_personal_zones(side_m, trace):
    for forecast, places, _ in prefixes(trace, model="stmp-psp", zone_m=side_m):
        assert forecast["zone"]["side_m"] == side_m
        assert zone_in(forecast) == amichi_paper.personal_zone(list(map(zone_of(side_m), places)))


@pytest.mark.parametrize("side_m", ZONE_SIDES_M)
@pytest.mark.parametrize("hides_homes", [False, True])
@settings(max_examples=15)
@given(visits=CROWDS)
def test_joint_zones(side_m, hides_homes, visits):
    engine = Engine(Settings("ieip-jsp", zone_m=side_m), Crowd(hides_homes))
    traces = defaultdict(list)
    for (user, (place, _)), forecast in zip(
        visits, run(list(check_ins(visits)), engine).forecasts, strict=True
    ):
        traces[user].append(place)
        assert zone_in(forecast) == amichi_paper.joint_zone(
            traces, user, zone_of(side_m), hides_homes
        )


@pytest.mark.parametrize("threshold", [0.2, 0.4, 0.6])
@settings(max_examples=40)
@given(trace=TRACES)
def test_the_profiler(threshold, trace):
    for forecast, places, _ in prefixes(trace, model="stmp-jsp", explore_threshold=threshold):
        ratio = amichi_paper.exploration_ratio(places)
        assert forecast["decision"] == (
            "return" if ratio <= threshold else amichi_paper.stmp(places)
        )
        assert (
            forecast["profile"] == ("routiner", "regular", "scouter")[(ratio > 0.2) + (ratio > 0.4)]
        )
