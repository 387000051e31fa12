"""Publishing events, and reading the forecasts, visits and rejections that result."""

import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import orjson
from aiokafka import AIOKafkaConsumer, TopicPartition

from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.errors import needing
from roamcast.stream.kafka.records import NO_EVENTS, OutgoingRecord, Topic
from roamcast.stream.kafka.sending import Sender
from roamcast.stream.messages.decoding import Decoded

# A subscriber remembers this many ids. A resend comes within a batch or two of the original.
REMEMBERED_IDS = 1_000_000


async def publish(sender: Sender, decoded: Decoded) -> None:
    """Send each event to the locations topic, keyed by its user.

    An event is dated by its time of receipt, or by the time of sending if it has none. Input that
    is not an event is sent too, so that a worker puts it on the rejected topic.
    """
    received_ms = decoded.events.columns.received_ms.tolist()
    events = zip(decoded.events.users, decoded.sources, received_ms, strict=True)
    records = [
        OutgoingRecord("locations", u.encode(), e, None, ms if ms > 0 else None)
        for u, e, ms in events
    ]
    for unusable in decoded.unusable:
        user = decoded.user_of(unusable)
        records.append(OutgoingRecord("locations", user.encode() if user else None, unusable.data))
    await sender.send(records)


async def subscribe(
    cluster: Cluster,
    topic: Topic = "predictions",
    *,
    from_start: bool = False,
    user: str | None = None,
    idle_s: float | None = None,
    started: Callable[[], object] = lambda: None,
) -> AsyncGenerator[list[bytes]]:
    """Yield batches of a topic's JSON messages as they arrive, leaving out resent ones.

    Reading begins at the end of the topic unless `from_start` is set, and `started` is called once
    that position is fixed. `user` selects one user's messages. While none arrive, an empty batch is
    yielded a few times a second. It stops once the topic has had no record, for any user, for
    `idle_s`.
    """
    key = None if user is None else user.encode()
    seen: OrderedDict[int, None] = OrderedDict()
    async with _reading(cluster, topic) as reader:
        if not from_start:
            reader.seek(await reader.ends())
        started()
        heard_at = time.monotonic()
        while idle_s is None or time.monotonic() - heard_at < idle_s:
            fresh = []
            for records in (await reader.fetch()).values():
                heard_at = time.monotonic()
                for record in records:
                    if key not in (None, record.key) or record.value is None:
                        continue
                    message = _rejection(record) if topic == "rejected" else record.value
                    identity = hash(message if topic == "rejected" else _id_of(message))
                    if identity not in seen:
                        seen[identity] = None
                        fresh.append(message)
            while len(seen) > REMEMBERED_IDS:
                seen.popitem(last=False)
            yield fresh


async def all_records(cluster: Cluster, topic: Topic) -> AsyncGenerator[tuple[int, list[Any]]]:
    """Yield all that a topic holds, as pairs of a partition's number and some of its records.

    It stops after the records that existed when it began, even if producers go on writing.
    """
    async with _reading(cluster, topic) as reader:
        ends = await reader.ends()
        while ends := {tp: end for tp, end in ends.items() if await reader.position(tp) < end}:
            for tp, records in (await reader.fetch()).items():
                yield tp.partition, records


async def holds_events(cluster: Cluster) -> bool:
    """Return whether the locations topic holds anything besides markers and ticks."""
    async with aclosing(all_records(cluster, "locations")) as runs:
        async for _, records in runs:
            if any(record.value != NO_EVENTS for record in records):
                return True
    return False


class _Reader:
    """Reads every partition of a topic, and keeps its offsets when the topic gains partitions.

    It assigns the partitions by hand, since aiokafka would otherwise forget every offset then.
    """

    def __init__(self, consumer: AIOKafkaConsumer, name: str) -> None:
        self._consumer, self._name = consumer, name
        self._next_offsets: dict[TopicPartition, int] = {}
        self.position = consumer.position
        partitions = list(consumer.assignment())
        consumer.unsubscribe()
        consumer.assign(partitions)

    async def ends(self) -> dict[TopicPartition, int]:
        return dict(await self._consumer.end_offsets(self._consumer.assignment()))

    def seek(self, offsets: dict[TopicPartition, int]) -> None:
        self._next_offsets = offsets
        for tp, offset in offsets.items():
            self._consumer.seek(tp, offset)

    async def fetch(self) -> dict[TopicPartition, list[Any]]:
        """Return the records that come within a fifth of a second."""
        numbers = self._consumer.partitions_for_topic(self._name) or ()
        partitions = {TopicPartition(self._name, number) for number in numbers}
        if not partitions:  # The topic was deleted, so all that it holds from now on is new.
            self.seek(dict.fromkeys(self._consumer.assignment(), 0))
        elif partitions != self._consumer.assignment():
            self._consumer.assign(partitions)
            self.seek({tp: at for tp, at in self._next_offsets.items() if tp in partitions})
        fetched: dict[TopicPartition, list[Any]] = await self._consumer.getmany(timeout_ms=200)
        self._next_offsets |= {tp: records[-1].offset + 1 for tp, records in fetched.items()}
        return fetched


@asynccontextmanager
async def _reading(cluster: Cluster, topic: Topic) -> AsyncIterator[_Reader]:
    await cluster.create_topics(reads=[topic], writes=())
    name = cluster.topic(topic)
    with needing("Read", name):
        async with cluster.consumer(name) as consumer:
            yield _Reader(consumer, name)


def _id_of(message: bytes) -> str:
    return str(orjson.loads(message)["id"])


def _rejection(record: Any) -> bytes:
    """Return a rejected record as JSON, with its headers as fields and its value as `event`."""
    headers = {name: value.decode() for name, value in record.headers}
    return orjson.dumps({**headers, "event": record.value.decode(errors="backslashreplace")})
