"""A clock, a topic and a sender in memory, for driving the worker's loop one poll at a time."""

import asyncio
from types import SimpleNamespace

from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.loop import Worker
from roamcast.stream.worker.source import Poll
from tests.support.helpers import NOW_MS, records


class ManualClock:
    """A clock that moves only when it is told to, or when someone sleeps on it."""

    def __init__(self):
        self.elapsed_s = 0.0

    def now_ms(self):
        return NOW_MS + round(1000 * self.elapsed_s)

    def monotonic_s(self):
        return self.elapsed_s

    async def sleep(self, seconds):
        self.elapsed_s += seconds


class InMemoryKafka:
    """One partition of the locations topic, as a `PollSource`; and the topics that a worker writes.

    It stands in for the worker's cluster and its sender too.
    """

    def __init__(self, clock):
        self._clock = clock
        self.log, self.sent, self.committed = [], [], 0
        self.send_failure = None
        self._position = self._next_poll = 0

    def append(self, events, received_ms=NOW_MS):
        for record in records(events, len(self.log)):
            record.timestamp = received_ms
            self.log.append(record)

    def append_sent(self, outgoing, received_ms):
        for sent in outgoing:
            self.append([sent.value], received_ms)
            self.log[-1].key, self.log[-1].headers = sent.key, sent.headers

    def interrupt(self):
        """Skip a poll's number, as a rebalance or a broken connection does."""
        self._next_poll += 1

    def poll(self):
        fetched, self._position = self.log[self._position :], len(self.log)
        self._next_poll += 1
        return Poll(self._next_poll - 1, frozenset([0]), {0: fetched} if fetched else {})

    async def held(self, partitions):
        return {0: range(len(self.log))}

    async def seek_all(self, offsets):
        (self._position,) = offsets.values()
        return self._next_poll

    async def report(self, offsets):
        for offset in offsets.values():
            self.committed = offset

    def lag(self, offsets):
        return sum(len(self.log) - offset for offset in offsets.values())

    def topic(self, name):
        return name

    async def published(self, topic, group_suffix):
        return {0: self.committed}

    async def send(self, outgoing):
        self.sent += (outgoing := list(outgoing))
        self.append_sent([r for r in outgoing if r.topic == "locations"], self._clock.now_ms())
        if failure := self.send_failure:
            self.send_failure = None
            raise failure


def driven(job, kafka):
    """Return a worker for the job, and a function that has it handle the next few polls."""
    worker = Worker(job, kafka, kafka, Monitor(), None)

    async def handle(polls):
        for _ in range(polls):
            await worker.handle(kafka.poll(), kafka)
            await asyncio.sleep(0)  # The worker reports its offsets in the background.

    return SimpleNamespace(monitor=worker.monitor, run=lambda polls=3: asyncio.run(handle(polls)))
