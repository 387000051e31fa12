"""Encoding a partition's outbox: the committed records that the broker may not have yet."""

import msgspec

from roamcast.state.checksum import add_crc
from roamcast.state.migrations import read_value
from roamcast.stream.kafka.records import OutgoingRecord

_decode = msgspec.msgpack.Decoder(list[OutgoingRecord]).decode


def encode(records: list[OutgoingRecord]) -> bytes:
    """Encode records as one stored value, which is empty if there are none."""
    return add_crc(msgspec.msgpack.encode(records)) if records else b""


def decode(data: bytes) -> list[OutgoingRecord]:
    """Return the records in a stored outbox. An empty value holds none."""
    return _decode(read_value("outbox", data)) if data else []
