"""Feeding a relay from the workers' topics, and keeping its file free of erased users."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

import apsw
from aiokafka.errors import KafkaError

from roamcast.models.errors import RoamcastError
from roamcast.relay.delivery import log
from roamcast.relay.notifications import Record
from roamcast.relay.relay import RETRY_S, Relay
from roamcast.state.sqlite import SqliteStore
from roamcast.stream.kafka import clients
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.records import Topic
from roamcast.stream.messages.encoding import (
    decode_correction,
    decode_enroute,
    decode_forecast,
    to_epoch_ms,
)
from roamcast.web.cluster_service import ClusterService
from roamcast.web.errors import Unavailable

SWEEP_S = 0.5  # How often Redis is asked whether anyone has been erased.
_DECODERS: dict[Topic, Callable[[bytes], Record]] = {
    "predictions": decode_forecast,
    "enroute": decode_enroute,
    "corrections": decode_correction,
}


class Follower:
    """Reads the workers' records as a subscriber group, and passes them to a relay."""

    def __init__(self, relay: Relay, store: SqliteStore, service: ClusterService) -> None:
        self._relay, self._store, self._service = relay, store, service
        self._erasures, self._sweeping = -1, asyncio.Lock()
        self._unstarted, self._is_swept = set(_DECODERS), asyncio.Event()
        service.monitor.problems["Kafka"] = "waiting for Kafka and Redis"

    async def run(self, cluster: Cluster, group: str) -> None:
        """Run the relay and feed it, until cancelled. What fails is reported and tried again."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._retrying("Redis", self._keep_sweeping))
            await self._is_swept.wait()  # Users may have been erased since the last run.
            tasks.create_task(self._relay.run())
            await self._retrying("Kafka", partial(self._follow_all, cluster, group))

    async def _retrying(self, part: str, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await work()
            except* (KafkaError, RoamcastError, Unavailable, apsw.Error) as failures:
                log.warning("waiting to relay: %s", failures.exceptions[0])
                self._service.monitor.problems[part] = f"{part} cannot be followed: see the log"
            await asyncio.sleep(RETRY_S)

    async def _keep_sweeping(self) -> None:
        while True:
            async with self._sweeping:
                await self._sweep()
            self._service.monitor.problems.pop("Redis", None)
            self._is_swept.set()
            await asyncio.sleep(SWEEP_S)

    async def _follow_all(self, cluster: Cluster, group: str) -> None:
        self._unstarted = set(_DECODERS)
        async with asyncio.TaskGroup() as tasks:
            for topic in _DECODERS:
                tasks.create_task(self._follow(cluster, topic, group))

    def _note_started(self, topic: Topic) -> None:
        self._unstarted.remove(topic)
        if not self._unstarted:
            self._service.monitor.problems.pop("Kafka", None)
            log.info("relaying the workers' forecasts")

    async def _follow(self, cluster: Cluster, topic: Topic, group: str) -> None:
        started = partial(self._note_started, topic)
        batches = clients.subscribe(cluster, topic, group=group, started=started)
        async with aclosing(batches):
            async for batch in batches:
                if records := list(map(_DECODERS[topic], batch.messages)):
                    async with self._sweeping:
                        await self._sweep()
                        await self._store_messages(records)
                batch.finish()

    async def _store_messages(self, records: list[Record]) -> None:
        """Pass records to the relay, except those from before an erasure of their user."""
        users = list({record.user for record in records})
        histories = await self._service.histories(users)
        erased_ms = await self._service.forgotten_ms(users)
        kept = (each for each in records if to_epoch_ms(each.time) > erased_ms[each.user])
        with self._store.transaction():
            self._relay.note(kept, histories)

    async def _sweep(self) -> None:
        """After any erasure or expiry, drop all that the relay holds of those users."""
        if (erasures := await self._service.erasures()) == self._erasures:
            return
        noted_ms, everyone = self._store.backlog.users(), set(await self._service.everyone())
        erased_ms = await self._service.forgotten_ms(list(noted_ms))
        gone = [u for u, ms in noted_ms.items() if u not in everyone or ms <= erased_ms[u]]
        with self._store.transaction():
            self._store.backlog.forget(gone)
        self._store.scrub()
        self._relay.renew_all_but(everyone - set(gone))
        self._erasures = erasures
