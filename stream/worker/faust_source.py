"""Handing whole fetches to a Faust agent, which would otherwise spend 140 µs on every record.

This file uses private parts of Faust and aiokafka, which is why both are pinned.

All that was fetched while the agent was busy becomes one message, called a poll. When nothing
arrives, there is an empty poll each second. Polls are numbered, and a number is skipped at a
rebalance, at a broken connection and at an offset that the topic does not have. So the agent can
tell from the numbers alone whether it has seen every record since its last seek, and whether they
all came from the same Kafka log. Faust's own seeks and commits are switched off.
"""

import asyncio
import math
import time
from bisect import bisect_left
from collections.abc import Collection, Coroutine, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

import faust
from aiokafka import TopicPartition
from aiokafka.conn import CloseReason
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.errors import (
    CommitFailedError,
    KafkaError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
)
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka.cluster import FAILOVER_S, FETCH_WAIT_MS
from roamcast.stream.kafka.errors import Unreachable
from roamcast.stream.kafka.internals import forbid_topic_creation, make_stop_safe
from roamcast.stream.worker.source import Poll

POLL_RECORDS, POLL_BYTES = 50_000, 8 << 20  # A poll is full once it reaches either of these limits.
# Once a poll has records, the consumer checks this often whether to hand it over.
GLANCE_S = 0.002
# After a fetch from an invalid offset, the consumer pauses this long while the agent is busy.
BACKOFF_S = 0.02


class _Buffered(dict[TopicPartition, Any]):
    """Replaces aiokafka's buffer of fetched data, to return batches in place of records."""

    def __setitem__(self, tp: TopicPartition, fetched: Any) -> None:
        if isinstance(fetched, FetchResult):
            unpacker = fetched._partition_records
            unpacker._records = _Batches(unpacker._records, unpacker.next_fetch_offset)
            unpacker._consumer_record = lambda tp, batch: batch
        super().__setitem__(tp, fetched)


class _Batches(NamedTuple):
    """Stands in for the data of a fetch from `start`, and gives its batches as `_Batch`."""

    fetched: Any
    start: int

    def has_next(self) -> Any:
        return self.fetched.has_next()

    def next_batch(self) -> Any:
        batch = self.fetched.next_batch()
        return batch if batch.is_control_batch else _Batch(batch, self.start)


class _Batch:
    """A batch of records that aiokafka takes for a batch of one: itself.

    aiokafka still checks it and skips it if it was aborted, but spends no Python on each record.
    """

    def __init__(self, batch: Any, start: int) -> None:
        self._batch, self._start, self.offset = batch, start, batch.next_offset - 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __iter__(self) -> Iterator[_Batch]:
        # Like aiokafka, this unpacks before the position moves on, in case it fails.
        self.records = list(self._batch)
        del self.records[: bisect_left(self.records, self._start, key=attrgetter("offset"))]
        self.size_bytes = sum([len(record.value or b"") for record in self.records])
        yield self


