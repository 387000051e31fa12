"""Publishing events, and reading the forecasts, visits and rejections that result."""

import asyncio
import logging
import re
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from typing import Any

import orjson
from aiokafka import AIOKafkaConsumer, TopicPartition

from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka.cluster import FAILOVER_S, Cluster
from roamcast.stream.kafka.errors import Unreachable, needing
from roamcast.stream.kafka.records import NO_EVENTS, OutgoingRecord, Topic
from roamcast.stream.kafka.sending import Sender
from roamcast.stream.messages.decoding import Decoded

log = logging.getLogger("roamcast.subscribe")

# A subscriber remembers this many ids. A resend comes within a batch or two of the original.
REMEMBERED_IDS = 1_000_000
STORE_S = 1.0  # How often a group's position is stored while it moves.
# Kafka expires each partition's offset on its own, so one that stands still is stored again too.
RENEW_S = 60.0
PATIENCE_S = 5.0  # How long a running subscriber waits for Kafka to store its position.

Offsets = dict[TopicPartition, int]  # The offset of the next record in each partition.
_Message = tuple[bytes, TopicPartition, int]  # A message, with its partition and offset.


class Batch:
    """Some messages from a topic. A group's position passes only those that have been dealt with.

    Iterating over it passes each message once the next is asked for. A caller that deals with all
    of them at once reads `messages` instead, and then calls `finish`.
    """

    def __init__(self, fresh: list[_Message], handled: Offsets, end: Offsets) -> None:
        self._fresh, self._handled, self._end = fresh, handled, end

    def __iter__(self) -> Iterator[bytes]:
        for message, tp, offset in self._fresh:
            yield message
            self._handled[tp] = offset + 1
        self.finish()

    @property
    def messages(self) -> list[bytes]:
        """All the batch's messages."""
        return [message for message, _, _ in self._fresh]

    def finish(self) -> None:
        """Pass the whole batch, with the records that were left out of it."""
        self._handled |= self._end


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
    group: str | None = None,
    user: str | None = None,
    idle_s: float | None = None,
    started: Callable[[], object] = lambda: None,
) -> AsyncGenerator[Batch]:
    """Yield batches of a topic's JSON messages as they arrive, leaving out resent ones.

    Reading begins where `group` left off, or else at the end of the topic unless `from_start` is
    set, and `started` is called once that position is fixed. Finish with each batch before taking
    another.

    `user` selects one user's messages. While none arrive, an empty batch is yielded a few times a
    second. It stops once the topic has had no record, for any user, for `idle_s`.
    """
    if group is not None and not re.fullmatch(r"[\w.-]{1,200}", group, re.A):
        raise RoamcastError("--group must be 1 to 200 letters, digits, '.', '_' and '-'")
    # No namespace holds a colon, so this cannot name the group of any namespace's workers.
    suffix = f":{group}" if group else ""
    key = None if user is None else user.encode()
    seen: OrderedDict[int, None] = OrderedDict()
    async with _reading(cluster, topic, suffix and cluster.namespace + suffix) as reader:
        if not (group and await reader.resume(await cluster.published(topic, suffix))):
            if not from_start:
                reader.seek(await reader.ends())
            if group:  # Kafka may have expired it, which looks the same as a new group.
                where = "oldest message" if from_start else "end"
                log.warning("group %s has no stored position, and starts at the %s", group, where)
        handled = dict(reader.offsets)
        async with _storing(reader, handled) if group else nullcontext() as storing:
            started()
            quiet_s = 0.0  # This leaves out the caller's time, in which records may have come.
            while idle_s is None or quiet_s < idle_s:
                if storing and storing.done():
                    storing.result()
                asked_at = time.monotonic()
                fetched = await reader.fetch()
                quiet_s = 0.0 if fetched else quiet_s + time.monotonic() - asked_at
                fresh = _unseen(fetched, topic, key, seen)
                yield Batch(fresh, handled, dict(reader.offsets))


