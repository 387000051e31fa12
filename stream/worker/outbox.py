"""The stored form of the records that a partition has committed and the broker may not have yet."""

import msgspec

from roamcast.state.checksum import add_crc
from roamcast.state.migrations import read_value
from roamcast.stream.kafka.records import OutgoingRecord

_decode = msgspec.msgpack.Decoder(list[OutgoingRecord]).decode


def encode(records: list[OutgoingRecord]) -> bytes:
    return add_crc(msgspec.msgpack.encode(records)) if records else b""


def decode(data: bytes) -> list[OutgoingRecord]:
    return _decode(read_value("outbox", data)) if data else []