class _Thread(driver.AIOKafkaConsumerThread):
    """Runs the consumer, and gathers its fetches into numbered polls.

    Polls are numbered on this thread, where no fetch can overtake a seek.
    """

    next_number = 0
    wanted = True  # Whether the agent is free to take the next poll.
    failure: KafkaError | None = None  # The error of a failed fetch, for `check` to raise.
    _interrupted = False  # Whether the next poll has to skip a number.
    _gathered: dict[int, list[Any]]
    _assignment: object = None

    def _create_consumer(self, loop: Any) -> Any:
        consumer = super()._create_consumer(loop)
        consumer._fetch_max_wait_ms = FETCH_WAIT_MS
        consumer._isolation_level = "read_committed"
        consumer._auto_offset_reset = "none"  # The worker decides where to resume.
        forbid_topic_creation(consumer)
        make_stop_safe(consumer)
        on_closed = consumer._client._on_connection_closed

        def note_closed(connection: Any, reason: int) -> None:
            # The broker that answers next may have lost records, and put others in their place.
            self._interrupted |= reason not in (CloseReason.IDLE_DROP, CloseReason.SHUTDOWN)
            on_closed(connection, reason)

        consumer._client._on_connection_closed = note_closed
        return consumer

    async def on_start(self) -> None:
        await super().on_start()
        self._consumer._fetcher._records = _Buffered()

    async def _fetch_records(
        self, consumer: Any, active: set[TP], timeout: float, **_: Any
    ) -> Poll:
        """Gather fetches until the agent is free, so that they do not grow stale in a queue."""
        deadline = time.monotonic() + timeout
        enough, patience_s = self.transport.gather
        self._gathered, first_at, size_bytes = {}, math.inf, 0
        while (left_s := deadline - time.monotonic()) > 0:
            size = sum(map(len, self._gathered.values()))
            first_at = min(first_at, time.monotonic()) if size else math.inf
            full = size >= POLL_RECORDS or (size and size_bytes >= POLL_BYTES)
            if self.wanted and (
                full or size >= enough or time.monotonic() - first_at >= patience_s
            ):
                break
            if full:
                await asyncio.sleep(GLANCE_S)
                continue
            wait_s = GLANCE_S if size else left_s
            try:
                fetched = await super()._fetch_records(consumer, active, wait_s)
            except KafkaError as failure:  # Faust would crash, and print a traceback.
                self._interrupted = True
                if not isinstance(failure, NoOffsetForPartitionError | OffsetOutOfRangeError):
                    self.failure = failure
                    await asyncio.sleep(left_s)
                elif self.wanted:
                    break
                else:  # The agent may be about to seek.
                    await asyncio.sleep(BACKOFF_S)
                continue
            for tp, batches in fetched.items():
                for batch in filter(attrgetter("records"), batches):
                    self._gathered.setdefault(tp.partition, []).extend(batch.records)
                    size_bytes += batch.size_bytes
            if not self.consumer.flow_active:
                break
        assignment = consumer._subscription.subscription.assignment
        self.next_number += 1 + (self._interrupted or assignment is not self._assignment)
        self._assignment, self._interrupted, self.wanted = assignment, False, False
        assigned = frozenset(tp.partition for tp in consumer.assignment())
        records, self._gathered = self._gathered, {}
        states = {tp.partition: assignment.state_value(tp) for tp in consumer.assignment()}
        read_to = {n: state.position for n, state in states.items() if state.has_valid_position}
        return Poll(self.next_number - 1, assigned, records, read_to)

    async def held(self, partitions: Collection[TopicPartition]) -> dict[int, range]:
        consumer = self._ensure_consumer()
        try:
            async with asyncio.timeout(FAILOVER_S):
                firsts = await consumer.beginning_offsets(partitions)
                ends = await consumer.end_offsets(partitions)
        except TimeoutError:
            raise Unreachable("a partition has no leader") from None
        return {tp.partition: range(firsts[tp], ends[tp]) for tp in partitions}

    async def seek_all(self, offsets: Mapping[TopicPartition, int]) -> int | None:
        consumer = self._ensure_consumer()
        if consumer.assignment() != set(offsets):
            return None
        for tp, offset in offsets.items():
            consumer.seek(tp, offset)
        self._gathered, self._interrupted = {}, False
        return self.next_number

    async def report(self, offsets: Mapping[TopicPartition, int]) -> None:
        consumer = self._ensure_consumer()
        if not offsets.keys() <= consumer.assignment():
            raise CommitFailedError("the partitions have gone to another worker")
        if offsets:
            await consumer.commit(offsets)

    async def check(self) -> None:
        failure, self.failure = self.failure, None
        if failure:
            raise failure
        coordinator = self._consumer._coordinator
        try:
            coordinator.check_errors()
        except KafkaError as error:
            if coordinator._coordination_task.done():
                raise RoamcastError(
                    f"the worker has lost its group ({error}): restart it"
                ) from None
            coordinator.request_rejoin()  # This also replaces a heartbeat that has failed.
            raise

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Do nothing, since Faust would warn about the commits that are switched off."""


class Consumer(driver.Consumer):
    """Replaces Faust's consumer with one that delivers polls, and serves as a `PollSource`."""

    _thread: _Thread

    def want_more(self) -> None:
        """Signal that the agent is free to take the next poll."""
        self._thread.wanted = True

    async def seek_all(self, offsets: Mapping[TopicPartition, int]) -> int | None:
        """Seek to these offsets, and return the number of the first poll from there.

        Returns None instead if the consumer no longer has exactly these partitions.
        """
        return await self._on_thread(self._thread.seek_all(offsets))

    async def report(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Commit offsets to the consumer group. They never decide where a worker resumes."""
        await self._on_thread(self._thread.report(offsets))

    async def held(self, partitions: Collection[TopicPartition]) -> dict[int, range]:
        """Return the offsets that each partition holds now."""
        return await self._on_thread(self._thread.held(partitions))

    async def check(self) -> None:
        """Raise the error that fetching or the group's membership has met, if there is one.

        Faust never asks, and aiokafka does not rejoin the group until its error has been taken.
        """
        if getattr(self._thread._consumer, "_coordinator", None):
            await self._on_thread(self._thread.check())

    async def _on_thread[Result](self, work: Coroutine[Any, Any, Result]) -> Result:
        """Run a coroutine on the consumer's thread, and return its result.

        This bypasses Faust's own queue for such calls, which runs only two at once.
        """
        running = asyncio.run_coroutine_threadsafe(work, self._thread.thread_loop)
        return await asyncio.wrap_future(running)

    def lag(self, offsets: Mapping[TopicPartition, int]) -> int:
        """Return how many records lay beyond these offsets at the last fetch."""
        with suppress(AssertionError):  # A partition may just have been taken away.
            return sum(max(0, (self.highwater(tp) or 0) - at) for tp, at in offsets.items())
        return 0

    def is_spare(self) -> bool:
        """Return whether this consumer has joined the group but has been given no partition."""
        consumer = self._thread._consumer
        subscription = consumer and consumer._subscription.subscription
        return bool(subscription and subscription.assignment and not consumer.assignment())

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: set[TP], timeout: float) -> dict[TP, list[Poll]]:
        poll = await super()._getmany(active_partitions, timeout)
        return {min(active_partitions): [poll]} if active_partitions else {}

    def _to_message(self, tp: TP, record: Poll) -> ConsumerMessage:
        generation = self.app.consumer_generation_id
        return ConsumerMessage(
            *tp, 0, 0.0, 0, None, None, record, None, 0, 1, tp, generation_id=generation
        )

    async def seek_to_committed(self) -> Mapping[TP, int]:
        """Do nothing, since the worker seeks to the offsets in Redis instead."""
        return {}

    def on_buffer_full(self, tp: TP) -> None:
        """Do nothing, since the bounded queue already holds the consumer back.

        Faust would pause the partition, which adds a second's sleep.
        """


class _Transport(driver.Transport):
    Consumer = Consumer
    gather: tuple[int, float]


class _AsItIs(faust.Schema):
    """Passes a poll to the agent without deserialising it."""

    def loads_key(self, app: Any, message: Any, **options: Any) -> None:
        return None

    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


def polls(app: faust.App, topic: str, enough: int, patience_s: float) -> Any:
    """Return a Faust topic that hands `Poll`s to its agents. It must be the app's only topic.

    A poll waits for `enough` records, but for no longer than `patience_s` after the first. This
    replaces the app's transport.
    """
    app.transport = _Transport(app.conf.broker_consumer, app, loop=app.loop)
    app.transport.gather = enough, patience_s
    return app.topic(topic, schema=_AsItIs(), acks=False)
