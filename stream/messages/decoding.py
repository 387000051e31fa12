"""Decoding JSON records into a batch of events."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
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
    utc_offset_min: Annotated[float, msgspec.Meta(ge=-MAX_OFFSET_MIN, le=MAX_OFFSET_MIN)] | None = (
        np.nan
    )
    place: _Text | _Number | None = None
    category: _Text | _Number | None = None
    until: _Text | float | None = None


# The decoders are not strict, since some senders quote their numbers.
_decode_record = msgspec.json.Decoder(_Event | list[msgspec.Raw], strict=False).decode
_decode_element = msgspec.json.Decoder(_Event, strict=False).decode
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
    sources = list(filter(None, values))
    # Most batches hold nothing but plain events, which are too short to be nested too deep.
    if len(sources) == len(values) and max(map(len, sources), default=0) <= 2 * MAX_DEPTH:
        try:
            events = _in_columns(list(map(_decode_element, sources)), received_ms)
            return Decoded(events, list(range(len(sources))), sources, [], False, senders)
        except _FAULTS:
            pass
    decoder = _Decoder(values, senders, as_one, ignores_topic)
    found, records, sources = decoder.found, decoder.records, decoder.sources
    for record, value in enumerate(values):
        if value is None:
            continue
        if len(value) > MAX_RECORD_BYTES:
            decoder.refuse_size(record, f"{len(value):,} bytes; the limit is {MAX_RECORD_BYTES:,}")
            continue
        try:
            item = _decode_record(value)
            if len(value) > 2 * MAX_DEPTH and isinstance(item, _Event):
                _check_depth(value)
        except _FAULTS as fault:
            decoder.adapt(record, value, fault)
            continue
        if isinstance(item, _Event):
            found.append(item)
            records.append(record)
            sources.append(value)
        else:
            decoder.add(record, item)
    events = _in_columns(
        found, received_ms[records] if isinstance(received_ms, np.ndarray) else received_ms
    )
    return Decoded(events, records, sources, decoder.unusable, decoder.adapted, senders)


class _Decoder:
    """Collects the results of `decode`, and handles the records that are not one plain event."""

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

    def add(
        self, record: int, elements: Sequence[msgspec.Raw | bytes], adapted: bool = False
    ) -> None:
        """Decode the elements of a record. `adapted` means that they came from a device message."""
        n = len(elements) + self._as_one * (len(self.found) + len(self.unusable))
        if n > MAX_RECORD_EVENTS:
            self.refuse_size(record, f"{n:,} events; the limit is {MAX_RECORD_EVENTS:,}")
            return
        texts = list(map(bytes, elements))
        try:
            events = list(map(_decode_element, texts))
            for text in texts if max(map(len, texts), default=0) > 2 * MAX_DEPTH else ():
                _check_depth(text)
        except _FAULTS as fault:
            if len(texts) > 1:  # Decode them one by one, to find out which are at fault.
                for text in texts:
                    self.add(record, [text], adapted)
            elif adapted:
                self.unusable.append(_unusable(record, texts[0], fault))
            else:
                self.adapt(record, texts[0], fault)
        else:
            self.found += events
            self.records += [record] * len(events)
            self.sources += texts

    def adapt(self, record: int, message: bytes, fault: Exception) -> None:
        """Decode what is not an event as a device message, or else list it as unusable."""
        sender = self._senders[record] if self._senders else None
        try:
            events = _adapted(message, sender, self._ignores_topic)
        except device_formats.Encrypted as why:
            self.unusable.append(Unusable(record, message, Reason.ENCRYPTED, str(why)))
            return
        if events is None:
            self.unusable.append(_unusable(record, message, fault))
        else:
            self.adapted = True
            self.add(record, events, adapted=True)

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


def _check_depth(json: bytes) -> None:
    """Raise `RecursionError` if brackets are nested more than `MAX_DEPTH` deep.

    Python's own limit would not do, as it depends on the version and on the caller's stack.
    """
    if json.count(b"[") + json.count(b"{") > MAX_DEPTH:
        marks = np.frombuffer(_STRINGS.sub(b"", json), np.uint8)
        depths = np.isin(marks, list(b"[{")).cumsum() - np.isin(marks, list(b"]}")).cumsum()
        if depths.max() > MAX_DEPTH:
            raise RecursionError


def _unusable(record: int, data: bytes, fault: Exception) -> Unusable:
    if isinstance(fault, RecursionError):
        return Unusable(record, data, Reason.TOO_DEEP, f"the limit is {MAX_DEPTH} levels")
    reason = Reason.BAD_FIELD if isinstance(fault, msgspec.ValidationError) else Reason.NOT_JSON
    return Unusable(record, data, reason, str(fault)[:200])


def _in_columns(found: list[_Event], received_ms: Array | int) -> Events:
    n = len(found)
    fields = list(zip(*map(astuple, found), strict=True)) or [()] * len(_Event.__struct_fields__)
    users, times, lats, lons, accuracies_m, offsets_min, places, categories, untils = fields
    times_ms, zones_min = list(zip(*map(parse_time, times), strict=True)) or ((), ())
    # The offset that a time is written with comes first. It is NaN if there is none.
    offsets = [a if a == a else b for a, b in zip(zones_min, offsets_min, strict=True)]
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
