"""Sending one destination's backlog, with each user's messages in order, until all have arrived."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from roamcast.models.units import DAY_MS, SECOND_MS
from roamcast.state.backlog import Backlog, Message
from roamcast.stream import clock

log = logging.getLogger("roamcast.relay")

ROUND_MESSAGES, ROUND_USERS = 512, 32  # The most that are sent between two writes to the disk.
# The backlog is searched no more often than this, so that posts keep their speed. A search takes
# longest while the destination fails.
PAUSE_S, FAILING_PAUSE_S = 0.02, 0.25
# The wait after a failure doubles from a second up to these.
LONGEST_WAIT_S, LONGEST_REFUSED_WAIT_S = 30, 3600
GIVEN_UP_MS = 3 * DAY_MS


class Failure(NamedTuple):
    """Says why a message did not arrive. If it `is_refused`, the fault is in the message itself."""

    why: str
    is_refused: bool = False


type Send = Callable[[Message], Awaitable[Failure | None]]


class Delivery:
    """Delivers the messages for one destination.

    Attributes:
        sent: How many messages this process has delivered.
        trouble: Why the destination cannot be reached, or None if nothing is known to be wrong.
    """

    def __init__(self, destination: str, backlog: Backlog) -> None:
        self.destination, self._backlog = destination, backlog
        self.sent = 0
        self.trouble: str | None = None
        self._has_news = asyncio.Event()

    def add(self, messages: Sequence[tuple[str, str, bytes]]) -> None:
        """Store messages, each a user, a topic and a body, within the caller's transaction."""
        if messages:
            self._backlog.add(self.destination, messages, clock.now_ms())
            self._has_news.set()

    def report(self, trouble: str | None) -> None:
        """Note what is wrong with the destination, or that nothing is, and log any change."""
        if trouble != self.trouble:
            state = f"{trouble}; trying again" if trouble else "it works again"
            log.warning("--%s: %s", self.destination, state)
        self.trouble = trouble

    async def run(self, send: Send) -> None:
        """Send each message when it is due, until cancelled."""
        dead_rounds = 0
        while True:
            self._has_news.clear()
            due = self._backlog.due(self.destination, clock.now_ms(), ROUND_MESSAGES)
            if not due:
                await self._news_or_a_second()
            elif await self._send_round(due, send):
                dead_rounds = 0
            else:  # Trying every user's messages in turn would only flood a dead receiver.
                await asyncio.sleep(_wait_s(dead_rounds, LONGEST_WAIT_S))
                dead_rounds += 1

    async def _news_or_a_second(self) -> None:
        await asyncio.sleep(FAILING_PAUSE_S if self.trouble else PAUSE_S)
        timer = asyncio.get_running_loop().call_later(1, self._has_news.set)
        await self._has_news.wait()
        timer.cancel()

    async def _send_round(self, due: list[Message], send: Send) -> bool:
        """Send some users' messages, store how each fared, and tell whether to go on at once."""
        by_user: defaultdict[str, list[Message]] = defaultdict(list)
        for message in due:
            by_user[message.user].append(message)
        results: list[tuple[Message, Failure | None]] = []

        async def send_in_order(messages: list[Message]) -> None:
            for message in filter(self._backlog.holds, messages):
                results.append((message, failure := await send(message)))
                if failure and not failure.is_refused:
                    break

        try:
            async with asyncio.TaskGroup() as tasks:
                for messages in list(by_user.values())[:ROUND_USERS]:
                    tasks.create_task(send_in_order(messages))
        finally:  # A process that is being stopped should not send them all again.
            self._store(results)
        failures = [failure for _, failure in results if failure]
        self.report(failures[0].why if failures else None)
        await asyncio.sleep(0)
        return len(failures) < len(results) or len(by_user) < ROUND_USERS

    def _store(self, results: list[tuple[Message, Failure | None]]) -> None:
        backlog, now_ms = self._backlog, clock.now_ms()
        with backlog.transaction():
            for message, failure in results:
                if not failure:
                    backlog.remove(message)
                    self.sent += 1
                elif now_ms - message.made_ms > GIVEN_UP_MS:
                    backlog.give_up(message)
                else:
                    longest_s = LONGEST_REFUSED_WAIT_S if failure.is_refused else LONGEST_WAIT_S
                    due_ms = now_ms + _wait_s(message.attempts, longest_s) * SECOND_MS
                    backlog.postpone(message, due_ms, holds_up=not failure.is_refused)


def _wait_s(earlier_failures: int, longest_s: int) -> int:
    return min(1 << min(earlier_failures, 16), longest_s)
