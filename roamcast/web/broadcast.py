"""Delivery of forecasts and corrections to streaming clients."""

import asyncio
import re
import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

from roamcast.models.units import HOUR_MS
from roamcast.stream import clock
from roamcast.stream.messages.encoding import encode, to_epoch_ms
from roamcast.stream.messages.schema import Correction, Enroute, Forecast
from roamcast.stream.monitoring.accuracy import Scores

Stream = Literal["predictions", "enroute", "corrections"]

BACKLOG_BYTES = 16 << 20  # A listener with more unsent bytes than this is disconnected.
# How much of each stream is remembered, and for how long. It must fit well within a backlog.
MEMORY_BYTES, MEMORY_MS = 8 << 20, HOUR_MS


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


class _Event(NamedTuple):
    """One server-sent event, as a stream's memory holds it."""

    number: int
    user: str
    sent_ms: int
    time_ms: int  # The time of the record itself.
    text: bytes


class Memory:
    """Numbers a stream's events, and keeps the latest for clients that come back.

    An id is this memory's random name and the event's number, so no other memory takes it for one
    of its own.
    """

    def __init__(self) -> None:
        self._name = secrets.token_hex(8)
        self._events: deque[_Event] = deque()
        self._bytes = 0
        self._newest = self._dropped = 0  # The numbers of the last events added and dropped.

    @property
    def last_id(self) -> bytes:
        """The id that a client holds once it has had every event so far."""
        return f"{self._name}-{self._newest}".encode()

    def add(self, records: Sequence[Forecast | Enroute | Correction]) -> list[_Event]:
        """Remember records, and return them as events."""
        events, now_ms = [], clock.now_ms()
        for record in records:
            self._newest += 1
            # The id comes last, so that a client that reads lines never has it without the data.
            text = b"data: %b\nid: %b\n\n" % (encode(record), self.last_id)
            events.append(_Event(self._newest, record.user, now_ms, to_epoch_ms(record.time), text))
            self._bytes += len(text)
        self._events += events
        self._trim()
        return events

    def after(self, last_id: str) -> list[_Event] | None:
        """Return the events that followed an id, or None if some may be missing."""
        self._trim()
        ours = re.fullmatch(rf"{self._name}-([0-9]{{1,18}})", last_id)
        if not ours or not self._dropped <= (number := int(ours[1])) <= self._newest:
            return None
        return [event for event in self._events if event.number > number]

    def users(self) -> set[str]:
        """Return the users who have events here."""
        return {event.user for event in self._events}

    def forget(self, erased_ms: Mapping[str, int]) -> None:
        """Drop these users' events that were sent, or are dated, up to their time of erasure.

        The date catches a record that was still on its way through Kafka at that time.
        """
        self._events = deque(
            event
            for event in self._events
            if event.user not in erased_ms
            or min(event.sent_ms, event.time_ms) > erased_ms[event.user]
        )
        self._bytes = sum(len(event.text) for event in self._events)

    def _trim(self) -> None:
        events, oldest_ms = self._events, clock.now_ms() - MEMORY_MS
        while events and (self._bytes > MEMORY_BYTES or events[0].sent_ms < oldest_ms):
            event = events.popleft()
            self._bytes, self._dropped = self._bytes - len(event.text), event.number


class Broadcast:
    """Sends records to listeners, and holds the `scores` of the forecasts that have passed."""

    def __init__(self, scores: Scores) -> None:
        self.scores = scores
        self.listeners: set[Listener] = set()
        # A stream has no memory until someone listens, since nobody could hold one of its ids.
        self.memories: dict[Stream, Memory] = {}

    def send(self, stream: Stream, records: Sequence[Forecast | Enroute | Correction]) -> None:
        """Remember each record, and queue it for the listeners to its stream who want it."""
        if stream not in self.memories:
            return
        added = self.memories[stream].add(records)
        listeners = [listener for listener in self.listeners if listener.stream == stream]
        events = {user: _text_for(user, added) for user in {each.user for each in listeners}}
        for listener in listeners:
            listener.offer(events[listener.user])

    def forget(self, user: str) -> None:
        """Drop the user's remembered events, and their forecasts that are not yet scored."""
        for memory in self.memories.values():
            memory.forget({user: clock.now_ms()})
        self.scores.forget(user)

    def interrupt(self, stream: Stream) -> None:
        """Note that a stream's records no longer arrive.

        Its listeners are disconnected and its memory is dropped, so they hear of the gap when they
        come back.
        """
        self.memories.pop(stream, None)
        for listener in self.listeners:
            if listener.stream == stream:
                listener.cut_off()

    def send_position(self, listener: Listener) -> None:
        """Queue the stream's latest id, so that a listener who has had no event can resume too."""
        if memory := self.memories.get(listener.stream):
            listener.offer(b"event: position\nid: %b\n\n" % memory.last_id)

    @contextmanager
    def listening(self, listener: Listener, last_id: str = "") -> Iterator[None]:
        """Send records to a listener for the duration of the block.

        With `last_id`, first send the events that followed it, or else say that there is a gap.
        """
        memory = self.memories.setdefault(listener.stream, Memory())
        missed = memory.after(last_id) if last_id else []
        if missed is None:
            # A browser drops an event that has no data field. Without a colon, the field is valid
            # and empty, and a client that takes every `data:` line for a record passes over it.
            listener.offer(b"event: gap\ndata\nid: %b\n\n" % memory.last_id)
        else:
            listener.offer(_text_for(listener.user, missed))
            self.send_position(listener)
        self.listeners.add(listener)
        try:
            yield
        finally:
            self.listeners.remove(listener)


def _text_for(user: str | None, events: Sequence[_Event]) -> bytes:
    return b"".join(event.text for event in events if user in (None, event.user))
