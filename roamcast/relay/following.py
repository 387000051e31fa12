"""Feeding a relay from the workers' topics, and keeping its file free of erased users."""

import asyncio
from collections.abc import Callable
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
        self._unstarted = set(_DECODERS)

    async def run(self, cluster: Cluster, group: str) -> None:
        """Follow the topics until cancelled. A failure shows in the health, and is retried."""
        problems = self._service.monitor.problems
        while True:
            self._unstarted = set(_DECODERS)
            try:
                async with asyncio.TaskGroup() as tasks:
                    for topic in _DECODERS:
                        tasks.create_task(self._follow(cluster, topic, group))
            except* (KafkaError, RoamcastError, Unavailable, apsw.Error) as failures:
                log.warning("waiting for Kafka and Redis: %s", failures.exceptions[0])
                problems["relay"] = "the workers' records cannot be followed: see the log"
            await asyncio.sleep(RETRY_S)

    def _note_started(self, topic: Topic) -> None:
        self._unstarted.remove(topic)
        if not self._unstarted:
            self._service.monitor.problems.pop("relay", None)
            log.info("relaying the workers' forecasts")

    async def _follow(self, cluster: Cluster, topic: Topic, group: str) -> None:
        started = partial(self._note_started, topic)
        batches = clients.subscribe(cluster, topic, group=group, started=started)
        async with aclosing(batches):
            async for batch in batches:
                records = list(map(_DECODERS[topic], batch.messages))
                async with self._sweeping:
                    await self._sweep()
                    await self._store_messages(records)
                batch.finish()

    async def _store_messages(self, records: list[Record]) -> None:
        """Pass records to the relay, except those from before an erasure of their user."""
        if users := list({record.user for record in records}):
            histories = {each.user: each.history for each in await self._service.subjects(users)}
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
        self._relay.keep_only(everyone - set(gone))
        self._erasures = erasures
