"""Sending records to a namespace's topics, in batches."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import lru_cache

from aiokafka import AIOKafkaProducer, errors
from aiokafka.partitioner import murmur2

from roamcast.models.errors import RoamcastError
from roamcast.stream import clock
from roamcast.stream.kafka import receipt
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.errors import Unreachable, needing
from roamcast.stream.kafka.internals import abandon, forbid_topic_creation
from roamcast.stream.kafka.records import OutgoingRecord, Topic

BATCH_BYTES = 256 << 10
# One batch may take this long, which is enough for a partition to get a new leader.
PATIENCE_S = 60.0
# Retrying cannot cure these errors.
_REFUSALS = (
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTimestampError,
)


class Sender:
    """Sends records through a Kafka producer, which it replaces after a failure.

    The producer is idempotent, so its own retries never write a record twice.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._producer: AIOKafkaProducer | None = None
        self._starting = asyncio.Lock()

    async def partitions(self, topic: Topic, at_least: int = 0) -> int:
        """Return how many partitions a topic has, or raise if it has fewer than `at_least`."""
        name = self._cluster.topic(topic)
        async with self._producing(name) as producer:
            found = len(await producer.partitions_for(name))
            if found < at_least:  # Some may just have been added.
                await self._refresh(producer)
                found = len(await producer.partitions_for(name))
        if found < at_least:
            raise RoamcastError(
                f"{name} has {found} partitions, and the state in Redis has {at_least}: "
                "add partitions to the topic"
            )
        return found

    async def missing(self, topics: Sequence[Topic]) -> list[str]:
        """Ask the brokers which of these topics are gone, or hidden from this client."""
        names = list(map(self._cluster.topic, topics))
        async with self._producing(names[0]) as producer:
            for name in names:
                producer.client.add_topic(name)
            await self._refresh(producer)
            return [name for name in names if name not in producer.client.cluster.topics()]

    async def send(self, records: Iterable[OutgoingRecord]) -> None:
        """Send records, and return once the broker has them all. Those of one key stay in order."""
        counts: dict[Topic, int] = {}
        queues: defaultdict[tuple[Topic, int], list[OutgoingRecord]] = defaultdict(list)
        for record in records:
            partition = record.partition
            if partition is None:
                if record.topic not in counts:
                    counts[record.topic] = await self.partitions(record.topic)
                partition = partition_of(record.key or b"", counts[record.topic])
            queues[record.topic, partition].append(record)
        sends = (self._send_queue(*target, queue) for target, queue in queues.items())
        failures = list(filter(None, await asyncio.gather(*sends, return_exceptions=True)))
        # The first failure closes the producer, so raise that one rather than `ProducerClosed`.
        if failures:
            raise min(failures, key=lambda failure: isinstance(failure, errors.ProducerClosed))

    async def aclose(self) -> None:
        """Disconnect from the brokers. Any send that has not returned yet fails."""
        producer, self._producer = self._producer, None
        if producer:
            await abandon(producer)

    async def _send_queue(self, topic: Topic, partition: int, queue: list[OutgoingRecord]) -> None:
        """Send records to one partition in order, one batch at a time."""
        await self.partitions(topic, at_least=partition + 1)
        name, now_ms, sent = self._cluster.topic(topic), clock.now_ms(), 0
        while sent < len(queue):
            async with self._producing(name) as producer:
                # Filling batches here costs a tenth as much as calling the producer's own `send`.
                batch = producer.create_batch()
                while sent < len(queue):
                    r = queue[sent]
                    timestamp, headers = r.received_ms, list(r.headers)
                    if timestamp and timestamp < now_ms - receipt.MAX_AGE_MS:
                        headers.append(receipt.header(timestamp))
                        timestamp = None
                    if not batch.append(
                        timestamp=timestamp, key=r.key, value=r.value, headers=headers
                    ):
                        break
                    sent += 1
                await (await producer.send_batch(batch, name, partition=partition))

    async def _refresh(self, producer: AIOKafkaProducer) -> None:
        if not await producer.client.force_metadata_update():
            raise errors.KafkaConnectionError

    @asynccontextmanager
    async def _producing(self, name: str) -> AsyncIterator[AIOKafkaProducer]:
        """Lend the producer for one request about the topic `name`, and explain its failures.

        A failure leaves a gap in the producer's sequence numbers, so the next request gets a new
        producer.
        """
        producer = None
        try:
            with needing("Write", name):
                async with asyncio.timeout(PATIENCE_S):
                    yield (producer := self._producer or await self._start())
        except (errors.KafkaError, RoamcastError, TimeoutError) as failure:
            # A refresh that reached no broker must not fail the sends that are waiting for one.
            if producer is self._producer and not isinstance(failure, errors.KafkaConnectionError):
                await self.aclose()
            if isinstance(failure, _REFUSALS):
                raise RoamcastError(
                    f"the broker refuses records for {name} ({type(failure).__name__}): "
                    "correct the topic's limits, and run again"
                ) from None
            if isinstance(failure, errors.KafkaConnectionError):
                raise await self._cluster.unreachable() from None
            if isinstance(failure, TimeoutError):
                raise Unreachable(
                    f"Kafka has taken no record for {name} in {PATIENCE_S:.0f} s: check that the "
                    "topic exists, and that enough of its replicas are up"
                ) from None
            raise

    async def _start(self) -> AIOKafkaProducer:
        async with self._starting:
            if self._producer is None:
                producer = AIOKafkaProducer(
                    **self._cluster.options, enable_idempotence=True, max_batch_size=BATCH_BYTES
                )
                forbid_topic_creation(producer)
                try:
                    await producer.start()
                except BaseException:
                    await abandon(producer)
                    raise
                self._producer = producer
            return self._producer


@asynccontextmanager
async def sender(
    cluster: Cluster, topics: tuple[Topic, ...] = ("locations",)
) -> AsyncIterator[Sender]:
    """Open a `Sender` that will write to these topics, which are created if they are missing."""
    await cluster.create_topics(writes=topics)
    async with aclosing(Sender(cluster)) as opened:
        yield opened


@lru_cache(maxsize=1 << 17)
def partition_of(key: bytes, partitions: int) -> int:
    """Return the partition that Java's producer would send a key to."""
    return (int(murmur2(key)) & 0x7FFFFFFF) % partitions