async def keys_on(
    cluster: Cluster, topic: Topic, started: Callable[[], object]
) -> AsyncGenerator[set[str]]:
    """Yield the keys of a topic's new records as they arrive. `started` is as for `subscribe`."""
    async with _reading(cluster, topic) as reader:
        reader.seek(await reader.ends())
        started()
        while True:
            runs = (await reader.fetch()).values()
            yield {
                record.key.decode(errors="replace") for run in runs for record in run if record.key
            }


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
        self.offsets: Offsets = {}
        self.position = consumer.position
        consumer.assign(self._partitions())

    async def beginnings(self) -> Offsets:
        return dict(await self._consumer.beginning_offsets(self._consumer.assignment()))

    async def ends(self) -> Offsets:
        return dict(await self._consumer.end_offsets(self._consumer.assignment()))

    def seek(self, offsets: Offsets) -> None:
        """Go to these offsets, and to the start of any other partition, which must be new."""
        self.offsets = {tp: offsets.get(tp, 0) for tp in self._consumer.assignment()}
        for tp, offset in self.offsets.items():
            self._consumer.seek(tp, offset)

    async def resume(self, stored: dict[int, int]) -> bool:
        """Go to the group's offsets from `Cluster.published`, and return whether it has any."""
        # There, 0 may mean that nothing is stored. The consumer's own answer would not do alone,
        # since it also finds nothing while the group's coordinator is loading.
        first = TopicPartition(self._name, 0)
        if not any(stored.values()) and await self._consumer.committed(first) is None:
            return False
        offsets = {TopicPartition(self._name, number): at for number, at in stored.items()}
        beginnings, ends = await self.beginnings(), await self.ends()
        self._report_deleted(offsets, beginnings)
        for tp, oldest in beginnings.items():
            at = offsets.get(tp, 0)
            if at > ends[tp]:
                log.warning(
                    "partition %d of %s has lost records: reading it again", tp.partition, tp.topic
                )
            offsets[tp] = at if oldest <= at <= ends[tp] else oldest
        self.seek(offsets)
        return True

    async def store(self, offsets: Offsets, patience_s: float) -> bool:
        """Commit the group's offsets, and return whether Kafka took them in time."""
        assigned = self._consumer.assignment()
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):  # aiokafka would try for ever.
                await self._consumer.commit({tp: offsets.get(tp, 0) for tp in assigned})
                return True
        return False

    async def fetch(self) -> dict[TopicPartition, list[Any]]:
        """Return the records that come within a fifth of a second."""
        partitions = self._partitions()
        if not partitions:  # The topic was deleted, so all that it holds from now on is new.
            self.seek({})
        elif partitions != self._consumer.assignment():
            self._consumer.assign(partitions)
            self.seek(self.offsets)
        fetched: dict[TopicPartition, list[Any]] = await self._consumer.getmany(timeout_ms=200)
        # Transactions leave holes too, so only the broker can say whether records are missing.
        firsts = {tp: records[0].offset for tp, records in fetched.items()}
        if holes := {tp: at for tp, at in firsts.items() if at > self.offsets[tp]}:
            beginnings = await self.beginnings()
            self._report_deleted(self.offsets, {tp: min(holes[tp], beginnings[tp]) for tp in holes})
        self.offsets |= {tp: records[-1].offset + 1 for tp, records in fetched.items()}
        return fetched

    def _partitions(self) -> set[TopicPartition]:
        numbers = self._consumer.partitions_for_topic(self._name) or ()
        return {TopicPartition(self._name, number) for number in numbers}

    def _report_deleted(self, wanted: Offsets, oldest: Offsets) -> None:
        if n := sum(max(at - wanted.get(tp, 0), 0) for tp, at in oldest.items()):
            log.warning("retention has deleted %s unread records of %s", f"{n:,}", self._name)


@asynccontextmanager
async def _reading(cluster: Cluster, topic: Topic, group_id: str = "") -> AsyncIterator[_Reader]:
    """Yield a reader that stands at the topic's oldest records.

    It keeps its offsets in the consumer group `group_id`, if there is one, but never joins it. So
    it need not wait for the session of a subscriber that was killed to run out.
    """
    await cluster.create_topics(reads=[topic], writes=())
    name = cluster.topic(topic)
    consumer = cluster.consumer(group_id=group_id or None)
    consumer.assign([TopicPartition(name, 0)])  # This makes it learn of the rest as it starts.
    with needing("Read", name, group_id):
        async with consumer:
            reader = _Reader(consumer, name)
            reader.seek(await reader.beginnings())
            yield reader


@asynccontextmanager
async def _storing(reader: _Reader, handled: Offsets) -> AsyncIterator[asyncio.Task[None]]:
    """Store `handled` as the group's position before the block, as it changes, and afterwards.

    Yields the task that does so, which ends only if it fails.
    """

    async def keep_storing(stored: Offsets) -> None:
        stored_at = time.monotonic()
        while True:
            await asyncio.sleep(STORE_S)
            offsets = dict(handled)  # Another thread may be moving it on.
            is_due = offsets != stored or time.monotonic() - stored_at > RENEW_S
            if is_due and await reader.store(offsets, PATIENCE_S):
                stored, stored_at = offsets, time.monotonic()

    if not await reader.store(handled, FAILOVER_S):
        raise Unreachable("Kafka does not store the group's position: check its brokers")
    task = asyncio.create_task(keep_storing(dict(handled)))
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not await reader.store(dict(handled), PATIENCE_S):
            log.warning("Kafka did not store the group's last position: some messages may repeat")


def _unseen(
    fetched: dict[TopicPartition, list[Any]],
    topic: Topic,
    key: bytes | None,
    seen: OrderedDict[int, None],
) -> list[_Message]:
    """Return the messages that are not in `seen`, and add them to it. `key` selects one user's."""
    fresh = []
    for tp, records in fetched.items():
        for record in records:
            if key not in (None, record.key) or record.value is None:
                continue
            message = _rejection(record) if topic == "rejected" else record.value
            identity = hash(message if topic == "rejected" else _id_of(message))
            if identity not in seen:
                seen[identity] = None
                fresh.append((message, tp, record.offset))
    while len(seen) > REMEMBERED_IDS:
        seen.popitem(last=False)
    return fresh


def _id_of(message: bytes) -> str:
    return str(orjson.loads(message)["id"])


def _rejection(record: Any) -> bytes:
    """Return a rejected record as JSON, with its headers as fields and its value as `event`."""
    headers = {name: value.decode() for name, value in record.headers}
    return orjson.dumps({**headers, "event": record.value.decode(errors="backslashreplace")})
