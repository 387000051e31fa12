"""The worker's loop, which commits each poll's results, sends them and empties the outbox."""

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

# After a failure, the worker pauses this long before it resumes.
RETRY_S = 1.0
PERIODIC_TASKS_S = 1.0
# The worker recovers from these errors by resuming from Redis.
FAILURES = (ResumeRequired, KafkaError, Unreachable, *connection.FAILURES)


class Worker:
    """Runs a job on the polls of a consumer, and resumes from Redis after a failure.

    If `heartbeat` is a path, that file is touched about once a second while work goes on.
    """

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
        # The number of the expected poll, or None until the source is at the offsets in Redis.
        self._next_poll: int | None = None
        # The next record of each of these partitions should match its stored bookmark.
        self._unchecked: set[int] = set()
        self._read_to: Mapping[int, int] = {}
        self._tasks_due_at = 0.0

    async def handle(self, poll: Poll, source: PollSource) -> None:
        """Process one poll, or resume from Redis if its number shows that records may be missing.

        A poll from before the last seek is ignored. Every error in `FAILURES` has the same cure:
        the worker drops its claims, and resumes from Redis at the next poll.
        """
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
                    await self._run_periodic_tasks(source)
                self._read_to = poll.read_to
                await self._run_periodic_tasks(source)
        except FAILURES as failure:
            if isinstance(failure, ResumeRequired):
                log.info("%s; resuming from Redis", failure)
            else:
                log.warning("%s: %s; resuming from Redis", type(failure).__name__, failure)
                self.monitor.problems["work"] = f"{type(failure).__name__}: see the log"
                self.job.store.connection.reconnect()
            self._next_poll = None
            with suppress(KafkaError):
                await source.report(self._published_offsets())
            self._claims = {}
            await self.job.clock.sleep(RETRY_S)

    async def leave(self, source: PollSource) -> None:
        """Release the partitions and report the published offsets, ignoring any server failure."""
        with suppress(*FAILURES):
            for claim in self._claims.values():
                claim.stored.release()
        with suppress(KafkaError):
            await source.report(self._published_offsets())

    def _commits(
        self, polled: Mapping[int, Sequence[KafkaRecord]]
    ) -> Iterator[dict[int, Sequence[KafkaRecord]]]:
        """Split a poll into parts, each with at most one commit's records for each partition."""
        runs = [
            _runs(records, self.job.commit_bytes, self._claims[number].published_offset)
            for number, records in polled.items()
        ]
        for part in zip_longest(*runs):
            yield {number: run for number, run in zip(polled, part, strict=True) if run}

    async def _run_periodic_tasks(self, source: PollSource) -> None:
        if self.job.clock.monotonic_s() >= self._tasks_due_at:
            self._tasks_due_at = self.job.clock.monotonic_s() + PERIODIC_TASKS_S
            self.job.check(has_run=False)  # The namespace itself remembers having seen state.
            for claim in self._claims.values():
                claim.stored.heartbeat()
            self.job.run_periodic_tasks()
            await self._flush(source)
            self._report(source)
            self.monitor.heartbeat()
            done = {
                tp: max(published, self._read_to.get(tp.partition, 0))
                for tp, published in self._published_offsets().items()
            }
            self.monitor.lag_records.set(source.lag(done))
            if self._heartbeat:
                self._heartbeat.touch()

    async def _resume(self, assigned: frozenset[int], source: PollSource) -> None:
        """Claim the assigned partitions, send their outboxes, and seek to their offsets."""
        self._next_poll, self._claims, self._read_to = None, {}, {}
        published = await self._cluster.published(self.job.topic, self.job.group_suffix)
        self.job.check(has_run=any(published.values()))
        claims = self.job.claim(sorted(assigned))
        for number, claim in claims.items():
            claim.stored.heartbeat()
            claim.published_offset = published.get(number, 0)
            if claim.published_offset > claim.stored.offset:
                log.warning("partition %d is behind what it has published: catching up", number)
        self._claims = claims
        await self._flush(source)
        self._next_poll = await source.seek_all(await self._starts(source))
        log.info("working on partitions %s", sorted(assigned))

    async def _starts(self, source: PollSource) -> dict[TopicPartition, int]:
        """Return the offset to read each partition from.

        That is the offset of the last applied record if it has a bookmark and Kafka still holds it,
        so that the two can be compared.
        """
        with needing("Read", self.topic):
            held = await source.held(list(self._published_offsets()))
        starts, self._unchecked = {}, set()
        for number, claim in self._claims.items():
            if claim.published_offset > held[number].stop:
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
        """Return a poll's records, without those that were read again to check a bookmark.

        If such a record differs from its bookmark, its partition is read again from the start.
        """
        polled = dict(poll.records)
        for number in self._unchecked & polled.keys():
            first, *polled[number] = polled[number]
            self._unchecked.remove(number)
            if not self._claims[number].ended_with(first):
                await self._start_over(self._claims[number], source)
        return polled

    async def _start_over(self, claim: Claim, source: PollSource) -> NoReturn:
        """Reset a partition to its oldest record, since Kafka has reused its offsets."""
        log.warning("partition %d has lost records or been made anew", claim.number)
        claim.published_offset = 0
        if self._reporting:
            await self._reporting
        # The group's offset is reset first, or the next worker would take the results of new
        # records to be published already.
        await source.report(self._published_offsets())
        claim.commit(Commit(next_offset=0), [])
        raise ResumeRequired(f"partition {claim.number} is to be read from its start")

    async def _flush(self, source: PollSource) -> None:
        """Send every claim's unsent records, and empty the outboxes once the broker has them."""
        waiting = [claim for claim in self._claims.values() if claim.unsent]
        if waiting:
            await self._sender.send(record for claim in waiting for record in claim.unsent)
        for claim in self._claims.values():
            claim.published_offset = max(claim.published_offset, claim.stored.offset)
        if waiting:
            self._report(source)
            for claim in waiting:
                claim.mark_sent()

    def _report(self, source: PollSource) -> None:
        """Commit the published offsets to the group in the background, one request at a time."""

        async def until_current() -> None:
            reported = None
            with suppress(KafkaError):  # The next periodic tasks report again.
                while reported != (reported := self._published_offsets()):
                    await source.report(reported)

        if self._reporting is None or self._reporting.done():
            self._reporting = asyncio.create_task(until_current())

    def _published_offsets(self) -> dict[TopicPartition, int]:
        return {TopicPartition(self.topic, n): c.published_offset for n, c in self._claims.items()}


def _runs(
    records: Sequence[KafkaRecord], most_bytes: int, published: int
) -> Iterator[Sequence[KafkaRecord]]:
    """Split records into runs of about `most_bytes`, with a cut at the offset `published`.

    The cut keeps records whose results are already published out of a commit with new ones.
    """
    ends = list(accumulate([len(record.value or b"") + 1 for record in records]))
    known, start = bisect_left(records, published, key=attrgetter("offset")), 0
    while start < len(records):
        end = bisect_left(ends, ends[start] + most_bytes)
        yield records[start : (end := min(end, known) if start < known else end)]
        start = end
