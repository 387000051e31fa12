"""This module replays recorded traces, through an engine in this process or into Kafka."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import chain
from typing import TYPE_CHECKING

import polars as pl

from roamcast.models.units import SECOND_MS
from roamcast.stream import clock
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.announcer import ForecastSink
from roamcast.stream.engine.output import Output
from roamcast.stream.kafka.records import OutgoingRecord
from roamcast.traces import table
from roamcast.traces.external_sort import ahead

if TYPE_CHECKING:
    from roamcast.stream.engine.stateful import StatefulEngine
    from roamcast.stream.kafka.sending import Sender
    from roamcast.traces.rejections import RejectionLog

SEND_ROWS = 50_000  # At most this many rows are encoded and sent at a time.


def run_engine(
    engine: "Engine | StatefulEngine",
    tables: pl.DataFrame | Iterable[pl.DataFrame],
    rejections: "RejectionLog | None" = None,
    sink: ForecastSink | None = None,
) -> Iterator[Output]:
    """Run tables of events through an engine, and yield the output of each batch.

    Rejected events are noted in `rejections`. A `sink` receives the forecasts in place of the
    outputs. Raises `ModelError` after the first batch in which a model fails.
    """
    received_ms = clock.now_ms()
    tables = [tables] if isinstance(tables, pl.DataFrame) else tables
    for rows in chain.from_iterable(map(table.batches, tables)):
        output = engine.process(table.to_events(rows, received_ms), sink, is_trace=True)
        if output.model_error:
            raise output.model_error
        if rejections:
            rejections.add_rejected_events(rows, output.rejected)
        yield output


def as_records(rows: pl.DataFrame) -> list[OutgoingRecord]:
    """Return a record for the locations topic from each row of an event table, keyed by user.

    The records are not stamped with their events' times, because Kafka's retention would then
    delete old ones.
    """
    values = table.as_json(rows)
    keys = rows["user"].cast(pl.Binary).to_list()
    return [
        OutgoingRecord("locations", key, value) for key, value in zip(keys, values, strict=True)
    ]


async def send_to_kafka(
    sender: "Sender", tables: Iterable[pl.DataFrame], speed: float | None
) -> AsyncIterator[int]:
    """Send event tables to the locations topic, yielding the number of events in each send.

    `speed` is a multiple of real time, and None sends as fast as possible. The tables must be in
    time order for `speed` to pace them.
    """
    started_s, first_ms = time.monotonic(), 0
    parts = (part for rows in tables for part in rows.iter_slices(SEND_ROWS))
    for times_ms, records in ahead((part["time"].to_numpy(), as_records(part)) for part in parts):
        start, first_ms = 0, first_ms or times_ms[0]
        while start < len(records):
            end = len(records)
            if speed:
                due_s = started_s + (times_ms[start] - first_ms) / SECOND_MS / speed
                await asyncio.sleep(due_s - time.monotonic())
                now_ms = first_ms + int((time.monotonic() - started_s) * speed * SECOND_MS)
                end = max(start + 1, int(times_ms.searchsorted(now_ms, "right")))
            await sender.send(records[start:end])
            yield end - start
            start = end
