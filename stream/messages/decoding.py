"""Decoding JSON records into a batch of events."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import orjson
from msgspec.structs import astuple

from roamcast.models.errors import RoamcastError
from roamcast.models.tables import Array
from roamcast.models.tracking.loop import Columns, Reason
from roamcast.stream import clock
from roamcast.stream.messages import device_formats
from roamcast.stream.messages.events import MAX_ID_LENGTH, MAX_OFFSET_MIN, Events, parse_time
from roamcast.stream.messages.schema import Event

# This size leaves room for a rejected copy of a record under a broker's default limit.
MAX_RECORD_BYTES = 1_000_000
# Without this limit, one record of junk could make half a million rejections.
MAX_RECORD_EVENTS = 20_000
MAX_DEPTH = 100  # Brackets within an event may be nested this deep.

type EventLike = Event | Mapping[str, Any]

_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
type _Text = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]
type _Number = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
type _Offset = Annotated[float, msgspec.Meta(ge=-MAX_OFFSET_MIN, le=MAX_OFFSET_MIN)]
type _Fallback = Callable[[int, bytes, Exception], None]  # It takes a record, a text and its fault.


class Unusable(NamedTuple):
    """Describes a record, or an element of an array in one, that is not an event."""

    record: int  # The index of the record among those that were decoded.
    data: bytes
    reason: Reason
    detail: str


class Decoded(NamedTuple):
    """Holds the events that some records contained, their origins, and what was unusable."""

    events: Events  # Its `users` has one entry for each event.
    records: list[int]  # The index of the record that each event came from.
    sources: list[bytes]  # The JSON of each event on its own.
    unusable: list[Unusable]
    adapted: bool  # Whether a device message was among the records.
    senders: Sequence[str | None] = ()  # The sender of each record, if they are known.

    def user_of(self, unusable: Unusable) -> str | None:
        """Return the user whom unusable input names, or else its sender, if either is known."""
        try:
            return str(_decode_named(unusable.data).user)
        except _FAULTS:
            sender = self.senders[unusable.record] if self.senders else None
            return sender and sender[:MAX_ID_LENGTH]

    def take(self, rows: list[int]) -> Decoded:
        """Return only the events at these indices, in that order. `unusable` is kept whole."""
        records, sources = [self.records[i] for i in rows], [self.sources[i] for i in rows]
        return self._replace(
            events=self.events.take(np.array(rows, np.int64)), records=records, sources=sources
        )

    def in_time_order(self) -> Decoded:
        """Return the events sorted by time. Those of equal time keep their order."""
        times_ms = self.events.columns.time_ms
        is_sorted = (times_ms[1:] >= times_ms[:-1]).all()
        return self if is_sorted else self.take(times_ms.argsort(kind="stable").tolist())


class _Named(msgspec.Struct, gc=False):
    """Any JSON object that names a user."""

    user: Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_ID_LENGTH)] | _Number


class _Event(_Named, gc=False):
    """An event as it may be written in JSON, with looser types than `Event` has."""

    time: _Text | float
    lat: float
    lon: float
    accuracy_m: float | None = 0.0
    utc_offset_min: _Offset | None = None
    place: _Text | _Number | None = None
    category: _Text | _Number | None = None
    until: _Text | float | None = None


# The decoders are not strict, since some senders quote their numbers.
_decode_record = msgspec.json.Decoder(_Event | list[msgspec.Raw], strict=False).decode
_decode_event = msgspec.json.Decoder(_Event, strict=False).decode
_decode_named = msgspec.json.Decoder(_Named, strict=False).decode
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode(
    values: Sequence[bytes | None],
    received_ms: Array | int = 0,
    senders: Sequence[str | None] = (),
    as_one: bool = False,
    ignores_topic: bool = False,
) -> Decoded:
    """Decode records that each hold an event, a device message, or an array of those.

    Null records are skipped, and whatever else is not an event is listed in `unusable`.
    `received_ms` is the time of receipt of each record, or one time for all. `senders` gives each
    record's user, for device messages that name none. With `as_one`, the limit on the events in one
    record applies to all the records together. With `ignores_topic`, the sender is the user even of
    an OwnTracks message that has a topic.
    """
    decoder = _Decoder(values, senders, as_one, ignores_topic)
    decoder.add(range(len(values)), values, decoder.open_record)
    records = decoder.records
    if isinstance(received_ms, np.ndarray):
        received_ms = received_ms[np.fromiter(records, np.int64, len(records))]
    events = _in_columns(decoder.found, received_ms)
    return Decoded(events, records, decoder.sources, decoder.unusable, decoder.adapted, senders)


class _Decoder:
    """Collects the results of `decode`.

    A text that is not an event is tried as an array, then as a device message, and is then listed
    as unusable. The texts inside it skip the steps that have been tried.
    """

    def __init__(
        self,
        values: Sequence[bytes | None],
        senders: Sequence[str | None],
        as_one: bool,
        ignores_topic: bool,
    ) -> None:
        self._values, self._senders, self._as_one = values, senders, as_one
        self._ignores_topic = ignores_topic
        self.found: list[_Event] = []
        self.records: list[int] = []
        self.sources: list[bytes] = []
        self.unusable: list[Unusable] = []
        self.adapted = False

    def add(self, records: Sequence[int], texts: Sequence[Any], otherwise: _Fallback) -> None:
        """Keep the texts that are events, and pass each other one to `otherwise`, in order.

        `records` gives the record that each text is from.
        """
        is_short = max(map(len, filter(None, texts)), default=0) <= 2 * MAX_DEPTH
        events, start = map(_decode_event if is_short else _decode_within_limits, texts), 0
        while start < len(texts):
            before, fault = len(self.found), None
            try:
                self.found.extend(events)  # The events before a fault stay in the list.
            except (*_FAULTS, TypeError) as error:  # A null record raises `TypeError`.
                fault = error
            end = start + len(self.found) - before
            self.records += records[start:end]
            self.sources += texts[start:end]
            if fault and texts[end] is not None:
                otherwise(records[end], texts[end], fault)
            start = end + 1

    def open_record(self, record: int, value: bytes, fault: Exception) -> None:
        """Decode a record that is not an event as an array, or else as a device message."""
        if len(value) > MAX_RECORD_BYTES:
            self.refuse_size(record, f"{len(value):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
            return
        try:
            item = _decode_record(value)
        except _FAULTS as error:
            item, fault = None, error
        if isinstance(item, list):
            self.add_elements(record, list(map(bytes, item)), self.adapt)
        else:
            self.adapt(record, value, fault)

    def add_elements(self, record: int, texts: list[bytes], otherwise: _Fallback) -> None:
        """Decode the elements of one record, unless they are too many."""
        n = len(texts) + self._as_one * (len(self.found) + len(self.unusable))
        if n > MAX_RECORD_EVENTS:
            self.refuse_size(record, f"{n:,} events; the limit is {MAX_RECORD_EVENTS:,}")
        else:
            self.add([record] * len(texts), texts, otherwise)

    def adapt(self, record: int, message: bytes, fault: Exception) -> None:
        """Decode what is not an event as a device message, or else list it as unusable."""
        sender = self._senders[record] if self._senders else None
        try:
            events = _adapted(message, sender, self._ignores_topic)
        except device_formats.Encrypted as why:
            self.unusable.append(Unusable(record, message, Reason.ENCRYPTED, str(why)))
            return
        if events is None:
            self.refuse(record, message, fault)
        else:
            self.adapted = True
            self.add_elements(record, events, self.refuse)

    def refuse(self, record: int, data: bytes, fault: Exception) -> None:
        reason, detail = Reason.NOT_JSON, str(fault)[:200]
        if isinstance(fault, RecursionError):
            reason, detail = Reason.TOO_DEEP, f"the limit is {MAX_DEPTH} levels"
        elif isinstance(fault, msgspec.ValidationError):
            reason = Reason.BAD_FIELD
        self.unusable.append(Unusable(record, data, reason, detail))

    def refuse_size(self, record: int, detail: str) -> None:
        data = (self._values[record] or b"")[:MAX_RECORD_BYTES]
        self.unusable.append(Unusable(record, data, Reason.TOO_LARGE, detail))


def decode_objects(events: Iterable[EventLike]) -> Decoded:
    """Decode `Event`s or mappings, with the current time as their time of receipt.

    Raises `RoamcastError` if one is malformed, since that is the caller's mistake.
    """
    decoded = decode(list(map(_encode, events)), clock.now_ms())
    for record, _, _, detail in decoded.unusable:
        raise RoamcastError(f"event {record + 1} is malformed: {detail}")
    return decoded


def _plain(value: Any) -> Any:
    """Convert a NumPy or pandas scalar or row to a value that JSON can hold."""
    if isinstance(value, datetime):
        return value.isoformat() if value == value else None  # NaT is not equal to itself.
    if isinstance(value, np.datetime64):
        return str(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value).__name__ == "NAType":
        return None
    # Anything else is ignored in a field that is not read, and malformed in one that is.
    return dict(value) if hasattr(value, "keys") else {}


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _adapted(json: bytes, sender: str | None, ignores_topic: bool) -> list[bytes] | None:
    """Return the events in a device message as JSON, or None if it is no such message.

    They are sorted by time, since a phone that was offline uploads them in any order.
    """
    try:
        events = device_formats.events_in(orjson.loads(json), sender, ignores_topic)
        if events and len(events) > 1:
            events.sort(key=lambda event: parse_time(str(event["time"]))[0])
        return None if events is None else list(map(orjson.dumps, events))
    except orjson.JSONDecodeError, orjson.JSONEncodeError:
        return None


def _decode_within_limits(json: bytes) -> _Event:
    """Decode an event, or raise if it is too large or its brackets are nested too deep.

    Python's own limit of depth would not do, as it depends on the version and the caller's stack.
    """
    if len(json) > MAX_RECORD_BYTES:
        raise msgspec.ValidationError(f"an event may take {MAX_RECORD_BYTES:,} bytes at most")
    event = _decode_event(json)
    if json.count(b"[") + json.count(b"{") > MAX_DEPTH:
        marks = np.frombuffer(_STRINGS.sub(b"", json), np.uint8)
        depths = np.isin(marks, list(b"[{")).cumsum() - np.isin(marks, list(b"]}")).cumsum()
        if depths.max() > MAX_DEPTH:
            raise RecursionError
    return event


def _in_columns(found: list[_Event], received_ms: Array | int) -> Events:
    n, width = len(found), len(_Event.__struct_fields__)
    # Slicing one flat list leaves no tuples for the garbage collector, as `zip` would.
    flat = list(chain.from_iterable(map(astuple, found)))
    fields = [flat[i::width] for i in range(width)]
    users, times, lats, lons, accuracies_m, offsets_min, places, categories, untils = fields
    parsed = list(chain.from_iterable(map(parse_time, times)))
    times_ms, offsets = parsed[::2], parsed[1::2]
    if offsets_min.count(None) < n:  # The offset that a time is written with comes first.
        offsets = [a if a == a else b for a, b in zip(offsets, offsets_min, strict=True)]
    floats = np.array((lats, lons, accuracies_m, offsets), np.float64)
    integers, place = np.zeros((4, n), np.int64), _texts(places)
    integers[0], integers[1] = times_ms, received_ms
    if any(untils):
        integers[2] = [parse_time(until)[0] if until else 0 for until in untils]
    if places.count(None) < n:
        integers[3] = place.astype(bool)
    columns = Columns(
        user=np.arange(n),
        time_ms=integers[0],
        received_ms=integers[1],
        until_ms=integers[2],
        kind=integers[3],
        lat=floats[0],
        lon=floats[1],
        accuracy_m=floats[2],
        utc_offset_min=floats[3],
    )
    return Events(list(map(str, users)), columns, place, _texts(categories))


def _texts(values: Sequence[str | int | None]) -> Array:
    """Return an array of ids as text, with None for those that are absent or empty."""
    column = np.empty(len(values), object)
    if values.count(None) < len(values):
        column[:] = [None if value in (None, "") else str(value) for value in values]
    return column
