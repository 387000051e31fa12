"""The service behind a worker's HTTP API, which posts to Kafka and reads from Redis.

It runs on a thread of its own, so that it answers while the worker is busy or stuck.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any, get_args

from aiokafka.errors import KafkaError

from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import History
from roamcast.state.position_reader import PositionReader, UserPositions
from roamcast.state.redis import connection
from roamcast.state.store import digest
from roamcast.stream import clock
from roamcast.stream.admin import erasure
from roamcast.stream.admin.export import export
from roamcast.stream.engine.core import Engine
from roamcast.stream.fleet.personal import Subject
from roamcast.stream.kafka import clients, sending
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.namings import naming_record
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.messages.encoding import decode_correction, decode_enroute, decode_forecast
from roamcast.stream.messages.schema import Stay
from roamcast.stream.monitoring.accuracy import Scores
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.job import log
from roamcast.stream.worker.locations_job import LocationsJob
from roamcast.web.auth import Refusal
from roamcast.web.broadcast import Broadcast, Stream
from roamcast.web.cluster_reader import ClusterReader
from roamcast.web.errors import Unavailable
from roamcast.web.fleet_keeper import FleetKeeper
from roamcast.web.rejections import Rejection
from roamcast.web.service import MAPPED_USERS, Service

PATIENCE_S = 10.0  # How long a request waits for Kafka.
WATCHED_S = 600.0  # How long all workers' records are followed after someone last watched.
SWEEP_S = 5.0  # How often a stream's memory is searched for users who were erased elsewhere.


@dataclass
class _Watch:
    """The following of one topic, for as long as someone watches it."""

    task: asyncio.Task[None] | None = None
    watched_at: float = 0.0
    subscribed: asyncio.Event = field(default_factory=asyncio.Event)


class ClusterService(Service):
    """A `Service` that answers for any user, whichever worker owns that user's partition."""

    def __init__(self, job: LocationsJob, cluster: Cluster, monitor: Monitor) -> None:
        self.monitor, self.broadcast = monitor, Broadcast(Scores())
        self._store, self._cluster = job.store, cluster
        self._stack, self._connecting = AsyncExitStack(), asyncio.Lock()
        self._sender: sending.Sender | None = None
        self._positions: dict[int, PositionReader] = {}
        self._watches: defaultdict[Stream, _Watch] = defaultdict(_Watch)
        self._engine = Engine(job.settings, models=[])  # It reads histories, and learns nothing.
        self._reader = ClusterReader(job, cluster.partitions)
        self.settings, self.keeper = job.settings, FleetKeeper(self)

    async def post(self, decoded: Decoded, notifies: bool = True) -> Sequence[tuple[int, str]]:
        """Send events to Kafka, and return no rejections, since a worker judges them later."""
        async with self._kafka():
            await clients.publish(await self._connected(), decoded)
        return ()

    async def rejections(self, user: str | None) -> list[Rejection]:
        """Refuse, and point to the rejected topic, which a worker needs no right to read."""
        raise Refusal(
            404,
            f"a worker's rejections are on the topic {self._cluster.topic('rejected')}: read them "
            f"with `roamcast subscribe --namespace {self._cluster.namespace} --topic rejected "
            "--from-start`",
        )

    async def forecast(self, user: str, at_ms: int = 0) -> bytes | None:
        """Compute the user's forecast from the state in Redis, and return it as JSON.

        With `at_ms`, forecast a move at that time. Returns None if the user has made no visit.
        """
        return await self._redis(lambda: self._reader.forecast(user, at_ms))

    async def enroute(self, user: str) -> bytes | None:
        """Return the user's latest forecast on the way as JSON, or None if no trip is under way."""
        history = await self._redis(lambda: self._reader.history(user))
        return history.latest_enroute if history else None

    def now_ms(self) -> int:
        """Return the time by the wall clock."""
        return clock.now_ms()

    async def subjects(self, users: Sequence[str]) -> list[Subject]:
        """Return those of some users who have made a visit, each with their partition's model."""
        found = await self._redis(lambda: self._reader.histories_with_models(users))
        return [each for some in found for each in self._engine.subjects_with(*some)]

    async def histories(self, users: Sequence[str]) -> dict[str, History]:
        """Return the stored histories of those of some users who have one."""
        found = await self._redis(lambda: self._reader.histories_with_models(users))
        return {user: history for _, some in found for user, history in some.items()}

    async def everyone(self) -> list[str]:
        """Return every user who has a history, on any partition."""
        return await self._redis(self._reader.everyone)

    async def revisions(self) -> tuple[int, float]:
        """Return the numbers of erasures and of the weights' steps, summed over the partitions."""
        return await self._redis(self._reader.revisions)

    async def erasures(self) -> int:
        """Return a number that changes whenever a user is erased or expires."""
        return await self._redis(self._reader.erasures)

    async def forgotten_ms(self, users: Sequence[str]) -> dict[str, int]:
        """Return when each of some users was last erased, or 0 if they never were."""
        times_ms = await self._redis(lambda: self._store.forgotten_ms(list(map(digest, users))))
        return dict(zip(users, times_ms, strict=True))

    async def report_changes(
        self, changed: Callable[[Iterable[str]], None], started: asyncio.Event
    ) -> None:
        """Pass on the users about whom any worker publishes, which it does after each commit."""
        waiting = set(get_args(Stream))

        def note_started(topic: Stream) -> None:
            waiting.remove(topic)
            if not waiting:
                started.set()

        async def follow(topic: Stream) -> None:
            batches = clients.keys_on(self._cluster, topic, partial(note_started, topic))
            async with aclosing(batches):
                async for users in batches:
                    changed(users)

        async with asyncio.TaskGroup() as tasks:
            for topic in get_args(Stream):
                tasks.create_task(follow(topic))

    async def history(self, user: str) -> History | None:
        """Return the user's history, or None if they have none."""
        history = await self._redis(lambda: self._reader.history(user))
        return history and self._engine.as_known(history)

    async def stays(self, user: str) -> list[Stay]:
        """Return the stays that the user's history remembers, oldest first."""
        history = await self._redis(lambda: self._reader.history(user))
        return self._engine.stays(user, history) if history else []

    async def name_place(self, user: str, place: str, name: str | None) -> str:
        """Send a naming to the user's partition, and return the place's id once it is applied."""
        history = await self._redis(lambda: self._reader.history(user))
        place, _ = self._engine.labels_with(history or History(), place, name)
        owners = await self._redis(lambda: self._store.owned([user]))
        async with self._kafka():
            sender = await self._connected()
            await sender.send(naming_record(user, place, name, number) for number in owners)
        deadline = time.monotonic() + PATIENCE_S
        while (known := await self.history(user)) and known.labels.given.get(place) != name:
            if time.monotonic() > deadline:
                raise Unavailable("the name is on its way, but the user's worker is behind")
            await asyncio.sleep(erasure.POLL_S)
        self.keeper.note([user])
        return place

    async def export(self, user: str) -> dict[str, Any] | None:
        """Return all that is stored about the user, or None if nothing is."""
        return await self._redis(lambda: export(self._store, user))

    async def forget(self, user: str) -> bool:
        """Erase the user, and return whether they were known."""
        self.broadcast.forget(user)
        known, _ = await self._redis(lambda: erasure.forget_now(self._store, user))
        await self.keeper.forget(user)
        return known

    async def backup(self) -> IO[bytes]:
        """Refuse, since a worker has no state file."""
        raise Refusal(404, "a worker's state is in Redis: back that up with Redis's own tools")

    async def positions(self) -> list[UserPositions]:
        """Return the positions of the most recently active users of each partition."""

        def read() -> list[UserPositions]:
            numbers = self._store.partitions()
            following = self._positions
            for number in set(numbers) - following.keys():
                following[number] = PositionReader(self._store.partition(number))
            # Each partition may give a quarter extra, since users are not spread evenly.
            most = 5 * MAPPED_USERS // (4 * len(numbers) or 1) + 1
            return [following[number].latest(most) for number in numbers]

        return await self._redis(read)

    async def watch(self, stream: Stream, wait: bool = True) -> None:
        """Follow all workers' records on a topic for another `WATCHED_S` seconds.

        With `wait`, return only once the subscription has started, and the stream's memory holds
        nothing of a user who has been erased.
        """
        watch = self._watches[stream]
        watch.watched_at = time.monotonic()
        if watch.task is None or watch.task.done():
            watch.subscribed.clear()
            watch.task = asyncio.create_task(self._follow(stream, watch))
        if wait:
            async with self._kafka():
                await watch.subscribed.wait()
            await self._sweep(stream)

    async def recheck(self) -> None:
        """Do nothing, since the worker clears its own problems when it recovers."""

    async def close(self) -> None:
        """Stop following topics and close the Kafka sender, waiting a second for each."""
        await self.keeper.close()
        if tasks := [watch.task for watch in self._watches.values() if watch.task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._stack.aclose(), 1)

    async def _connected(self) -> sending.Sender:
        """Return the sender to the locations topic, which is opened when it is first needed."""
        async with self._connecting:
            if self._sender is None:
                self._sender = await self._stack.enter_async_context(sending.sender(self._cluster))
            return self._sender

    async def _follow(self, stream: Stream, watch: _Watch) -> None:
        """Pass a topic's records to `broadcast`, until nobody has watched for `WATCHED_S`.

        If this ran all the time, each worker would pay to decode all the others' records.
        """
        batches = clients.subscribe(self._cluster, stream, started=watch.subscribed.set)
        swept_at = time.monotonic()
        try:
            async with aclosing(batches):
                async for batch in batches:
                    if time.monotonic() - watch.watched_at > WATCHED_S:
                        break
                    if stream == "predictions":
                        forecasts = list(map(decode_forecast, batch))
                        self.broadcast.scores.update(forecasts)
                        self.broadcast.send(stream, forecasts)
                    else:
                        decode = decode_enroute if stream == "enroute" else decode_correction
                        self.broadcast.send(stream, [decode(record) for record in batch])
                    if time.monotonic() - swept_at > SWEEP_S:
                        await self._sweep(stream)
                        swept_at = time.monotonic()
        except (KafkaError, RoamcastError, Unavailable) as failure:
            log.warning("the map and the event streams cannot follow the %s: %s", stream, failure)
        finally:
            self.broadcast.interrupt(stream)
            if stream == "predictions":
                self._positions = {}

    async def _sweep(self, stream: Stream) -> None:
        """Drop from a stream's memory the users whom another worker or a command has erased."""
        if memory := self.broadcast.memories.get(stream):
            erased_ms = await self.forgotten_ms(list(memory.users()))
            memory.forget({user: ms for user, ms in erased_ms.items() if ms})

    async def _redis[Result](self, work: Callable[[], Result]) -> Result:
        """Run blocking Redis work on another thread, and raise `Unavailable` if Redis fails."""
        try:
            return await asyncio.to_thread(work)
        except connection.FAILURES as failure:
            raise Unavailable(f"Redis failed: {type(failure).__name__}") from None

    @asynccontextmanager
    async def _kafka(self) -> AsyncIterator[None]:
        """Raise `Unavailable` if Kafka fails in the block, or it takes over `PATIENCE_S`."""
        try:
            async with asyncio.timeout(PATIENCE_S):
                yield
        except (KafkaError, RoamcastError, TimeoutError) as failure:
            raise Unavailable(f"Kafka failed: {type(failure).__name__}") from None
