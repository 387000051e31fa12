"""This module replays recorded traces, through an engine in this process or into another."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from itertools import batched, chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import polars as pl

from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking.tracker import TIMED
from roamcast.models.units import DAY_MS, SECOND_MS
from roamcast.stream import clock
from roamcast.stream.engine import timers
from roamcast.stream.engine.announcer import ForecastSink
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.output import Output
from roamcast.stream.kafka.records import NO_EVENTS, OutgoingRecord
from roamcast.stream.kafka.ticks import tick_record
from roamcast.stream.messages.decoding import MAX_RECORD_BYTES
from roamcast.stream.messages.events import Events
from roamcast.traces import table
from roamcast.traces.external_sort import ahead

if TYPE_CHECKING:
    from roamcast.stream.engine.embedded import EmbeddedEngine
    from roamcast.stream.engine.stateful import StatefulEngine
    from roamcast.stream.kafka.sending import Sender
    from roamcast.traces.rejections import RejectionLog

type AnyEngine = Engine | StatefulEngine | EmbeddedEngine

SEND_ROWS = 50_000  # At most this many rows are encoded and sent at a time.
POST_ROWS = 2000  # A server answers nobody else while it learns one post, so they are small.
ENROUTE_ROWS = 32_768  # Batches are this small if each fix may leave a forecast in their output.
IDLE_MS = 2 * DAY_MS  # A replay makes no more pauses once nobody has sent anything for this long.


class Pauses(NamedTuple):
    """Says to stop a replay at each multiple of a period, and to call `ask` with that time.

    The engine has then had every event and fired every timer up to that time, and none after it.
    """

    period_ms: int
    ask: Callable[[int], object]

    def between(self, batches: Iterable[pl.DataFrame], now_ms: int) -> Iterator[pl.DataFrame | int]:
        """Yield the rows of some batches, cut at each pause, and the pauses' times between them."""
        next_ms = 0
        for rows in batches:
            times_ms, start = rows["time"].to_numpy(), 0
            while start < len(rows):
                time_ms = int(times_ms[start])
                if next_ms and time_ms <= now_ms:  # A later event will be rejected.
                    yield from range(next_ms, min(time_ms, next_ms + IDLE_MS), self.period_ms)
                next_ms = -(-time_ms // self.period_ms) * self.period_ms
                end = (
                    len(rows) if time_ms > now_ms else int(times_ms.searchsorted(next_ms, "right"))
                )
                yield rows[start:end]
                start = end


def run_engine(
    engine: AnyEngine,
    tables: pl.DataFrame | Iterable[pl.DataFrame],
    rejections: RejectionLog | None = None,
    sink: ForecastSink | None = None,
    pauses: Pauses | None = None,
) -> Iterator[Output]:
    """Run tables in time order through an engine, and yield the output of each batch.

    Rejected events are noted in `rejections`. A `sink` receives the forecasts in place of the
    outputs. Raises `ModelError` after the first batch in which a model fails.
    """
    received_ms = clock.now_ms()
    tables = [tables] if isinstance(tables, pl.DataFrame) else tables
    most_rows = ENROUTE_ROWS if engine.announces_enroute else table.BATCH_FIXES

    def processed(events: Events) -> Output:
        output = engine.process(events, sink, is_trace=True)
        if output.model_error:
            raise output.model_error
        return output

    senders: dict[str, None] = {}
    batches = chain.from_iterable(table.batches(whole, most_rows) for whole in tables)
    for rows in pauses.between(batches, received_ms) if pauses else batches:
        if isinstance(rows, pl.DataFrame):
            output = processed(events := table.to_events(rows, received_ms))
            senders.update(dict.fromkeys(events.users))
            if rejections:
                rejections.add_rejected_events(rows, output.rejected)
            yield output
        elif pauses:
            if len(ticks := timers.passed(engine.users, rows + 1)[0]):
                yield processed(ticks)
            pauses.ask(rows)
    # A trace may be older than the state that it is added to, and no more of it will come.
    if len(ticks := timers.amending(engine.users, senders)):
        yield processed(ticks)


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


def as_posts(tables: Iterable[pl.DataFrame]) -> Iterator[tuple[int, bytes]]:
    """Yield event tables as bodies for `POST /locations`, each after its number of events."""
    for rows in tables:
        for part in rows.iter_slices(SEND_ROWS):
            lines = table.as_json(part)
            most = min(POST_ROWS, MAX_RECORD_BYTES // (max(map(len, lines)) + 1))
            for some in batched(lines, most, strict=False):
                yield len(some), b"\n".join(some)


def with_ticks(rows: pl.DataFrame, engine: Engine) -> tuple[Array, list[OutgoingRecord]]:
    """Return the records of a trace's next rows with ticks between them, and each one's time.

    The ticks make workers fire each timer where `run_engine` would, before the later events of
    other users. `engine` has to have tracked the earlier rows.
    """
    events = table.to_events(rows, clock.now_ms())
    changes = engine.track(events, engine.users.admit(events.users), is_trace=True).changes
    fired, times_ms = changes[changes["flags"] & TIMED > 0], events.columns.time_ms
    records, at = as_records(rows), timers.positions(fired, times_ms)
    if not len(fired):
        return times_ms, records
    records += [
        tick_record(engine.users.names[slot], due_ms + 1)
        for slot, due_ms in fired[["slot", "time_ms"]].tolist()
    ]
    order = np.insert(np.arange(len(rows)), at, np.arange(len(rows), len(records)))
    return np.insert(times_ms, at, fired["time_ms"]), [records[i] for i in order.tolist()]


async def send_to_kafka(
    sender: Sender, tables: Iterable[pl.DataFrame], settings: Settings, speed: float | None
) -> AsyncIterator[int]:
    """Send event tables in time order to the locations topic, yielding how many each send had.

    `speed` is a multiple of real time, and None sends as fast as possible.
    """
    started_s, first_ms, engine = time.monotonic(), 0, Engine(settings, models=[])
    parts = (part for rows in tables for part in rows.iter_slices(SEND_ROWS))
    for times_ms, records in ahead(with_ticks(part, engine) for part in parts):
        start, first_ms = 0, first_ms or times_ms[0]
        while start < len(records):
            end = len(records)
            if speed:
                due_s = started_s + (times_ms[start] - first_ms) / SECOND_MS / speed
                await asyncio.sleep(due_s - time.monotonic())
                now_ms = first_ms + int((time.monotonic() - started_s) * speed * SECOND_MS)
                end = max(start + 1, int(times_ms.searchsorted(now_ms, "right")))
            await sender.send(records[start:end])
            yield sum(record.value is not NO_EVENTS for record in records[start:end])
            start = end
