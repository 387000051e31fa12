"""Decoders of format 1, which releases 0.1.0 and 0.2.0 wrote. This file must never change.

It imports nothing of roamcast's, so that no change to the live types can alter what it reads.
Each decoder takes a value without its checksum.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np

type Rows = np.ndarray[Any, Any]

_PLACE = np.dtype(
    [
        ("key", "<i8"),
        ("lat", "<f8"),
        ("lon", "<f8"),
        ("category", "<i4"),
        ("visits", "<u4"),
        ("last", "<u4"),
    ]
)
_TRANSITION = np.dtype([("origin", "<u2"), ("target", "<u2"), ("count", "<u4"), ("last", "<u4")])
_VISIT = np.dtype(
    [
        ("key", "<i8"),
        ("since_ms", "<i8"),
        ("unknown_s", "<i4"),
        ("stay_s", "<i4"),
        ("category", "<i4"),
        ("place", "<i2"),
        ("utc_offset_min", "<i2"),
        ("explored", "?"),
    ]
)
_CLUSTER = np.dtype(
    [("lat", "<f8"), ("lon", "<f8"), ("since_ms", "<i8"), ("weight", "<f4"), ("shrink", "<f4")]
)
_TRACKER = np.dtype(
    [
        ("time_ms", "<i8"),
        ("lat", "<f8"),
        ("lon", "<f8"),
        ("here", _CLUSTER),
        ("away", _CLUSTER),
        ("inside_ms", "<i8"),
        ("outside_ms", "<i8"),
        ("heard_s", "<u4"),
        ("events", "<u4"),
        ("cadence_ms", "<i4"),
        ("outside", "u1"),
        ("staying", "?"),
        ("doubts", "u1"),
        ("probation", "u1"),
    ]
)
PROBATION_EVENTS = 5  # A tracker's `probation` counts down from this after a leap in time.

type _Moments = tuple[float, float, float]
# The times of the event, the departure, the start and the end; position, place, category, offset.
type _Step = tuple[int, int, int, int, float, float, str | None, str | None, int | None]
type _CrowdPlace = tuple[str, float, float, int]  # The id, the position and the category.
# The topic, the key, the value, the partition, the time of receipt and the headers.
type _Record = tuple[str, bytes | None, bytes, int | None, int | None, list[tuple[str, bytes]]]


class History(NamedTuple):
    """A user's history. Its three tables are bytes when stored, and arrays once decoded."""

    names: list[str]
    places: Any
    chain: Any
    visits: Any
    dropped: bytes
    n_visits: int
    n_explorations: int
    stmp: tuple[bool, int, _Moments, _Moments]
    ieip: tuple[int, _Moments]
    expected: tuple[bool, str] | None
    pending: list[_Step]


def _decoder(layout: Any) -> Any:
    return msgspec.msgpack.Decoder(layout).decode


_history = _decoder(History)
_journal_entry = _decoder(tuple[list[str], bytes, bytes])

# A digest of the features' names, each network's floats, and the regression's weights by name.
decode_weights = _decoder(tuple[int, list[bytes], dict[str, float]])
decode_crowd_place = _decoder(_CrowdPlace)
# Places by key; totals by kind and two numbers; and latest times by place and lane.
decode_crowd_counts = _decoder(
    tuple[dict[int, _CrowdPlace], dict[tuple[int, int, int], int], dict[tuple[int, int], int]]
)
decode_outbox = _decoder(list[_Record])
# The model's id, the LSTMs' floats, the window, the visits answered, and the places known.
decode_hgarn_user_state = _decoder(
    tuple[
        str,
        bytes,
        bytes,
        list[tuple[int, int]],
        list[int],
        dict[int, tuple[int, tuple[str, float, float]]],
    ]
)


def decode_history(data: bytes) -> History:
    """Decode a user's history."""
    stored: History = _history(data)
    return stored._replace(
        places=np.frombuffer(stored.places, _PLACE),
        chain=np.frombuffer(stored.chain, _TRANSITION),
        visits=np.frombuffer(stored.visits, _VISIT),
    )


def decode_trackers(data: bytes) -> Rows:
    """Decode a user's tracker, followed by the one from before a leap in time if it is kept."""
    return np.frombuffer(data, _TRACKER)


def decode_journal_entry(data: bytes) -> tuple[list[str], Rows, Rows]:
    """Decode some users' names, their trackers, and the earlier trackers of those on probation."""
    names, now, before = _journal_entry(data)
    return names, decode_trackers(now), decode_trackers(before)
