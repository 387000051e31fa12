"""Late events amend the past, and a wrong clock locks nobody out."""

import random
from itertools import pairwise

import pytest
from hypothesis import given, settings

from roamcast.models.crowd.counts import VISITORS, negated_counts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history import late
from roamcast.models.history.arrival import place_key
from roamcast.models.history.history import KEPT_VISITS
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.stream.engine import timers
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.stays import Ledger
from roamcast.stream.messages.decoding import decode_objects
from tests.support.helpers import START_S, drive, event, run, stay, stays_in
from tests.support.strategies import STREAMS

DAY, WEEKS_1024_S = 24 * 60, 1024 * 7 * 86_400


def day(n=0, every=5):
    """Home, work 6 km east, a gym 3 km east, and home again."""
    at = DAY * n
    return [
        *stay(at, at + 120, every=every),
        *drive(at + 120, at + 140, 0, 6000, every=every),
        *stay(at + 140, at + 500, 6000, every=every),
        *drive(at + 500, at + 510, 6000, 3000, every=every),
        *stay(at + 510, at + 600, 3000, every=every),
        *drive(at + 600, at + 610, 3000, 0, every=every),
        *stay(at + 610, at + DAY, every=every),
    ]


def check_ins(minutes):
    return [event(m, m // 60 % 3 * 900, place="abc"[m // 60 % 3]) for m in minutes]


def learned(events):
    engine = Engine(Settings("markov"), Crowd())
    return engine, run(events, engine)


def assert_as_if_in_order(events, in_order):
    (engine, result), (expected, clean) = learned(events), learned(in_order)
    assert stays_in(engine) == stays_in(expected)
    counts = (r.output.crowd_counts.totals for r in (result, clean))
    ours, theirs = ({key: n for key, n in totals.items() if n} for totals in counts)
    assert ours == theirs
    assert engine.users.histories["u"].chain.rows.tolist() == (
        expected.users.histories["u"].chain.rows.tolist()
    )
    return result


ORDERS = {
    "oldest first": list,
    "newest first": lambda events: events[::-1],
    "shuffled": lambda events: random.Random(0).sample(events, len(events)),
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("start", "end"), [(10, 130), (40, 110), (60, 80), (22, 30)])
def test_a_backlog_in_any_order_ends_up_in_the_history(order, start, end):
    events = day() + day(1)
    backlog = ORDERS[order](events[start:end])
    result = assert_as_if_in_order(
        [*events[:start], events[end], *backlog, *events[end + 1 :]], events
    )
    assert not result.reasons
    times = [forecast["time"] for forecast in result.forecasts]
    assert times == sorted(times)


def test_a_backlog_that_is_uploaded_between_live_fixes_is_used_whole():
    events = day(every=1) + stay(DAY, DAY + 700)
    backlog, live = events[:700][::-1], events[700:]
    mixed = [each for pair in zip(live, backlog, strict=False) for each in pair]
    assert_as_if_in_order(mixed + live[700:], events)


@pytest.mark.parametrize("late_by", [1, 4, 60])
@pytest.mark.parametrize("at", [3, 30])
def test_a_check_in_that_lags_behind_the_fixes_parts_a_stay_as_it_would_have(at, late_by):
    fixes = stay(0, 120) + drive(120, 130, 0, 4000)
    engine, _ = learned(
        [*fixes[: at + late_by + 1], event(at, place="a"), *fixes[at + late_by + 1 :]]
    )
    assert stays_in(engine) == [(0, 0, at)] * (at > 10) + [(0, at, None), (0, at, 120)]


def test_late_fixes_do_not_cut_a_stay_that_an_event_gave():
    known = event(19, until=START_S + 59 * 60)
    engine, _ = learned([event(43, 2000), known, event(55, 2000), event(39, 667), event(70, 2000)])
    assert stays_in(engine) == [(0, 19, 59), (2, 43, None)]


def test_a_stay_that_late_fixes_reopen_departs_again_under_another_id():
    live = [*stay(0, 60), event(61, 400), event(64, 400), *stay(200, 230)]
    _, result = learned([*live, *stay(65, 200), *stay(230, 240), *drive(240, 250, 0, 4000)])
    departures = [f["id"] for f in result.forecasts if f["id"].startswith(result.visits[0]["id"])][
        1:
    ]
    assert len(set(departures)) == len(departures) == 2


def test_a_late_check_in_during_a_presumed_stay_leaves_the_visits_in_order():
    engine, _ = learned([event(0), event(2)])
    engine.process(timers.told(engine.users, (START_S + 3600) * 1000))
    run([event(1, place="a"), *stay(60, 80), *drive(80, 90, 0, 4000)], engine)
    assert stays_in(engine) == [(0, 1, None), (0, 1, 80)]


def test_amending_a_return_to_a_dropped_place_leaves_its_visitor_counted():
    far = [event(i, i % 50 * 300, i // 50 * 300, place=f"p{i}") for i in range(500)]
    back = [far[0] | {"time": START_S + 60 * minute} for minute in (600, 620, 610, 630)]
    _, result = learned(far + back)
    key = place_key("p0", round(far[0]["lat"], 6), round(far[0]["lon"], 6))
    assert result.output.corrections and result.output.crowd_counts.totals[VISITORS, key, 0] == 1


def test_a_backlog_shows_in_the_stays_before_another_event_comes():
    events = day()[:130]
    engine, _ = learned([*events[:10], events[-1], *events[10:-1]])
    assert [km for km, _, _ in stays_in(engine)] == [0, 6, 3, 0]


@pytest.mark.parametrize("events", [day() + day(1) + day(2), check_ins(range(0, 6000, 60))])
def test_history_that_is_imported_after_going_live_comes_before_it(events):
    n = len(events) * 2 // 3
    result = assert_as_if_in_order([*events[n:-3], *events[:n], *events[-3:]], events)
    assert not result.reasons
    assert "found" in {correction.kind for correction in result.output.corrections}


def by_distance(events):
    """What a device that is silent at rest sends of some events."""
    return [b for a, b in pairwise([event(-1, 999), *events]) if a["lon"] != b["lon"]]


def test_an_import_just_after_the_first_live_fix_keeps_the_night_between_them():
    old, new = by_distance(day(every=1))[1:], by_distance(day(1, every=1))[1:]
    engine, _ = learned([new[0], *old, *new[1:]])
    assert stays_in(engine) == stays_in(learned(old + new)[0])
    assert [round(km) for km, _, _ in stays_in(engine)] == [6, 3, 0, 6, 3]


@pytest.mark.parametrize("in_order", [False, True])
def test_a_tablet_at_home_beside_a_phone_that_is_silent_at_rest_is_warned_of(in_order):
    phone, tablet = by_distance(day(every=1) + day(1, every=1)), stay(0.5, 2 * DAY, every=30)
    events = phone + tablet + stay(2 * DAY, 2 * DAY + 3)
    engine, result = learned(sorted(events, key=lambda e: e["time"]) if in_order else events)
    assert result.output.summary.shared_ids == ["u"]
    assert in_order or [round(km) for km, _, _ in stays_in(engine)].count(6) == 2


def test_a_lone_live_check_in_outlasts_an_import_that_looks_like_the_true_clock():
    events = check_ins(range(0, 30 * DAY, 600))
    assert_as_if_in_order([events[-2], *events[:-2], events[-1]], events)


def test_a_second_sender_fills_in_what_the_first_missed():
    events = day(every=20)
    engine, result = learned([*events[:-2:4], *(e for i, e in enumerate(events) if i % 4)])
    assert [km for km, _, _ in stays_in(engine)] == [0, 6, 3, 0] and not result.reasons


def test_one_queued_event_after_a_long_absence_erases_nothing():
    before, since = check_ins([0]), check_ins(range(90 * DAY, 90 * DAY + 180, 60))
    queued = check_ins([60])
    assert_as_if_in_order(before + since[:2] + queued + since[2:], before + queued + since)


def test_events_that_are_sent_again_change_nothing():
    events = check_ins([0, 60, 90 * DAY, 90 * DAY + 60])
    result = assert_as_if_in_order(events[:3] + events[:3] * 3 + events[3:], events)
    assert result.reasons == ["duplicate"] * 9 and not result.output.corrections


@pytest.mark.parametrize("ahead_min", [61, DAY + 1, 6 * DAY + 1, 30 * DAY, 700 * DAY])
@pytest.mark.parametrize("at", [0, 12, 26, 60, 200])
def test_one_fix_from_a_clock_that_is_ahead_locks_nobody_out(ahead_min, at):
    events = day() + day(1)
    wrong = events[at] | {"time": events[at]["time"] + 60 * ahead_min}
    engine, result = learned([*events[: at + 1], wrong, *events[at + 1 :]])
    assert [km for km, _, _ in stays_in(engine)] == [0, 6, 3, 0, 6, 3, 0]
    assert result.forecasts[-1]["at"]["since"] == run(events).forecasts[-1]["at"]["since"]


def test_several_fixes_from_a_clock_that_is_days_ahead_cost_no_arrival():
    events = day() + day(1)
    wrong = [each | {"time": each["time"] + 3 * 86_400} for each in events[60:63]]
    _, result = learned([*events[:60], *wrong, *events[63:]])
    assert [visit["id"] for visit in result.visits] == [v["id"] for v in run(events).visits]


@pytest.mark.parametrize("wrong", [1, 4])
def test_check_ins_from_a_clock_years_ahead_are_retracted(wrong):
    events = check_ins(range(0, 1200, 60))
    ahead = [event(400 * DAY + i, 9000, place=f"x{i}") for i in range(wrong)]
    result = assert_as_if_in_order(
        [*events[:2], *events[3:5], *ahead, events[2], *events[5:]], events
    )
    retracted = [c.place for c in result.output.corrections if c.kind == "retracted"]
    assert retracted == [each["place"] for each in ahead]
    assert result.forecasts[-1] == run(events, model="markov").forecasts[-1]


def test_a_lasting_week_rollover_changes_no_forecast():
    rolled = [each | {"time": each["time"] - WEEKS_1024_S} for each in day(1)]
    assert run(day() + rolled).forecasts == run(day() + day(1)).forecasts


def test_a_receiver_that_had_rolled_over_before_its_first_fix_is_told_by_the_time_of_receipt():
    now_s = decode_objects([event(0)]).events.columns.received_ms[0] // 1000
    rolled = event(0, place="a") | {"time": int(now_s - WEEKS_1024_S)}
    (visit,) = Engine(Settings("markov")).process(decode_objects([rolled]).events).visits
    assert visit.since.timestamp() == now_s


def test_what_is_older_than_the_history_remembers_is_too_old():
    _, result = learned(check_ins([*range(60, 60 * (KEPT_VISITS + 100), 60), 30]))
    assert result.reasons == ["too_old"]


def test_gaps_and_held_events_are_bounded():
    sparse = [event(60 * hour, hour % 2 * 3000) for hour in range(300)]
    engine, result = learned([*sparse, *stay(0.5, 60, every=60), *stay(17_881, 17_939, every=0.01)])
    history = engine.users.histories["u"]
    assert result.reasons[0] == "too_old"
    assert len(history.late.gaps) <= late.MAX_GAPS and len(history.late.held) < late.MAX_HELD


@settings(max_examples=150)
@given(events=STREAMS)
def test_the_corrections_and_the_crowd_agree_with_the_history(events):
    users = sorted({each["user"] for each in events})
    end = [event(0, user=user, place="end") | {"time": START_S + 10**7} for user in users]
    (engine, result), ledger = learned(events + end), Ledger()
    ledger.follow(result.output.news)
    counts = result.output.crowd_counts
    for user in users:
        history = engine.users.histories[user]
        assert (
            codec.encode_history(codec.decode_history(data := codec.encode_history(history)))
            == data
        )
        stays = engine.stays(user, history)
        told = [each for each in ledger.final(lambda _: {}.get) if each.user == user]
        assert {(s.since, s.place, s.until) for s in told} == {
            (s.since, s.place, s.until) for s in stays
        }
        assert all(a.since <= b.since for a, b in pairwise(stays))
        counts.add(negated_counts(history))
    assert not any(counts.totals.values())
    # A visit that is retracted and then found after all is announced under the id that it had.
    corrections = result.output.corrections
    retracted = tuple(each.visit_id for each in corrections if each.kind == "retracted")
    ids = [f.id for f in result.output.forecasts if not f.id.startswith(retracted)]
    ids += [correction.id for correction in corrections]
    assert len(set(ids)) == len(ids)
