"""Encoding and decoding stored values in the current format.

A value is a MessagePack array followed by a checksum. A table inside it is stored as its packed
little-endian rows. The order of the fields below and the dtypes that they name *are* the format.
Changing either takes a migration, for which docs/architecture.md has the steps.
"""

import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set
from compression import zstd
from itertools import compress
from typing import Any

import msgspec
import numpy as np

from roamcast.models.crowd.counts import OF_USERS, VISITORS, CountKey, CrowdCounts, CrowdPlace
from roamcast.models.history.arrival import Step
from roamcast.models.history.dropped import DroppedPlaces
from roamcast.models.history.history import (
    OWN_PLACE,
    VISIT,
    Expectation,
    History,
    ModelState,
    Outcome,
)
from roamcast.models.history.labels import Labels
from roamcast.models.history.late import GAP, Device, HeldEvent, LateEvents, Point
from roamcast.models.history.purpose import Ieip, Spread, Stmp
from roamcast.models.history.route import ROUTE_POINT, Route
from roamcast.models.history.transitions import TRANSITION
from roamcast.models.tables import Array, Table
from roamcast.models.tracking.tracker import TRACKER
from roamcast.state.checksum import CorruptState, add_crc
from roamcast.state.migrations import read_value
from roamcast.state.users import Users

# Only a history with every table full is this large. Compressing it keeps a user under 64 kB.
COMPRESSED_FROM_BYTES = 63_000
_COUNT_KEY = struct.Struct("<Bqq")
# The crowd keeps several latest visit times for a place, each in a numbered lane. This packs the
# key of the place and the number of the lane.
_LANE = struct.Struct("<qB")
_pack = msgspec.msgpack.Encoder().encode


class _History(msgspec.Struct, array_like=True, gc=False):
    """The stored layout of a `History`."""

    names: list[str]
    places: bytearray
    chain: bytearray
    visits: bytearray
    dropped: list[bytes]
    n_visits: int
    n_explorations: int
    stmp: tuple[bool, int, Spread, Spread]
    ieip: tuple[int, Spread]
    expected: Expectation | None
    presumed: Step | None
    expected_if_presumed: Expectation | None
    departed_ms: int
    is_resumed: bool
    late: tuple[bytearray, int, list[HeldEvent], Device, int, Point, list[HeldEvent]]
    revision: int
    route: bytearray
    enroute: bytes
    model_states: dict[str, ModelState]
    seen_ms: int
    labels: tuple[dict[str, str], str, str]
    areas_checksum: int
    outcomes: tuple[Outcome, ...]


_decode_history = msgspec.msgpack.Decoder(_History | bytes).decode
_decode_trackers = msgspec.msgpack.Decoder(tuple[list[str], bytes]).decode
_decode_crowd_place = msgspec.msgpack.Decoder(CrowdPlace).decode
_decode_counts = msgspec.msgpack.Decoder(
    tuple[dict[CountKey, int], dict[tuple[int, int], int]]
).decode
_decode_model_states = msgspec.msgpack.Decoder(dict[str, ModelState]).decode


def encode_history(history: History) -> bytes:
    """Encode a user's history as one stored value."""
    stmp, ieip, late, labels = history.stmp, history.ieip, history.late, history.labels
    held = list(late.held.values())
    data = _pack(
        _History(
            history.names,
            _packed(history.places.rows),
            _packed(history.chain.rows),
            _packed(history.visits.rows),
            _encode_dropped(history.dropped),
            history.n_visits,
            history.n_explorations,
            (stmp.exploring, stmp.run, stmp.explore_runs, stmp.return_runs),
            (ieip.explored_ms, ieip.intervals_s),
            history.expected,
            history.presumed,
            history.expected_if_presumed,
            history.departed_ms,
            history.is_resumed,
            (
                _packed(late.gaps.rows),
                late.forgotten_ms,
                held,
                late.device,
                late.covered_ms,
                late.first,
                late.ahead,
            ),
            history.revision,
            _packed(history.route.rows),
            history.enroute,
            history.model_states,
            history.seen_ms,
            (dict(labels.given), labels.home, labels.work),
            history.areas_checksum,
            history.outcomes,
        )
    )
    return add_crc(data) if len(data) < COMPRESSED_FROM_BYTES else _encode(zlib.compress(data, 1))


