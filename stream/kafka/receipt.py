"""When a record's event was received, which decides whether it is `future` or was forgotten.

That is normally the record's timestamp. But Kafka's retention goes by timestamps too, and would
delete a copy of an old record before anyone read it. So a copy that is sent long after its
receipt is stamped with the time of sending, and has the time of receipt in a header.
"""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from roamcast.models.tables import Array
from roamcast.models.units import SECOND_MS
from roamcast.stream.kafka.records import RECEIVED, KafkaRecord, time_in_header

# A time of receipt that is older than this goes in a header instead of the timestamp.
MAX_AGE_MS = 60 * SECOND_MS


def header(received_ms: int) -> tuple[str, bytes]:
    """Return the header that gives a record this time of receipt."""
    return RECEIVED, b"%d" % received_ms


def received_ms(record: KafkaRecord) -> int:
    """Return a record's time of receipt, which is negative if its producer gave no timestamp."""
    return (record.headers and time_in_header(record, RECEIVED)) or record.timestamp


def all_received_ms(records: Sequence[KafkaRecord]) -> Array:
    """Return each record's time of receipt. Most batches have no header to look into."""
    read = received_ms if any(map(attrgetter("headers"), records)) else attrgetter("timestamp")
    return np.fromiter(map(read, records), np.int64, len(records))
