"""The Faust worker: one agent that takes each poll through commit, send and trim."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import AsyncIterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import faust
import redis
from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from roamcast.models.settings import RoamcastError
from roamcast.state.redis_store import Fenced
from roamcast.stream import fetches, kafka
from roamcast.stream.claim import Claim, Record
from roamcast.stream.fetches import Poll
from roamcast.stream.outbox import Topic
from roamcast.stream.summary import Summary

RETRY_S = 1.0
CHORES_S = 1.0
STOP_S = 20.0  # for the batch in hand; after that, its outbox is left to the next start

log = logging.getLogger(__name__)


class Job:
    """What a worker does with the records of a topic."""

    topic: Topic
    group_suffix = ""
    gather = 1, 0.0  # wait for this many records, but no longer than this many seconds

    def check(self) -> None:
        """Refuse stored state that does not suit the job."""
        raise NotImplementedError

    def claim(self, numbers: Sequence[int]) -> Mapping[int, Claim]:
        """Drop what is in memory, and take these partitions over."""
        raise NotImplementedError

    def apply(self, records: Mapping[int, Sequence[Record]], summary: Summary) -> None:
        """Commit each partition's records through its claim."""
        raise NotImplementedError

    def do_chores(self) -> None:
        """Once a second, between batches."""
        raise NotImplementedError


class Worker:
    def __init__(
        self, job: Job, cluster: kafka.Cluster, sender: kafka.Sender, heartbeat: Path | None
    ) -> None:
        self.summary = Summary()
        self.job, self.topic = job, cluster.topic(job.topic)
        self._sender, self._heartbeat = sender, heartbeat
        self._claims: Mapping[int, Claim] = {}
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
                    if records[0].offset < self._claims[number].stored.offset:
                        log.warning("partition %d has lost records or been made anew", number)
                self.job.apply(poll.records, self.summary)
                await self._flush()
                if time.monotonic() >= self._chores_at:
                    await self._do_chores(consumer)
        except (Fenced, KafkaError, redis.RedisError) as failure:
            log.warning("%s: %s; resuming from Redis", type(failure).__name__, failure)
            self._next_poll = None
            await asyncio.sleep(RETRY_S)

    async def _do_chores(self, consumer: fetches.Consumer) -> None:
        self._chores_at = time.monotonic() + CHORES_S
        self.job.do_chores()
        await consumer.report(self._offsets())
        if self._heartbeat:
            self._heartbeat.touch()

    async def _resume(self, assigned: frozenset[int], consumer: fetches.Consumer) -> None:
        self._next_poll = None
        self.job.check()
        self._claims = self.job.claim(sorted(assigned))
        await self._flush()
        self._next_poll = await consumer.seek_all(self._offsets())
        log.info("working on partitions %s", sorted(assigned))

    async def _flush(self) -> None:
        waiting = [claim for claim in self._claims.values() if claim.unsent]
        if waiting:
            await self._sender.send(record for claim in waiting for record in claim.unsent)
            for claim in waiting:
                claim.sent()

    def _offsets(self) -> dict[TopicPartition, int]:
        return {TopicPartition(self.topic, n): c.stored.offset for n, c in self._claims.items()}


class _App(faust.App):
    logger = logging.getLogger("faust.app")

    class BootStrategy(faust.App.BootStrategy):
        enable_kafka_producer = False
        enable_web = False  # it would listen on every interface


async def run(
    job: Job,
    cluster: kafka.Cluster,
    session_timeout_s: float,
    heartbeat: Path | None = None,
) -> Summary:
    """Work until SIGTERM or SIGINT, and return the totals of this run."""
    gc.freeze()  # or every full collection walks all that the libraries have made
    stopping = asyncio.Event()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop_signal, stopping.set)

    async with AsyncExitStack() as stack:
        while not stopping.is_set():
            try:
                job.check()
                sender = await stack.enter_async_context(kafka.sender(cluster))
            except redis.AuthenticationError:
                raise RoamcastError("Redis refused the password: correct --state") from None
            except (redis.RedisError, kafka.Unreachable) as failure:
                log.warning("waiting: %s", failure)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), 3 * RETRY_S)
            else:
                worker = Worker(job, cluster, sender, heartbeat)
                await _serve(worker, _app(job, cluster, session_timeout_s), stopping)
                return worker.summary
    return Summary()


def _app(job: Job, cluster: kafka.Cluster, session_timeout_s: float) -> faust.App:
    return _App(
        cluster.namespace + job.group_suffix,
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


async def _serve(worker: Worker, app: faust.App, stopping: asyncio.Event) -> None:
    busy = asyncio.Lock()
    faults: list[BaseException] = []

    @app.agent(fetches.polls(app, worker.topic, *worker.job.gather), name=worker.job.topic)
    async def agent(polls: AsyncIterable[Poll]) -> None:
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
