"""One bad event never poisons a user, live or in a replay, and no input breaks a decoder."""

import numpy as np
import orjson
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.state import codec
from roamcast.state.checksum import CorruptState
from roamcast.state.hgarn import HgarnUserState, decode_user_state, encode_user_state
from roamcast.state.users import Users
from roamcast.stream.engine.core import Engine
from roamcast.stream.messages import decoding as limits
from roamcast.stream.messages.decoding import decode
from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.events import MAX_ID_LENGTH
from roamcast.stream.worker import outbox
from roamcast.traces import hints, table
from tests.support.helpers import NOW_MS, START_S, drive, event, run, stay

DAY_S = 86_400
DAY = [
    *stay(0, 24, every=2),
    *drive(24, 30, 0, 3000, every=2),
    event(30, 3000),
    *drive(600, 606, 3200, 0, every=2),  # after a night's silence
    *stay(606, 630, every=2),
]
CHECK_INS = [event(300 * i, i % 3 * 900, place="abc"[i % 3]) for i in range(12)]
FAULTS = {
    "beyond the present": lambda e: {"time": e["time"] + 9000 * DAY_S},
    "flipped latitude": lambda e: {"lat": -e["lat"]},
    "flipped longitude": lambda e: {"lon": -e["lon"]},
    "not a number": lambda e: {"lat": "NaN"},
    "huge id": lambda e: {"user": "u" * 100_000},
}


def live(events, model):
    values = [orjson.dumps(e, default=float) for e in events]
    decoded = decode(values, np.full(len(values), NOW_MS))
    return Engine(Settings(model)).process(decoded.events).forecasts


def replayed(events, model):
    rows = table.normalise(pl.DataFrame(events, strict=False))
    rows = table.in_time_order(rows.filter(table.faults(rows).is_null()))
    return [f for output in run_engine(Engine(Settings(model)), rows) for f in output.forecasts]


@pytest.mark.parametrize("way", [live, replayed])
@pytest.mark.parametrize("fault", FAULTS)
def test_one_bad_fix_anywhere_changes_no_forecast(way, fault):
    alone = way(DAY, "adaptive")
    assert len(alone) == 5
    for i, sound in enumerate(DAY):
        bad = sound | {"time": sound["time"] - 1}
        assert way([*DAY[:i], bad | FAULTS[fault](bad), *DAY[i:]], "adaptive") == alone, i


@pytest.mark.parametrize("way", [live, replayed])
def test_a_second_device_far_away_never_takes_over(way):
    ours = [*stay(0, 30), *drive(30, 36, 0, 3000), *stay(36, 60, 3000)]
    theirs = stay(1.1, 59, every=0.25, origin=(40.64, -73.78))
    both = sorted(ours + theirs, key=lambda e: e["time"])
    assert way(both, "adaptive") == way(ours, "adaptive") != []


@pytest.mark.parametrize(("east_m", "doubted_min"), [(20_000, 30), (3e6, 120)])
def test_a_device_that_was_replaced_far_away_is_followed_from_its_first_fix(east_m, doubted_min):
    result = run(stay(0, 30) + stay(30, 180, east_m))
    assert [visit["since"][11:16] for visit in result.visits] == ["06:00", "06:30"]
    assert result.reasons == ["too_fast"] * doubted_min


def nested(depth):
    return orjson.dumps(event(0))[:-1] + b',"x":' + b"[" * depth + b"]" * depth + b"}"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (nested(limits.MAX_DEPTH - 1), None),
        (orjson.dumps(event(0, note='"[' * 500)), None),
        (nested(limits.MAX_DEPTH), "TOO_DEEP"),
        (b"[" + nested(limits.MAX_DEPTH) + b"]", "TOO_DEEP"),
        (nested(400_000), "TOO_DEEP"),
        (b"[" * 900_000, "TOO_DEEP"),
        (b"[" + b"0," * limits.MAX_RECORD_EVENTS + b"0]", "TOO_LARGE"),
        (b" " * limits.MAX_RECORD_BYTES + b"0", "TOO_LARGE"),
        (orjson.dumps(event(0, user="u" * (MAX_ID_LENGTH + 1))), "BAD_FIELD"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_input_past_a_limit_is_refused_by_name(value, reason):
    unusable = decode([value], np.array([NOW_MS])).unusable
    assert [u.reason.name for u in unusable] == ([reason] if reason else [])


_ODD = st.one_of(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers(-(2**63), 2**64 - 1)
    | st.text(max_size=9),
    st.sampled_from(["nan", "-inf", "1e999", "9999-12-31T23:59:59-23:59", "0001-01-01", 90, -180]),
    st.sampled_from([[], {}, 1, 2**31, START_S, 5e-324]),
)
_FIELDS = st.sampled_from([*hints.REQUIRED, *hints.OPTIONAL])
_EVENTS = st.builds(
    lambda e, odd: orjson.dumps(e | odd, default=float),
    st.sampled_from(DAY + CHECK_INS),
    st.dictionaries(_FIELDS, _ODD, max_size=2),
)


@st.composite
def mutated(draw, whole):
    data = draw(whole)
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.integers(0, 9)) :]


@settings(max_examples=300)
@given(st.lists(_EVENTS | mutated(_EVENTS) | st.binary(max_size=20), max_size=25))
def test_every_record_is_an_event_or_a_rejection(values):
    decoded = decode(values, np.full(len(values), NOW_MS))
    arrays = {i for i, value in enumerate(values) if value.strip() == b"[]"}
    assert {*decoded.records, *(u.record for u in decoded.unusable), *arrays} == {
        *range(len(values))
    }
    for forecast in Engine(Settings()).process(decoded.events).forecasts:
        assert 0 < orjson.loads(encode(forecast))["p_explore"] <= 1


@pytest.fixture(scope="module")
def stored():
    engine = Engine(Settings(), Crowd())
    added, users = run(CHECK_INS, engine).output.crowd_counts, engine.users
    slots, ones = users.find(["u"]), np.ones((4, 4))
    return [
        (codec.encode_history(users.histories["u"]), codec.decode_history),
        (codec.encode_trackers(users, slots), lambda data: codec.decode_trackers(Users(), data)),
        (
            codec.encode_each_tracker(users, slots)["u"],
            lambda data: codec.decode_each_tracker(Users(), {"u": data}),
        ),
        (codec.encode_counts(added), codec.decode_counts),
        (codec.encode_model_states(engine.models[0].dump()), codec.decode_model_states),
        (encode_user_state(HgarnUserState("model", ones, ones)), decode_user_state),
        (outbox.encode([outbox.OutgoingRecord("visits", b"u", b"{}")]), outbox.decode),
    ]


@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_value_is_never_read(stored, data):
    whole, read = stored[data.draw(st.integers(0, len(stored) - 1))]
    read(whole)
    if (damaged := data.draw(mutated(st.just(whole)))) not in (whole, b""):
        with pytest.raises(CorruptState):
            read(damaged)
