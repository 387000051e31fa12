"""What the Faust agent does: it takes each poll through commit, send and trim."""

import asyncio
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import NoReturn

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from roamcast.models.units import SECOND_MS
from roamcast.state.redis import connection
from roamcast.state.redis.partition import ResumeRequired
from roamcast.state.store import Commit
from roamcast.stream.kafka.cluster import Cluster
from roamcast.stream.kafka.errors import Unreachable, needing
from roamcast.stream.kafka.records import KafkaRecord
from roamcast.stream.kafka.sending import Sender
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.stream.worker.claim import Claim
from roamcast.stream.worker.job import Job, log
from roamcast.stream.worker.source import Poll, PollSource

RETRY_S = 1.0
PERIODIC_TASKS_S = 1.0
FAILURES = (ResumeRequired, KafkaError, Unreachable, *connection.FAILURES)


class Worker:
    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        sender: Sender,
        monitor: Monitor,
        heartbeat: Path | None,
    ) -> None:
        self.monitor = monitor
        self.job, self.topic = job, cluster.topic(job.topic)
        self._cluster, self._sender, self._heartbeat = cluster, sender, heartbeat
        self._claims: Mapping[int, Claim] = {}
        self._reporting: asyncio.Task[None] | None = None
        self._next_poll: int | None = None  # None until the source is where Redis says
        self._unchecked: set[int] = set()  # partitions whose next record should be the bookmark
        self._read_to: Mapping[int, int] = {}
        self._tasks_due_at = 0.0

    async def handle(self, poll: Poll, source: PollSource) -> None:
        """Whatever fails, the cure is the same: drop what is in memory, and resume from Redis."""
        try:
            if self._next_poll is None or poll.number > self._next_poll:
                await self._resume(poll.assigned, source)
            elif poll.number == self._next_poll:
                self._next_poll += 1
                for records in self._commits(await self._new_records(poll, source)):
                    self.job.apply(records, self.monitor)
                    await self._flush(source)
                    oldest_ms = min(run[0].timestamp for run in records.values())
                    waited_ms = max(0, self.job.clock.now_ms() - oldest_ms)
                    self.monitor.latency_s.observe(waited_ms / SECOND_MS)
                    self._run_periodic_tasks(source)
                self._read_to = poll.read_to
                self._run_periodic_tasks(source)
        except FAILURES as failure:
            if isinstance(failure, ResumeRequired):
                log.info("%s; resuming from Redis", failure)
            else:
                log.warning("%s: %s; resuming from Redis", type(failure).__name__, failure)
                self.monitor.problems["work"] = f"{type(failure).__name__}: see the log"
            self._next_poll = None
            with suppress(KafkaError):
                await source.report(self._marks())
            self._claims = {}
            await self.job.clock.sleep(RETRY_S)

    async def leave(self, source: PollSource) -> None:
        with suppress(*FAILURES):
            for claim in self._claims.values():
                claim.stored.release()
        with suppress(KafkaError):
            await source.report(self._marks())

    def _commits(
        self, polled: Mapping[int, Sequence[KafkaRecord]]
    ) -> Iterator[dict[int, Sequence[KafkaRecord]]]:
        """A poll in parts, of which each has a run of each partition's records."""
        runs = [
            _runs(records, self.job.commit_bytes, self._claims[number].published)
            for number, records in polled.items()
        ]
        for part in zip_longest(*runs):
            yield {number: run for number, run in zip(polled, part, strict=True) if run}

    def _run_periodic_tasks(self, source: PollSource) -> None:
        if self.job.clock.monotonic_s() >= self._tasks_due_at:
            self._tasks_due_at = self.job.clock.monotonic_s() + PERIODIC_TASKS_S
            self.job.check(has_run=False)  # it remembers what it has seen
            for claim in self._claims.values():
                claim.stored.heartbeat()
            self.job.run_periodic_tasks()
            self._report(source)
            self.monitor.heartbeat()
            done = {
                tp: max(published, self._read_to.get(tp.partition, 0))
                for tp, published in self._marks().items()
            }
            self.monitor.lag_records.set(source.lag(done))
            if self._heartbeat:
                self._heartbeat.touch()

    async def _resume(self, assigned: frozenset[int], source: PollSource) -> None:
        self._next_poll, self._claims, self._read_to = None, {}, {}
        published = await self._cluster.published(self.job.topic, self.job.group_suffix)
        self.job.check(has_run=any(published.values()))
        claims = self.job.claim(sorted(assigned))
        for number, claim in claims.items():
            claim.stored.heartbeat()
            claim.published = published.get(number, 0)
            if claim.published > claim.stored.offset:
                log.warning("partition %d is behind what it has published: catching up", number)
        self._claims = claims
        await self._flush(source)
        self._next_poll = await source.seek_all(await self._starts(source))
        log.info("working on partitions %s", sorted(assigned))

    async def _starts(self, source: PollSource) -> dict[TopicPartition, int]:
        """Find where to read each partition from: its last applied record, if that is known."""
        with needing("Read", self.topic):
            held = await source.held(list(self._marks()))
        starts, self._unchecked = {}, set()
        for number, claim in self._claims.items():
            if claim.published > held[number].stop:
                await self._start_over(claim, source)
            offset, oldest = claim.stored.offset, held[number].start
            if 0 < offset < oldest:
                log.warning(
                    "partition %d: retention has deleted %d unread records", number, oldest - offset
                )
            if claim.has_bookmark and offset > oldest:
                self._unchecked.add(number)
                offset -= 1
            starts[TopicPartition(self.topic, number)] = max(offset, oldest)
        return starts

    async def _new_records(self, poll: Poll, source: PollSource) -> dict[int, list[KafkaRecord]]:
        """Check and drop the records that were read again to show that the log is the same."""
        polled = dict(poll.records)
        for number in self._unchecked & polled.keys():
            first, *polled[number] = polled[number]
            self._unchecked.remove(number)
            if not self._claims[number].ended_with(first):
                await self._start_over(self._claims[number], source)
        return polled

    async def _start_over(self, claim: Claim, source: PollSource) -> NoReturn:
        """Have a partition read again from its oldest record, since its offsets mean others now."""
        log.warning("partition %d has lost records or been made anew", claim.number)
        claim.published = 0
        if self._reporting:
            await self._reporting
        # The group has to hear of it first, or a successor would take new records for published.
        await source.report(self._marks())
        claim.commit(Commit(next_offset=0), [])
        raise ResumeRequired(f"partition {claim.number} is to be read from its start")

    async def _flush(self, source: PollSource) -> None:
        waiting = [claim for claim in self._claims.values() if claim.unsent]
        if waiting:
            await self._sender.send(record for claim in waiting for record in claim.unsent)
        for claim in self._claims.values():
            claim.published = max(claim.published, claim.stored.offset)
        if waiting:
            self._report(source)
            for claim in waiting:
                claim.sent()

    def _report(self, source: PollSource) -> None:
        """In the background, and one at a time."""

        async def until_current() -> None:
            reported = None
            with suppress(KafkaError):  # The next chores report again.
                while reported != (reported := self._marks()):
                    await source.report(reported)

        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(until_current())

    def _marks(self) -> dict[TopicPartition, int]:
        return {TopicPartition(self.topic, n): c.published for n, c in self._claims.items()}


def _runs(
    records: Sequence[KafkaRecord], most_bytes: int, published: int
) -> Iterator[Sequence[KafkaRecord]]:
    """Cut records by size, and where those end whose results have been published."""
    ends = list(accumulate(len(record.value or b"") + 1 for record in records))
    known, start = bisect_left(records, published, key=attrgetter("offset")), 0
    while start < len(records):
        end = bisect_left(ends, ends[start] + most_bytes)
        yield records[start : (end := min(end, known) if start < known else end)]
        start = end
