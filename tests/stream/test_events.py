"""From bytes to events."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roamcast.stream.messages.decoding import decode
from roamcast.stream.messages.events import UNREADABLE, parse_time

FIX = b'{"user": "u", "time": 1714543200, "lat": 45.7, "lon": 4.8}'


def decoded(*values):
    return decode(values, np.arange(len(values)))


@pytest.mark.parametrize(
    "time",
    [
        "2024-05-01T06:00:00.250Z",
        "2024-05-01T08:00:00.25+02:00",
        "2024-05-01T08:00:00.250+0200",
        "2024-05-01 06:00:00.250",
        1714543200.25,
        1714543200250,
        "1714543200250",
        " 1714543200.25 ",
    ],
)
def test_spellings_of_one_time(time):
    assert parse_time(time)[0] == 1714543200250


@pytest.mark.parametrize(
    "time",
    [
        "",
        "01/05/2024",
        -5,
        0,
        1e18,
        202405010800,
        "20240501080000",
        math.inf,
        "1970-01-01T00:00:00Z",
    ],
)
def test_what_is_not_a_time(time):
    assert parse_time(time)[0] == UNREADABLE


def test_numbers_may_be_quoted_ids_may_be_numbers_and_other_fields_are_ignored():
    events = decoded(
        b'{"user": 7, "time": 1714543200, "lat": "45.7", "lon": 4, "place": 12, "speed": [1]}',
        b'{"user": "007", "time": 1714543200, "lat": 1, "lon": 4, "place": "", "accuracy_m": null}',
    ).events
    assert list(events.users) == ["7", "007"]
    assert events.columns.lat.tolist() == [45.7, 1]
    assert events.place.tolist() == ["12", None]


def test_an_array_past_the_limit_is_one_rejection():
    (unusable,) = decoded(b"[" + b"1," * 20_000 + b"1]").unusable
    assert (unusable.reason.name, unusable.detail[:13]) == ("TOO_LARGE", "20,001 events")


def test_a_bad_element_costs_an_array_only_that_element():
    result = decoded(None, b"[" + FIX + b', {"user": "u"}, ' + FIX + b"]", FIX)
    assert (result.records, result.sources) == ([1, 1, 2], [FIX] * 3)
    assert result.events.columns.received_ms.tolist() == [1, 1, 2]
    assert [(u.data, u.reason.name) for u in result.unusable] == [(b'{"user": "u"}', "BAD_FIELD")]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"", "NOT_JSON"),
        (b"\xff\xfe", "NOT_JSON"),
        (FIX[:-1], "NOT_JSON"),
        (FIX.replace(b'"u"', b'"\xff"'), "NOT_JSON"),
        (b"12", "BAD_FIELD"),
        (FIX.replace(b'"u"', b'""'), "BAD_FIELD"),
        (FIX.replace(b'"u"', b'"%s"' % (b"x" * 129)), "BAD_FIELD"),
        (FIX.replace(b'"u"', b"1" * 200), "BAD_FIELD"),
        (FIX.replace(b"45.7", b"null"), "BAD_FIELD"),
        (FIX.replace(b"}", b', "utc_offset_min": 1e9}'), "BAD_FIELD"),
        (FIX + b" " * 1_000_000, "TOO_LARGE"),
    ],
    ids=range(11),
)
def test_what_is_not_an_event(value, reason):
    result = decoded(value, FIX)
    assert [unusable.reason.name for unusable in result.unusable] == [reason]
    assert result.records == [1]


@given(st.integers(0, len(FIX)), st.integers(0, 6), st.binary(max_size=6))
def test_damage_never_raises(at, length, noise):
    result = decoded(FIX[:at] + noise + FIX[at + length :])
    assert len(result.events) + len(result.unusable) == 1
