"""Markers: records on the locations topic that say when a user was forgotten.

Redis may lose its own note of that. A marker stays on the topic for longer than the events that it
cancels, so a rebuild still knows to ignore them.
"""

from collections.abc import Iterable

from roamcast.stream.kafka.records import (
    FORGOTTEN,
    NO_EVENTS,
    KafkaRecord,
    OutgoingRecord,
    time_in_header,
)


def marker(user_digest: bytes, time_ms: int, partition: int) -> OutgoingRecord:
    """Return the marker of an erasure for one partition."""
    headers = ((FORGOTTEN, b"%d" % time_ms),)
    return OutgoingRecord("locations", user_digest, NO_EVENTS, partition, headers=headers)


def markers_in(records: Iterable[KafkaRecord]) -> dict[bytes, int]:
    """Find the markers among records, and return when each user was last forgotten, by digest."""
    found: dict[bytes, int] = {}
    for record in [record for record in records if record.value == NO_EVENTS]:
        if record.key and (time_ms := time_in_header(record, FORGOTTEN)):
            found[record.key] = max(found.get(record.key, 0), time_ms)
    return found
