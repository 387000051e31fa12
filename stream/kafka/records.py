"""The Kafka records that roamcast reads and sends, and the headers that it puts on them."""

from collections.abc import Sequence
from typing import Literal, Protocol

import msgspec

Topic = Literal["locations", "predictions", "enroute", "visits", "corrections", "areas", "rejected"]

# These are the headers of the records that roamcast itself puts on the locations topic.

# This header marks an event that was forwarded to the partition that owns its user.
FORWARDED = "roamcast-forwarded"
# This header gives the time at which a user was forgotten. The record's key is the user's digest,
# and its value is `NO_EVENTS`.
FORGOTTEN = "roamcast-forgotten-ms"
# This header gives the time of a tick; see ticks.py. The record's value is `NO_EVENTS` too.
TICK_TIME = "roamcast-tick-ms"
# This header holds a place and its new name as a JSON array; see namings.py.
NAMING = "roamcast-naming"
RECEIVED = "roamcast-received-ms"  # This header gives the time of receipt; see receipt.py.

# This value holds no events. A null would be a tombstone, which compaction removes.
NO_EVENTS = b"[]"


class KafkaRecord(Protocol):
    """A record as it was read from a topic."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class OutgoingRecord(msgspec.Struct, array_like=True, gc=False):
    """A record to send, in the form that the outbox stores until the broker has it."""

    topic: Topic
    key: bytes | None
    value: bytes
    partition: int | None = None  # By default, the key decides the partition.
    received_ms: int | None = None  # By default, the time of receipt is the time of sending.
    headers: tuple[tuple[str, bytes], ...] = ()


def time_in_header(record: KafkaRecord, name: str) -> int:
    """Return the epoch milliseconds in a record's header, or 0 if it holds none."""
    digits = dict(record.headers).get(name) or b""
    return int(digits) if digits.isdigit() and len(digits) < 15 else 0
