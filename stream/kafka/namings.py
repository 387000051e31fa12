"""Namings: records on the locations topic that give one of a user's places a name.

Since a naming is a record among the user's events, a rebuild or a retry repeats it in its turn.
"""

from collections.abc import Iterator, Sequence

import msgspec

from roamcast.stream.kafka.records import NAMING, NO_EVENTS, KafkaRecord, OutgoingRecord

type Naming = tuple[str, str, str | None]  # A user, the id of their place, and its name if any.


def naming_record(user: str, place: str, name: str | None, partition: int) -> OutgoingRecord:
    """Return the record of a naming, for the partition that owns the user."""
    headers = ((NAMING, msgspec.json.encode((place, name))),)
    return OutgoingRecord("locations", user.encode(), NO_EVENTS, partition, headers=headers)


def naming_in(record: KafkaRecord) -> Naming | None:
    """Return the naming that a record is, if it is one."""
    if record.value != NO_EVENTS or not (header := dict(record.headers).get(NAMING)):
        return None
    try:
        return (record.key or b"").decode(), *msgspec.json.decode(
            header, type=tuple[str, str | None]
        )
    except msgspec.DecodeError, UnicodeDecodeError:
        return None


def cut_after_namings(records: Sequence[KafkaRecord]) -> Iterator[Sequence[KafkaRecord]]:
    """Yield some records in runs, so that a naming is always the last of its run."""
    ends = [i + 1 for i, r in enumerate(records) if r.value == NO_EVENTS and naming_in(r)]
    for start, end in zip([0, *ends], [*ends, len(records)], strict=True):
        if start < end:
            yield records[start:end]
