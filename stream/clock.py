"""The time, for the code around the engine. The engine itself reads no clock."""

import asyncio
import time

from roamcast.models.units import SECOND_MS


def now_ms() -> int:
    """Return the time of day, in milliseconds since the epoch."""
    return int(time.time() * SECOND_MS)


class Clock:
    """The system's clock, as a worker uses it. A test gives the worker another."""

    def now_ms(self) -> int:
        """Return the time of day, in milliseconds since the epoch."""
        return now_ms()

    def monotonic_s(self) -> float:
        """Return a time that never jumps, for measuring intervals."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Wait, and let other tasks run meanwhile."""
        await asyncio.sleep(seconds)


SYSTEM_CLOCK = Clock()
