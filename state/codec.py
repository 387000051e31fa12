"""Encoding and decoding stored values in the current format.

A value is a MessagePack array, in which a table is its packed little-endian rows, followed by a
checksum. The order of the fields below and the dtypes that they name *are* the format. Changing
either takes a migration: docs/architecture.md has the recipe.
"""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from roamcast.models.crowd.counts import ARRIVALS, VISITORS, CountKey, CrowdCounts, CrowdPlace
from roamcast.models.history.bloom import BloomFilter
from roamcast.models.history.history import OWN_PLACE, VISIT, History, ModelState, Step
from roamcast.models.history.purpose import Ieip, Moments, Stmp, moments_of, variance_from
from roamcast.models.history.transitions import TRANSITION
from roamcast.models.tables import Array, Table
from roamcast.models.tracking.loop import BEFORE_LEAP, NOW
from roamcast.models.tracking.stays import TRACKER
from roamcast.state.checksum import CorruptState, add_crc
from roamcast.state.migrations import read_value
from roamcast.state.users import Users

_COUNT_KEY = struct.Struct("<Bqq")
_LANE = struct.Struct("<qB")
_pack = msgspec.msgpack.Encoder().encode


class _History(msgspec.Struct, array_like=True, gc=False):
    names: list[str]
    places: bytearray
    chain: bytearray
    visits: bytearray
    dropped: bytearray
    n_visits: int
    n_explorations: int
    stmp: tuple[bool, int, Moments, Moments]
    ieip: tuple[int, Moments]
    expected: tuple[bool, str] | None
    pending: list[Step]
    model_states: dict[str, ModelState]


_decode_history = msgspec.msgpack.Decoder(_History).decode
_decode_trackers = msgspec.msgpack.Decoder(tuple[list[str], bytes, bytes]).decode
_decode_crowd_place = msgspec.msgpack.Decoder(CrowdPlace).decode
_decode_counts = msgspec.msgpack.Decoder(
    tuple[dict[int, CrowdPlace], dict[CountKey, int], dict[tuple[int, int], int]]
).decode
_decode_model_states = msgspec.msgpack.Decoder(dict[str, ModelState]).decode


def encode_history(history: History) -> bytes:
    stmp, ieip = history.stmp, history.ieip
    return _encode(
        _History(
            history.names,
            _packed(history.places.rows),
            _packed(history.chain.rows),
            _packed(history.visits.rows),
            history.dropped.bits,
            history.n_visits,
            history.n_explorations,
            (stmp.exploring, stmp.run, moments_of(stmp.explore_runs), moments_of(stmp.return_runs)),
            (ieip.explored_ms, moments_of(ieip.intervals_s)),
            history.expected,
            history.pending,
            history.model_states,
        )
    )


def decode_history(data: bytes) -> History:
    stored = _decode_history(read_value("history", data))
    exploring, run, explore_runs, return_runs = stored.stmp
    explored_ms, intervals_s = stored.ieip
    return History(
        stored.names,
        Table(np.frombuffer(stored.places, OWN_PLACE)),
        Table(np.frombuffer(stored.chain, TRANSITION)),
        Table(np.frombuffer(stored.visits, VISIT)),
        BloomFilter(stored.dropped),
        stored.n_visits,
        stored.n_explorations,
        Stmp(exploring, run, variance_from(explore_runs), variance_from(return_runs)),
        Ieip(explored_ms, variance_from(intervals_s)),
        stored.expected,
        stored.pending,
        stored.model_states,
    )


def encode_trackers(users: Users, slots: Array) -> bytes:
    """Any number of trackers as one value. Few have a leap on probation, to be stored with them."""
    trackers = users.trackers.rows
    on_probation = slots[trackers["probation"][slots, NOW] > 0]
    rows = trackers.view(np.uint8).reshape(len(trackers), 2, TRACKER.itemsize)
    names = list(map(users.names.__getitem__, slots.tolist()))
    return _encode((names, rows[slots, NOW].tobytes(), rows[on_probation, BEFORE_LEAP].tobytes()))


def decode_trackers(users: Users, data: bytes) -> Array:
    """Put trackers back, and return their slots."""
    names, now, before = _decode_trackers(read_value("journal entry", data))
    return _restore(users, names, now, before)


