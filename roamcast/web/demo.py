"""The live part of `roamcast demo`, which keeps the simulated city moving on the map."""

import asyncio
from collections.abc import Iterator

import polars as pl

from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS
from roamcast.simulation import simulate
from roamcast.simulation.roads import DAY_S
from roamcast.stream import clock
from roamcast.stream.engine.output import Output
from roamcast.traces import table
from roamcast.web.embedded_service import EmbeddedService

MORE_DAYS = 30  # How many days the city goes on for.
# The real and the simulated length of a tick. One simulated minute passes each second.
TICK_S, TICK_MS = 0.5, 30 * SECOND_MS
MORNING_MS, NIGHT_MS = 7 * HOUR_MS + 30 * MINUTE_MS, 23 * HOUR_MS


class DemoService(EmbeddedService):
    """A service whose present is that of the simulated city."""

    def now_ms(self) -> int:
        """Return the time of the latest event."""
        return self._embedded.latest_event_ms()


def take(service: EmbeddedService, rows: pl.DataFrame) -> Iterator[Output]:
    """Pass an event table to the service in batches, lazily yielding each batch's output."""
    now_ms = clock.now_ms()
    batches = (table.to_events(batch, now_ms) for batch in table.batches(rows))
    return (service.take(events, is_trace=True) for events in batches)


async def live_on(service: EmbeddedService, users: int, days: int, seed: int) -> None:
    """Play the `MORE_DAYS` simulated days that follow the first `days` into the service.

    Nights are skipped: their fixes are passed in all at once.
    """
    lives = await asyncio.to_thread(list, simulate.lives(users, days + MORE_DAYS, seed))

    def fixes_on(day: int) -> pl.DataFrame:
        span_s = TICK_MS / SECOND_MS, day * DAY_S, (day + 1) * DAY_S
        return table.in_time_order(pl.concat(simulate.fixes_of(life, *span_s) for life in lives))

    for day in range(days, days + MORE_DAYS):
        rows, start = await asyncio.to_thread(fixes_on, day), 0
        for ms in *range(MORNING_MS, NIGHT_MS, TICK_MS), DAY_MS:
            end = rows["time"].search_sorted(simulate.START_MS + day * DAY_MS + ms)
            list(take(service, rows[start:end]))
            start = end
            await asyncio.sleep(TICK_S)
