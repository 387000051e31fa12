"""Forecasts as they come, for those who watch: event streams, and the map's verdicts."""

import asyncio
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.schema import Forecast
from roamcast.stream.monitoring.accuracy import Scores, Verdict

VERDICTS, USERS = 12, 20_000
BACKLOG_BYTES = 16 << 20  # a listener who is further behind is cut off


class Listener:
    def __init__(self, user: str | None, cut_off: Callable[[], object]) -> None:
        self.user, self.cut_off = user, cut_off
        self._waiting: asyncio.Queue[bytes] = asyncio.Queue()  # shared with the other listeners
        self._waiting_bytes = 0

    def offer(self, events: bytes) -> None:
        if self._waiting_bytes > BACKLOG_BYTES:
            self.cut_off()
        elif events:
            self._waiting_bytes += len(events)
            self._waiting.put_nowait(events)

    async def take(self) -> bytes:
        events = await self._waiting.get()
        self._waiting_bytes -= len(events)
        return events


class Broadcast:
    def __init__(self, scores: Scores) -> None:
        self.scores = scores
        self.listeners: set[Listener] = set()
        self.verdicts: OrderedDict[str, deque[Verdict]] = OrderedDict()

    def show(self, forecasts: Sequence[Forecast], verdicts: Sequence[Verdict]) -> None:
        events = {
            wanted: b"".join(
                b"data: %b\n\n" % encode(f) for f in forecasts if wanted in (None, f.user)
            )
            for wanted in {listener.user for listener in self.listeners}
        }
        for listener in self.listeners:
            listener.offer(events[listener.user])
        for verdict in verdicts:
            theirs = self.verdicts.pop(verdict.user, None) or deque(maxlen=VERDICTS)
            theirs.append(verdict)
            self.verdicts[verdict.user] = theirs
        while len(self.verdicts) > USERS:
            self.verdicts.popitem(last=False)

    def forget(self, user: str) -> None:
        self.verdicts.pop(user, None)
        self.scores.forget(user)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.listeners.add(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)