def encode_each_tracker(users: Users, slots: Array) -> dict[str, bytes]:
    """Trackers as a value each, so that one can be read without the others."""
    trackers = users.trackers.rows
    packed, size = trackers.take(slots, axis=0).tobytes(), TRACKER.itemsize
    starts = np.arange(len(slots)) * 2 * size
    ends = starts + size * (1 + (trackers["probation"][slots, NOW] > 0))
    spans = zip(slots.tolist(), starts.tolist(), ends.tolist(), strict=True)
    return {users.names[slot]: add_crc(packed[start:end]) for slot, start, end in spans}


def decode_each_tracker(users: Users, stored: Mapping[str, bytes]) -> None:
    values = [read_value("trackers", value) for value in stored.values()]
    now = b"".join(data[: TRACKER.itemsize] for data in values)
    before = b"".join(data[TRACKER.itemsize :] for data in values)
    _restore(users, list(stored), now, before)


def encode_counts(added: CrowdCounts) -> bytes:
    return _encode((added.places, added.totals, added.latest_ms))


def decode_counts(data: bytes) -> CrowdCounts:
    return CrowdCounts(*_decode_counts(read_value("crowd counts", data)))


def encode_count_key(count_key: CountKey) -> bytes:
    return _COUNT_KEY.pack(*count_key)


def decode_count_key(field: bytes) -> CountKey:
    if len(field) != _COUNT_KEY.size:
        raise CorruptState
    return _COUNT_KEY.unpack(field)


def encode_crowd_place(landmark: CrowdPlace) -> bytes:
    return _encode(landmark)


def decode_crowd_place(data: bytes) -> CrowdPlace:
    return _decode_crowd_place(read_value("crowd place", data))


def count_fields(added: CrowdCounts) -> list[dict[bytes, Any]]:
    """A tally as the fields of four tables: landmarks, visitors, other counts and latest times.

    A landmark has the field of its count of visitors, and goes when that reaches 0.
    """
    visitors: dict[bytes, int] = {}
    others: dict[bytes, int] = {}
    for count_key, n in added.totals.items():
        (visitors if count_key[0] >= VISITORS else others)[encode_count_key(count_key)] = n
    landmarks = {_place_field(key): _encode(mark) for key, mark in added.places.items()}
    return [landmarks, visitors, others, {_LANE.pack(*at): t for at, t in added.latest_ms.items()}]


def counts_from_fields(
    counts: Iterable[tuple[bytes, float]],
    latest_ms: Iterable[tuple[bytes, float]],
    landmarks: Callable[[list[bytes]], Mapping[bytes, bytes]],
) -> CrowdCounts:
    """`landmarks` is asked for those that the counts speak of."""
    try:
        added = CrowdCounts(
            totals={_COUNT_KEY.unpack(count_key): int(n) for count_key, n in counts},
            latest_ms={_LANE.unpack(lane): int(time_ms) for lane, time_ms in latest_ms},
        )
    except struct.error:
        raise CorruptState from None
    keys = {_place_field(key): key for kind, key, _ in added.totals if kind in (ARRIVALS, VISITORS)}
    for field, data in landmarks(list(keys)).items():
        added.places[keys[field]] = decode_crowd_place(data)
    return added


def _place_field(key: int) -> bytes:
    return encode_count_key((VISITORS, key, 0))


def encode_model_states(states: Mapping[str, ModelState]) -> bytes:
    """Encode what the models have learned across users. The bytes of each are its own affair."""
    return _encode(states)


def decode_model_states(data: bytes | None) -> dict[str, ModelState]:
    """Decode the models' states by name. A store that has none gives None, which means none."""
    return _decode_model_states(read_value("model states", data)) if data else {}


def _encode(value: object) -> bytes:
    return add_crc(_pack(value))


def _restore(users: Users, names: Sequence[str], now: bytes, before: bytes) -> Array:
    slots = users.admit(names)
    rows = np.frombuffer(now, TRACKER)
    users.trackers.rows[slots, NOW] = rows
    users.trackers.rows[slots[rows["probation"] > 0], BEFORE_LEAP] = np.frombuffer(before, TRACKER)
    return slots


def _packed(rows: Array) -> Any:
    return rows.view(np.uint8).data
