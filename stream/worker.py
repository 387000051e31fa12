"""The Faust worker: one agent that takes each poll through commit, send and trim."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import AsyncIterable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import faust
import numpy as np
import redis
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from roamcast.models.crowd import Crowd
from roamcast.models.settings import RoamcastError, Settings
from roamcast.models.units import DAY_MS
from roamcast.state.redis_store import FeedPosition, Fenced, RedisStore
from roamcast.stream import fetches, kafka
from roamcast.stream.engine import Engine
from roamcast.stream.events import decode
from roamcast.stream.fetches import Poll
from roamcast.stream.partition import Partition
from roamcast.stream.summary import Summary

RETRY_S = 1.0
CHORES_S = 1.0
STOP_S = 20.0  # for the batch in hand; after that, its outbox is left to the next start

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self,
        settings: Settings,
        cluster: kafka.Cluster,
        store: RedisStore,
        sender: kafka.Sender,
        heartbeat: Path | None,
    ) -> None:
        self.summary = Summary()
        self._settings, self._cluster, self._store, self._sender = settings, cluster, store, sender
        self._heartbeat = heartbeat
        self._partitions: dict[int, Partition] = {}
        self._crowd = Crowd()
        self._feeds: dict[int, FeedPosition] = {}
        self._next_poll: int | None = None  # None until the consumer is where Redis says
        self._chores_at = 0.0

    async def handle(self, poll: Poll, consumer: fetches.Consumer) -> None:
        """Whatever fails, the cure is the same: drop what is in memory, and resume from Redis."""
        try:
            if self._next_poll is None or poll.number > self._next_poll:
                await self._resume(poll.assigned, consumer)
            elif poll.number == self._next_poll:
                self._next_poll += 1
                for number, records in poll.records.items():
                    partition = self._partitions[number]
                    if records[0].offset < partition.stored.offset:
                        log.warning("partition %d has lost records or been made anew", number)
                    self.summary.add(partition.apply(records))
                await self._flush()
                if time.monotonic() >= self._chores_at:
                    await self._do_chores(consumer)
        except (Fenced, KafkaError, redis.RedisError) as failure:
            log.warning("%s: %s; resuming from Redis", type(failure).__name__, failure)
            self._next_poll = None
            await asyncio.sleep(RETRY_S)

    async def _do_chores(self, consumer: fetches.Consumer) -> None:
        """Read what other workers have added to the crowd, and show how far this one is."""
        self._chores_at = time.monotonic() + CHORES_S
        for number in self._store.partitions():
            if number not in self._partitions:
                position = self._feeds.get(number, FeedPosition())
                tallies, self._feeds[number] = self._store.news(number, position)
                for tally in tallies:
                    self._crowd.absorb(tally)
        await consumer.report(self._offsets())
        if self._heartbeat:
            self._heartbeat.touch()

    async def _resume(self, assigned: frozenset[int], consumer: fetches.Consumer) -> None:
        self._next_poll = None
        self._store.check(self._settings)
        self._crowd = Crowd()
        self._partitions = {
            number: Partition(number, self._store, self._settings, self._crowd)
            for number in sorted(assigned)
        }
        # After the claims, so that nothing can be added to a share of ours once it is read.
        for number in self._store.partitions():
            share, self._feeds[number] = self._store.share(number)
            self._crowd.absorb(share)
        await self._flush()
        self._next_poll = await consumer.seek_all(self._offsets())
        log.info("working on partitions %s", sorted(assigned))

    async def _flush(self) -> None:
        waiting = [partition for partition in self._partitions.values() if partition.unsent]
        if waiting:
            await self._sender.send(record for partition in waiting for record in partition.unsent)
            for partition in waiting:
                partition.sent()

    def _offsets(self) -> dict[TopicPartition, int]:
        topic = self._cluster.topic("locations")
        return {TopicPartition(topic, n): p.stored.offset for n, p in self._partitions.items()}


class _App(faust.App):
    logger = logging.getLogger("faust.app")

    class BootStrategy(faust.App.BootStrategy):
        enable_kafka_producer = False
        enable_web = False  # it would listen on every interface


async def run(
    settings: Settings,
    cluster: kafka.Cluster,
    state_url: str,
    session_timeout_s: float,
    heartbeat: Path | None = None,
) -> Summary:
    """Work until SIGTERM or SIGINT, and return the totals of this run."""
    store = RedisStore(state_url, cluster.namespace)
    _warm_up(settings)
    stopping = asyncio.Event()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop_signal, stopping.set)

    async with AsyncExitStack() as stack:
        while not stopping.is_set():
            try:
                store.check(settings)
                sender = await stack.enter_async_context(kafka.sender(cluster))
            except redis.AuthenticationError:
                raise RoamcastError("Redis refused the password: correct --state") from None
            except (redis.RedisError, kafka.Unreachable) as failure:
                log.warning("waiting: %s", failure)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), 3 * RETRY_S)
            else:
                worker = Worker(settings, cluster, store, sender, heartbeat)
                await _serve(worker, _app(cluster, session_timeout_s), cluster, stopping)
                return worker.summary
    return Summary()


def _warm_up(settings: Settings) -> None:
    """Have Numba and the time zones load now, rather than under the first real batch."""
    stay = b'{"user": "-", "time": %d, "until": %d, "lat": 45, "lon": %d}'
    records = [stay % (hour * 3600, hour * 3600 + 900, hour % 2) for hour in range(1, 5)]
    Engine(settings, Crowd()).process(decode(records, np.full(4, DAY_MS)).events)
    gc.freeze()  # or every full collection walks all that the libraries have made


def _app(cluster: kafka.Cluster, session_timeout_s: float) -> faust.App:
    return _App(
        cluster.namespace,
        broker=[f"kafka://{server}" for server in cluster.servers],
        broker_session_timeout=session_timeout_s,
        broker_request_timeout=max(90.0, session_timeout_s),
        broker_heartbeat_interval=min(1.0, session_timeout_s / 3),
        stream_buffer_maxsize=1,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        loop=asyncio.get_running_loop(),
    )


async def _serve(
    worker: Worker, app: faust.App, cluster: kafka.Cluster, stopping: asyncio.Event
) -> None:
    busy = asyncio.Lock()
    faults: list[BaseException] = []

    @app.agent(fetches.polls(app, cluster.topic("locations")), name="locations")
    async def locations(polls: AsyncIterable[Poll]) -> None:
        async for poll in polls:
            async with busy:
                try:
                    if not stopping.is_set():
                        await worker.handle(poll, app.consumer)
                except Exception as fault:  # Faust would log it and start the agent again
                    faults.append(fault)
                    stopping.set()
            app.consumer.want_more()

    running = asyncio.create_task(_run_app(app))
    running.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    with suppress(TimeoutError):
        async with asyncio.timeout(STOP_S), busy:
            pass
    await app.stop()
    await running
    if fault := next(iter(faults), app.crash_reason):
        raise fault


async def _run_app(app: faust.App) -> None:
    await app.start()
    await app.wait_until_stopped()