def decode_history(data: bytes) -> History:
    """Decode a stored history, migrating it first if it is in an older format."""
    stored = _decode_history(read_value("history", data))
    if isinstance(stored, bytes):
        stored = msgspec.msgpack.decode(zlib.decompress(stored), type=_History)
    gaps, forgotten_ms, held = stored.late[:3]
    late = LateEvents(Table(np.frombuffer(gaps, GAP)), forgotten_ms, {}, *stored.late[3:])
    for event in held:
        late.hold(event)
    return History(
        stored.names,
        Table(np.frombuffer(stored.places, OWN_PLACE)),
        Table(np.frombuffer(stored.chain, TRANSITION)),
        Table(np.frombuffer(stored.visits, VISIT)),
        _decode_dropped(stored.dropped),
        stored.n_visits,
        stored.n_explorations,
        Stmp(*stored.stmp),
        Ieip(*stored.ieip),
        stored.expected,
        stored.presumed,
        stored.expected_if_presumed,
        stored.departed_ms,
        stored.is_resumed,
        late,
        stored.revision,
        Route(np.frombuffer(stored.route, ROUTE_POINT)),
        stored.enroute,
        stored.model_states,
        stored.seen_ms,
        Labels(*stored.labels),
        stored.areas_checksum,
        stored.outcomes,
    )


def _encode_dropped(dropped: DroppedPlaces) -> list[bytes]:
    """Encode the differences between entries, each of their four bytes compressed by itself."""
    if not dropped:
        return []
    steps = np.diff(dropped.entries, prepend=np.uint32(0))
    return [zstd.compress(plane.tobytes(), 1) for plane in steps.view(np.uint8).reshape(-1, 4).T]


def _decode_dropped(planes: list[bytes]) -> DroppedPlaces:
    if not planes:
        return DroppedPlaces()
    steps = np.stack([np.frombuffer(zstd.decompress(plane), np.uint8) for plane in planes], 1)
    return DroppedPlaces(steps.view("<u4").cumsum(dtype=np.uint32))


def encode_trackers(users: Users, slots: Array) -> bytes:
    """Encode the trackers in `slots` as one journal entry."""
    names = list(map(users.names.__getitem__, slots.tolist()))
    return _encode((names, _tracker_bytes(users)[slots].data))


def decode_trackers(users: Users, data: bytes) -> Array:
    """Load the trackers of a journal entry into `users`, and return their slots."""
    return _restore(users, *_decode_trackers(read_value("journal entry", data)))


def journal_entry_without(users: Set[str], data: bytes) -> bytes | None:
    """Return a journal entry without these users' trackers, or None if it has none of them."""
    names, packed = _decode_trackers(read_value("journal entry", data))
    if users.isdisjoint(names):
        return None
    kept = [name not in users for name in names]
    trackers = np.frombuffer(packed, f"V{TRACKER.itemsize}")[kept]
    return _encode((list(compress(names, kept)), trackers.tobytes()))


def encode_each_tracker(users: Users, slots: Array) -> dict[str, bytes]:
    """Encode the trackers in `slots` as one value per user, so that each can be read alone."""
    packed = _tracker_bytes(users)[slots].view(f"V{TRACKER.itemsize}").ravel().tolist()
    return dict(
        zip(map(users.names.__getitem__, slots.tolist()), map(add_crc, packed), strict=True)
    )


def decode_each_tracker(users: Users, stored: Mapping[str, bytes]) -> None:
    """Load into `users` the values that `encode_each_tracker` made."""
    _restore(users, list(stored), b"".join(read_value("trackers", v) for v in stored.values()))


