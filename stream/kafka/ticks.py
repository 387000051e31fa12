"""Ticks as records on the locations topic.

A tick fires a user's timer by saying that they have sent nothing before its time. Since it is a
record among their events, a rebuild or a retry fires the timer at the same point again.
"""

from collections.abc import Sequence

import numpy as np
import orjson

from roamcast.models.tables import Array
from roamcast.models.tracking.loop import TICK
from roamcast.models.units import SECOND_MS
from roamcast.stream.kafka.records import (
    NO_EVENTS,
    TICK_TIME,
    KafkaRecord,
    OutgoingRecord,
    time_in_header,
)
from roamcast.stream.messages.decoding import Decoded, decode


def tick_record(user: str, time_ms: int, partition: int | None = None) -> OutgoingRecord:
    """Return the record of a tick, by default for the partition that the user's key leads to."""
    headers = ((TICK_TIME, b"%d" % time_ms),)
    return OutgoingRecord("locations", user.encode(), NO_EVENTS, partition, headers=headers)


def decode_with_ticks(records: Sequence[KafkaRecord], received_ms: Array) -> Decoded:
    """Decode records of the locations topic, with each tick in its turn among the events."""
    values = [record.value for record in records]
    if NO_EVENTS not in values:
        return decode(values, received_ms)
    is_tick = np.zeros(len(records), bool)
    for i in [i for i, value in enumerate(values) if value == NO_EVENTS]:
        if (key := records[i].key) and (time_ms := time_in_header(records[i], TICK_TIME)):
            tick = {"user": key.decode(errors="replace"), "time": time_ms / SECOND_MS}
            values[i], is_tick[i] = orjson.dumps(tick | {"lat": 0, "lon": 0}), True
    decoded = decode(values, received_ms)
    decoded.events.columns.kind[is_tick[decoded.records]] = TICK
    return decoded
