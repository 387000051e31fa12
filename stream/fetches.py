"""Whole fetches for a Faust agent, which would otherwise spend 140 µs on every record.

This is the only file that touches private parts of Faust and aiokafka, and why both are pinned.

Each poll of the consumer becomes one message, an empty poll too. Polls are numbered, and a
rebalance skips a number, so the agent can tell from the numbers alone whether it has seen
everything since its last `seek`. Faust's own seeks and commits are switched off.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import faust
from aiokafka import TopicPartition
from aiokafka.consumer.fetcher import FetchResult
from aiokafka.errors import IllegalStateError, KafkaError
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from roamcast.stream.kafka import FETCH_WAIT_MS


class Poll(NamedTuple):
    number: int
    assigned: frozenset[int]
    records: dict[int, list[Any]]  # by partition


class _Buffered(dict[TopicPartition, Any]):
    """aiokafka's fetched data. Records stay as its C parser made them: a copy costs 1 µs each."""

    def __setitem__(self, tp: TopicPartition, fetched: Any) -> None:
        if isinstance(fetched, FetchResult):
            fetched._partition_records._consumer_record = lambda tp, record: record
        super().__setitem__(tp, fetched)


class _Thread(driver.AIOKafkaConsumerThread):
    """Numbers are given on the consumer's own thread, where no fetch can overtake a seek."""

    next_number = 0
    _assignment: object = None

    def _create_consumer(self, loop: Any) -> Any:
        consumer = super()._create_consumer(loop)
        consumer._fetch_max_wait_ms = FETCH_WAIT_MS
        consumer._isolation_level = "read_committed"
        return consumer

    async def on_start(self) -> None:
        await super().on_start()
        self._consumer._fetcher._records = _Buffered()

    async def _fetch_records(self, consumer: Any, active: set[TP], **limits: Any) -> Any:
        fetched = await super()._fetch_records(consumer, active, **limits)
        assignment = consumer._subscription.subscription.assignment
        self.next_number += 1 + (assignment is not self._assignment)
        self._assignment = assignment
        assigned = frozenset(tp.partition for tp in consumer.assignment())
        records = {tp.partition: records for tp, records in fetched.items()}
        return Poll(self.next_number - 1, assigned, records)

    async def seek_all(self, offsets: Mapping[TopicPartition, int]) -> int | None:
        consumer = self._ensure_consumer()
        if consumer.assignment() != set(offsets):
            return None
        for tp, offset in offsets.items():
            consumer.seek(tp, offset)
        return self.next_number

    async def report(self, offsets: Mapping[TopicPartition, int]) -> None:
        with suppress(KafkaError, IllegalStateError):
            await self._ensure_consumer().commit(offsets)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would warn of commits that it no longer makes."""


class Consumer(driver.Consumer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The agent sets this when it is free. A poll taken any sooner would only grow stale.
        self.wanted = asyncio.Event()

    async def seek_all(self, offsets: Mapping[TopicPartition, int]) -> int | None:
        """Returns the number of the first poll from there, or None if the assignment has changed."""
        number: int | None = await self._thread.call_thread(self._thread.seek_all, offsets)
        return number

    async def report(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Commit offsets to the group, for tools that show lag. Nothing reads them back."""
        await self._thread.call_thread(self._thread.report, offsets)

    def _new_consumer_thread(self) -> _Thread:
        return _Thread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: set[TP], timeout: float) -> dict[TP, list[Poll]]:
        with suppress(TimeoutError):  # a rebalance can drop a poll before the agent sees it
            await asyncio.wait_for(self.wanted.wait(), timeout)
        self.wanted.clear()
        poll = await super()._getmany(active_partitions, timeout)
        return {min(active_partitions): [poll]} if active_partitions else {}

    def _to_message(self, tp: TP, record: Poll) -> ConsumerMessage:
        generation = self.app.consumer_generation_id
        return ConsumerMessage(
            *tp, 0, 0.0, 0, None, None, record, None, 0, 1, tp, generation_id=generation
        )

    async def seek_to_committed(self) -> Mapping[TP, int]:
        return {}

    def on_buffer_full(self, tp: TP) -> None:
        """The bounded queue already holds the consumer back; pausing would add a second's sleep."""


class _Transport(driver.Transport):
    Consumer = Consumer


class _AsItIs(faust.Schema):
    def loads_key(self, app: Any, message: Any, **options: Any) -> None:
        return None

    def loads_value(self, app: Any, message: Any, **options: Any) -> Any:
        return message.value


def polls(app: faust.App, topic: str) -> Any:
    """A topic whose agents are handed `Poll`s. It must be the app's only one."""
    app.transport = _Transport(app.conf.broker_consumer, app, loop=app.loop)
    return app.topic(topic, schema=_AsItIs(), acks=False)
