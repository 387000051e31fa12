"""Records on their way out, in the form that is committed until the broker has them."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

import msgspec

Topic: TypeAlias = Literal["locations", "predictions", "visits", "rejected"]

# Headers of the records that roamcast itself puts on the locations topic.
FORWARDED = "roamcast-forwarded"  # a stray, now on the partition that owns its user
FORGOTTEN = "roamcast-forgotten-ms"  # an empty array, whose key is the digest of a user
RECEIVED = "roamcast-received-ms"  # see receipt.py
NO_EVENTS = b"[]"  # a null would be a tombstone, which compaction removes


class KafkaRecord(Protocol):
    """A record as it was read from a topic."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class OutgoingRecord(msgspec.Struct, array_like=True, gc=False):
    topic: Topic
    key: bytes | None
    value: bytes
    partition: int | None = None  # by default, the key decides
    received_ms: int | None = None  # by default, the time of sending
    headers: tuple[tuple[str, bytes], ...] = ()


def time_in_header(record: KafkaRecord, name: str) -> int:
    """Return the epoch milliseconds in a record's header, or 0 if it holds none."""
    digits = dict(record.headers).get(name) or b""
    return int(digits) if digits.isdigit() and len(digits) < 15 else 0
