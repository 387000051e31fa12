"""Delivery of forecasts and corrections to streaming clients, and of verdicts to the map."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.schema import Correction, Forecast
from roamcast.stream.monitoring.accuracy import Scores, Verdict

Stream = Literal["predictions", "corrections"]

# How many verdicts are kept for each user, and for how many users.
VERDICTS, USERS = 12, 20_000
BACKLOG_BYTES = 16 << 20  # A listener with more unsent bytes than this is disconnected.


class Listener:
    """The queue of server-sent events for one client.

    `user` is the only user whose records on the `stream` the client wants, or None for everyone.
    `cut_off` closes the client's connection.
    """

    def __init__(self, stream: Stream, user: str | None, cut_off: Callable[[], object]) -> None:
        self.stream, self.user, self.cut_off = stream, user, cut_off
        # The queued bytes are shared with other listeners, not copied for each.
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue()
        self._waiting_bytes = 0

    def offer(self, events: bytes) -> None:
        """Queue encoded events, or disconnect the client if it has fallen too far behind."""
        if self._waiting_bytes > BACKLOG_BYTES:
            self.cut_off()
        elif events:
            self._waiting_bytes += len(events)
            self._waiting.put_nowait(events)

    async def take(self) -> bytes:
        """Wait for the next chunk of encoded events, and return it."""
        events = await self._waiting.get()
        self._waiting_bytes -= len(events)
        return events


class Broadcast:
    """Sends records to listeners, and keeps each user's latest verdicts for the map.

    A verdict compares one move with the last forecast before it.
    """

    def __init__(self, scores: Scores) -> None:
        self.scores = scores
        self.listeners: set[Listener] = set()
        self.verdicts: OrderedDict[str, deque[Verdict]] = OrderedDict()

    def send(self, stream: Stream, records: Sequence[Forecast | Correction]) -> None:
        """Queue each record for the listeners to its stream who want it."""
        listeners = [listener for listener in self.listeners if listener.stream == stream]
        events = {
            wanted: b"".join(
                b"data: %b\n\n" % encode(r) for r in records if wanted in (None, r.user)
            )
            for wanted in {listener.user for listener in listeners}
        }
        for listener in listeners:
            listener.offer(events[listener.user])

    def show(self, forecasts: Sequence[Forecast], verdicts: Sequence[Verdict]) -> None:
        """Send forecasts to their listeners, and record the verdicts."""
        self.send("predictions", forecasts)
        for verdict in verdicts:
            theirs = self.verdicts.pop(verdict.user, None) or deque(maxlen=VERDICTS)
            theirs.append(verdict)
            self.verdicts[verdict.user] = theirs
        while len(self.verdicts) > USERS:
            self.verdicts.popitem(last=False)

    def forget(self, user: str) -> None:
        """Drop the user's verdicts, and their forecasts that have not been scored yet."""
        self.verdicts.pop(user, None)
        self.scores.forget(user)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Send records to a listener for the duration of the block."""
        self.listeners.add(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)
