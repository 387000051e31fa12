"""Running a worker: waiting for Kafka and Redis, serving as a Faust agent, and stopping."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path

import faust
from aiokafka.errors import InvalidSessionTimeoutError

from roamcast.models.errors import RoamcastError
from roamcast.stream.kafka.cluster import METADATA_MS, Cluster
from roamcast.stream.kafka.errors import Unreachable, needing
from roamcast.stream.kafka.sending import Sender
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker import faust_source
from roamcast.stream.worker.job import Job, log
from roamcast.stream.worker.loop import FAILURES, Worker
from roamcast.stream.worker.source import Poll

# The brokers and topics are checked this often.
WATCH_S = 2.0
# An operator who deletes a topic has this long to create it again before the worker does.
RECREATE_S = 10.0
# A stopping worker has this long to finish its batch. After that, the batch's outbox is left for
# the next start.
STOP_S = 20.0


async def _watch(
    job: Job, cluster: Cluster, sender: Sender, monitor: Monitor, app: faust.App
) -> None:
    """Report what is wrong with the brokers or topics, since aiokafka retries in silence.

    It creates a topic again that stays missing, and raises any error that waiting would not cure.
    """
    topic, group = cluster.topic(job.topic), cluster.namespace + job.group_suffix
    gone_for_s = 0.0
    while True:
        await asyncio.sleep(WATCH_S)
        try:
            with needing("Read", topic, group):
                await app.consumer.check()
            if missing := await sender.missing([*job.writes, job.topic]):
                if (gone_for_s := gone_for_s + WATCH_S) > RECREATE_S:
                    await _create_topics(job, cluster)
                raise Unreachable(f"topic {missing[0]} is gone")
        except InvalidSessionTimeoutError:
            raise RoamcastError(
                "the broker refuses this --session-timeout-s: by default it takes 6 to 1800"
            ) from None
        except FAILURES as failure:
            log.warning("waiting: %s", failure)
            monitor.problems["broker"] = "Kafka is not ready: see the log"
        else:
            gone_for_s = 0.0
            monitor.problems.pop("broker", None)
            # A worker with no partition gets no polls, so its loop records no heartbeat.
            if app.consumer.is_spare():
                monitor.heartbeat()


async def _create_topics(job: Job, cluster: Cluster) -> int:
    """Create the job's missing topics, and return how many partitions its state has."""
    # A backfill may have given users to partitions that the topic does not have yet.
    stored = max(job.store.partitions(), default=-1) + 1
    cluster = replace(cluster, partitions=max(cluster.partitions, stored))
    await cluster.create_topics([job.topic], job.writes)
    return stored


class _App(faust.App):
    logger = logging.getLogger("faust.app")

    class BootStrategy(faust.App.BootStrategy):
        enable_kafka_producer = False
        enable_web = False  # Faust's web server would listen on every interface.

    def _create_directories(self) -> None:
        """Do nothing, since Faust would make folders in the working directory for unused tables."""


async def run_worker(
    job: Job,
    cluster: Cluster,
    session_timeout_s: float,
    monitor: Monitor,
    heartbeat: Path | None = None,
) -> None:
    """Wait until Kafka and Redis are ready, then run the job until SIGTERM or SIGINT.

    If `heartbeat` is a path, that file is touched about once a second while work goes on.
    """
    gc.freeze()  # Otherwise every full collection would walk all the objects of the libraries.
    stopping = asyncio.Event()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(stop_signal, stopping.set)

    async with aclosing(Sender(cluster)) as sender:
        while not stopping.is_set():
            try:
                published = await cluster.published(job.topic, job.group_suffix)
                job.check(has_run=any(published.values()))
                stored = await _create_topics(job, cluster)
                # An event on the wrong partition is forwarded to its user's, which therefore must
                # exist.
                if job.topic in job.writes:
                    await sender.partitions(job.topic, at_least=stored)
            except FAILURES as failure:
                log.warning("waiting: %s", failure)
                job.store.connection.reconnect()
                with suppress(TimeoutError):
                    await asyncio.wait_for(stopping.wait(), WATCH_S)
            else:
                app = _app(job, cluster, session_timeout_s)
                worker = Worker(job, cluster, sender, monitor, heartbeat)
                await _serve(worker, app, _watch(job, cluster, sender, monitor, app), stopping)
                return


def _app(job: Job, cluster: Cluster, session_timeout_s: float) -> faust.App:
    security = cluster.security
    credentials = None
    if "sasl_mechanism" in security:
        credentials = faust.SASLCredentials(
            username=security["sasl_plain_username"],
            password=security["sasl_plain_password"],
            mechanism=security["sasl_mechanism"],
            ssl_context=security.get("ssl_context"),
        )
    return _App(
        cluster.namespace + job.group_suffix,
        broker=[f"kafka://{server}" for server in cluster.servers],
        broker_credentials=credentials,
        ssl_context=security.get("ssl_context"),
        consumer_metadata_max_age_ms=METADATA_MS,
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
    worker: Worker, app: faust.App, watch: Coroutine[None, None, None], stopping: asyncio.Event
) -> None:
    """Hand polls to the worker until it is time to stop, then raise the first fault, if any."""
    busy = asyncio.Lock()
    faults: list[BaseException] = []

    @app.agent(faust_source.polls(app, worker.topic, *worker.job.gather), name=worker.job.topic)
    async def agent(polls: AsyncIterable[Poll]) -> None:
        async for poll in polls:
            async with busy:
                try:
                    if not stopping.is_set():
                        await worker.handle(poll, app.consumer)
                except Exception as fault:  # Faust would only log it, and restart the agent.
                    faults.append(fault)
                    stopping.set()
            app.consumer.want_more()

    running, watching = asyncio.create_task(_run_app(app)), asyncio.create_task(watch)
    for task in running, watching:
        task.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    if not watching.cancel() and (unmendable := watching.exception()):
        faults.append(unmendable)
    with suppress(TimeoutError):
        async with asyncio.timeout(STOP_S), busy:
            if not (faults or running.done()):
                await worker.leave(app.consumer)
    await app.stop()
    await running
    if fault := next(iter(faults), app.crash_reason):
        raise fault


async def _run_app(app: faust.App) -> None:
    await app.start()
    await app.wait_until_stopped()
