"""Old traces, through the engine in this process or onto the locations topic."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import polars as pl

from roamcast.models.units import SECOND_MS
from roamcast.state.memory import Memory
from roamcast.stream import messages
from roamcast.stream.engine import Engine, Output
from roamcast.stream.outbox import Outgoing
from roamcast.traces import table

if TYPE_CHECKING:
    from roamcast.stream.hgarn import Forecaster
    from roamcast.stream.kafka import Sender

SEND_ROWS = 20_000


def through(
    engine: Engine, rows: pl.DataFrame, hgarn: "Forecaster | None" = None
) -> Iterator[Output]:
    """The output of each batch of a normal table. HGARN's forecasts follow the batch's others."""
    memories: dict[str, Memory] = {}
    for events in table.batches(rows, received_ms=int(time.time() * SECOND_MS)):
        output = engine.process(events)
        if hgarn:
            answers = hgarn.forecast(output.visits, memories, lambda _: engine.users.histories)
            output.forecasts += [messages.forecast(a.standing, hgarn.name, p) for a, p in answers]
            output.summary.forecasts += len(answers)
        yield output


def as_records(rows: pl.DataFrame) -> list[Outgoing]:
    """A record a row. None has a timestamp: retention would delete one as old as its event."""
    values = table.with_dates(rows).write_ndjson().encode().splitlines()
    keys = rows["user"].cast(pl.Binary).to_list()
    return [Outgoing("locations", key, value) for key, value in zip(keys, values, strict=True)]


async def onto(sender: "Sender", rows: pl.DataFrame, speed: float | None) -> AsyncIterator[int]:
    """Send a normal table flat out, or at `speed` times real time, yielding each number sent."""
    times_ms = rows["time"].to_numpy()
    started_s = time.monotonic()
    start = 0
    while start < len(rows):
        end = min(start + SEND_ROWS, len(rows))
        if speed:
            due_s = started_s + (times_ms[start] - times_ms[0]) / SECOND_MS / speed
            await asyncio.sleep(due_s - time.monotonic())
            now_ms = times_ms[0] + int((time.monotonic() - started_s) * speed * SECOND_MS)
            end = start + max(1, int(times_ms[start:end].searchsorted(now_ms, "right")))
        await sender.send(as_records(rows[start:end]))
        yield end - start
        start = end