def encode_counts(counts: CrowdCounts) -> bytes:
    """Encode crowd counts as one value, for the change log.

    The places are left out, so that an erased user's are not named there.
    """
    return _encode((counts.totals, counts.latest_ms))


def decode_counts(data: bytes) -> CrowdCounts:
    """Decode the crowd counts in an entry of the change log."""
    return CrowdCounts({}, *_decode_counts(read_value("crowd counts", data)))


def encode_count_key(count_key: CountKey) -> bytes:
    """Pack the key of a crowd count into the bytes that name it in Redis."""
    return _COUNT_KEY.pack(*count_key)


def decode_count_key(field: bytes) -> CountKey:
    """Unpack the key of a crowd count. Raises `CorruptState` if its length is wrong."""
    if len(field) != _COUNT_KEY.size:
        raise CorruptState
    return _COUNT_KEY.unpack(field)


def encode_crowd_place(place: CrowdPlace) -> bytes:
    """Encode a crowd place's name, position and category as one stored value."""
    return _encode(place)


def decode_crowd_place(data: bytes) -> CrowdPlace:
    """Decode a stored crowd place, migrating it first if it is in an older format."""
    return _decode_crowd_place(read_value("crowd place", data))


def count_fields(added: CrowdCounts) -> list[dict[bytes, Any]]:
    """Split crowd counts into the fields of the four Redis keys that hold a partition's share.

    The four are latest visit times, crowd places, counts of users and other counts, in that order.
    A crowd place is stored under the same field as its count of visitors, and is deleted when that
    reaches 0.
    """
    of_users: dict[bytes, int] = {}
    others: dict[bytes, int] = {}
    for count_key, n in added.totals.items():
        (of_users if count_key[0] in OF_USERS else others)[encode_count_key(count_key)] = n
    places = {place_field(key): _encode(place) for key, place in added.places.items()}
    return [{_LANE.pack(*at): t for at, t in added.latest_ms.items()}, places, of_users, others]


def counts_from_fields(
    counts: Iterable[tuple[bytes, float]], latest_ms: Iterable[tuple[bytes, float]]
) -> CrowdCounts:
    """Build crowd counts, without their places, from the fields that were read from Redis.

    Raises `CorruptState` if a field is malformed.
    """
    try:
        return CrowdCounts(
            totals={_COUNT_KEY.unpack(count_key): int(n) for count_key, n in counts},
            latest_ms={_LANE.unpack(lane): int(time_ms) for lane, time_ms in latest_ms},
        )
    except struct.error:
        raise CorruptState from None


def place_field(key: int) -> bytes:
    """Return the field of a crowd place, which is also that of its visitor count."""
    return encode_count_key((VISITORS, key, 0))


def encode_model_states(states: Mapping[str, ModelState]) -> bytes:
    """Encode what the models have learned across users. Each model defines its own bytes."""
    return _encode(states)


def decode_model_states(data: bytes | None) -> dict[str, ModelState]:
    """Decode the models' states by name. `data` is None if the store holds no states."""
    return _decode_model_states(read_value("model states", data)) if data else {}


def _encode(value: object) -> bytes:
    return add_crc(_pack(value))


def _restore(users: Users, names: Sequence[str], packed: bytes) -> Array:
    """Copy packed trackers into `users`, and return their slots."""
    slots = users.admit(names)
    _tracker_bytes(users)[slots] = np.frombuffer(packed, np.uint8).reshape(-1, TRACKER.itemsize)
    return slots


def _tracker_bytes(users: Users) -> Array:
    """Return the trackers viewed as rows of bytes, which NumPy copies far quicker than fields."""
    return users.trackers.rows.view(np.uint8).reshape(-1, TRACKER.itemsize)


def _packed(rows: Array) -> Any:
    return rows.view(np.uint8).data
