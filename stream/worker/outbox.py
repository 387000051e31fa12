"""The stored form of the records that a partition has committed and the broker may not have yet."""

import msgspec

from roamcast.state.checksum import seal, unseal
from roamcast.stream.kafka.records import Outgoing

_decode = msgspec.msgpack.Decoder(list[Outgoing]).decode


def encode(records: list[Outgoing]) -> bytes:
    return seal(msgspec.msgpack.encode(records)) if records else b""


def decode(data: bytes) -> list[Outgoing]:
    return _decode(unseal(data)) if data else []
