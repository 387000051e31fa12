"""Copying events from feeds onto the locations topic.

A feed is a Kafka topic, given with `--feed`, that tracking apps or devices write to. Feeds are only
read. Forwarded events and markers of forgotten users go on the locations topic, where they cannot
confuse a feed's other consumers, and where a rebuild finds all its events in one place.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import numpy as np
from aiokafka import AIOKafkaConsumer
from aiokafka.errors import CommitFailedError, IllegalStateError

from roamcast.models.errors import RoamcastError
from roamcast.stream import clock
from roamcast.stream.kafka import clients, sending
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.errors import needing
from roamcast.stream.messages.decoding import decode
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.job import log

# These are the pause after a failure, and the longest wait for the copying to stop.
RETRY_S, STOP_S = 2.0, 5.0


@asynccontextmanager
async def open_for(
    cluster: Cluster, session_timeout_s: float, monitor: Monitor
) -> AsyncIterator[None]:
    """Copy the cluster's feeds in the background for as long as the context is open.

    Failures are logged, shown in the monitor's health and retried. After a crash or a rebalance
    some events are copied twice, and are then rejected as `duplicate` or `late`.
    """

    async def keep_open() -> None:
        while True:
            try:
                await _run(cluster, session_timeout_s, monitor)
            except Exception as failure:  # The worker carries on, and its health shows the problem.
                log.warning("waiting for --feed: %s", failure)
                monitor.problems["feed"] = "a feed cannot be read: see the log"
            await asyncio.sleep(RETRY_S)

    task = asyncio.create_task(keep_open())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task], timeout=STOP_S)


async def _run(cluster: Cluster, session_timeout_s: float, monitor: Monitor) -> None:
    """Join the feeds' consumer group, and copy records until something fails."""
    if missing := await cluster.missing(cluster.feeds):
        raise RoamcastError(
            f"there is no topic {missing[0]}, or Kafka denies this client the right Read on it"
        )
    group = f"{cluster.namespace}-feeds"
    consumer = cluster.consumer(
        *cluster.feeds,
        group_id=group,
        session_timeout_ms=round(session_timeout_s * 1000),
        heartbeat_interval_ms=round(min(1.0, session_timeout_s / 3) * 1000),
    )
    try:
        with needing("Read", " or ".join(cluster.feeds), group):
            await consumer.start()
            async with sending.sender(cluster) as sender:
                while True:
                    await _copy_batch(consumer, sender)
                    monitor.problems.pop("feed", None)
    finally:
        await consumer.stop()


async def _copy_batch(consumer: AIOKafkaConsumer, sender: sending.Sender) -> None:
    """Publish the events of one fetch, then commit its offsets to the group."""
    fetched = await consumer.getmany(timeout_ms=1000, max_records=5000)
    records = [record for some in fetched.values() for record in some]
    if records:
        keys = [record.key and record.key.decode(errors="replace") for record in records]
        # Future timestamps are capped, since a broker may refuse them and `forget` would miss them.
        received_ms = np.minimum([record.timestamp for record in records], clock.now_ms())
        await clients.publish(sender, decode([r.value for r in records], received_ms, keys))
        # A commit fails during a rebalance. Leaving the group over that would cause another.
        with suppress(CommitFailedError, IllegalStateError):
            await consumer.commit({tp: some[-1].offset + 1 for tp, some in fetched.items() if some})
