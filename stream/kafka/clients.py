"""Publishing events and subscribing to what comes of them."""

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

REMEMBERED_IDS = 1_000_000  # a resend comes within a batch or two of the original


async def publish(sender: Sender, decoded: Decoded) -> None:
    """Send each event, keyed by its user and dated by its receipt, or else by now.

    What is not an event goes too, without a key, so that the rejected topic has it.
    """
    received_ms = decoded.events.columns.received_ms.tolist()
    events = zip(decoded.events.users, decoded.sources, received_ms, strict=True)
    records = [
        OutgoingRecord("locations", u.encode(), e, None, ms if ms > 0 else None)
        for u, e, ms in events
    ]
    records += [OutgoingRecord("locations", None, unusable.data) for unusable in decoded.unusable]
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
    """JSON messages as they arrive, each id once, until there has been none for `idle_s`.

    While none come, there is an empty batch a few times a second.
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
    """What a topic holds, a run of one partition at a time. It ends even if producers go on."""
    async with _reading(cluster, topic) as reader:
        ends = await reader.ends()
        while ends := {tp: end for tp, end in ends.items() if await reader.position(tp) < end}:
            for tp, records in (await reader.fetch()).items():
                yield tp.partition, records


async def holds_events(cluster: Cluster) -> bool:
    async with aclosing(all_records(cluster, "locations")) as runs:
        async for _, records in runs:
            if any(record.value != NO_EVENTS for record in records):
                return True
    return False


class _Reader:
    """Reads every partition of a topic, and keeps its place when the topic gains more.

    aiokafka would then forget its place in all of them, unless partitions are assigned by hand.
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
    headers = {name: value.decode() for name, value in record.headers}
    return orjson.dumps({**headers, "event": record.value.decode(errors="backslashreplace")})
