"""The service behind `serve` and the demo: one process, with its state in SQLite."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import IO, Any

import apsw
import msgspec
import numpy as np

from roamcast.models.errors import BadRequest, ModelError, RoamcastError
from roamcast.models.history.history import History
from roamcast.models.units import DAY_MS
from roamcast.relay.destinations import Destinations
from roamcast.relay.notifications import Record
from roamcast.relay.relay import Relay
from roamcast.state.position_reader import PositionReader, UserPositions
from roamcast.stream import clock
from roamcast.stream.engine import timers
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.engine.output import Output
from roamcast.stream.fleet.personal import Subject
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.events import Events
from roamcast.stream.messages.schema import Stay
from roamcast.stream.monitoring.monitor import Monitor
from roamcast.web.broadcast import Broadcast, Stream
from roamcast.web.errors import Unavailable
from roamcast.web.fleet_keeper import FleetKeeper
from roamcast.web.rejections import LatestRejections, Rejection
from roamcast.web.service import MAPPED_USERS, MODEL_FAILED, Service

log = logging.getLogger("roamcast.serve")
TICK_S = 1.0  # How often the service looks for timers that have run out.


@dataclass
class _Batch:
    """The engine's outputs that will be committed together.

    Each output is paired with the time that its processing began. `is_lost` is set when a failure
    means that they will never be committed.
    """

    outputs: list[tuple[Output, float]] = field(default_factory=list)
    unrelayed: list[Output] = field(default_factory=list)  # What the relay has yet to store.
    is_lost: bool = False


class EmbeddedService(Service):
    """A `Service` that runs the engine in this process, and commits before it answers a post."""

    def __init__(self, embedded: EmbeddedEngine, destinations: Destinations | None = None) -> None:
        self.settings, self.keeper = embedded.settings, FleetKeeper(self)
        self._changed: Callable[[Iterable[str]], None] | None = None
        self.monitor = Monitor()
        self.broadcast = Broadcast(self.monitor.scores)
        self._embedded, self._positions = embedded, PositionReader(embedded.store)
        self._batch, self._rejections = _Batch(), LatestRejections()
        self.relay: Relay | None = None
        if destinations:
            self.relay = Relay(
                destinations, embedded.store.backlog, self, embedded.store.identity()
            )
        embedded.with_each_commit = self._store_for_relay

    def take(self, events: Events, *, is_trace: bool = False) -> Output:
        """Process and commit events that did not come over HTTP, and return the output."""
        output, batch = self._process(events, is_trace)
        self._commit(batch)
        return output

    def tick(self, now_ms: int) -> None:
        """Fire the timers that have run out by the wall clock."""
        with self._state() as embedded:
            ticks = timers.expired(embedded.users, now_ms)
        if len(ticks):
            output, batch = self._process(ticks)
            # The timers of imported history run out now, but tell of nothing that is news.
            news = [f for f in output.forecasts if to_epoch_ms(f.time) > now_ms - DAY_MS]
            batch.unrelayed[-1] = replace(output, forecasts=news)
            self._commit(batch)

    async def keep_time(self) -> None:
        """Fire timers as they run out, until cancelled."""
        while True:
            await asyncio.sleep(TICK_S)
            try:
                self.tick(clock.now_ms())
                self.monitor.problems.pop("timers", None)
            except Exception:  # The timers remain, and the server must go on answering.
                if "timers" not in self.monitor.problems:
                    log.exception("timers cannot be fired")
                self.monitor.problems["timers"] = "timers cannot be fired: see the log"

    async def post(self, decoded: Decoded, notifies: bool = True) -> Sequence[tuple[int, str]]:
        """Process and commit events, and return the index and reason of each rejected one."""
        is_forgotten = self._embedded.is_forgotten(decoded)
        forgotten, kept = np.flatnonzero(is_forgotten).tolist(), np.flatnonzero(~is_forgotten)
        if forgotten:  # These are not among the kept rejections, which would hold their positions.
            self.monitor.summary.reject_unread("forgotten", len(forgotten))
            decoded = decoded.take(kept.tolist())
        events = decoded.events
        output, batch = self._process(events) if decoded.sources else (Output(), None)
        if batch and not notifies:
            batch.unrelayed.pop()
            # Late events would otherwise wait for a timer, whose corrections are relayed.
            self._process(timers.amending(self._embedded.users, events.users))[1].unrelayed.pop()
            if self.relay:
                self.relay.renew(events.users)
        # These are kept before the pause below, so that an erasure during it finds them.
        self._rejections.add(decoded, output.rejected)
        if batch:
            # Let other posts that have arrived join the batch, so that they share one disk write.
            await asyncio.sleep(0)
            self._commit(batch)
        for unusable in decoded.unusable:
            self.monitor.summary.reject_unread(unusable.reason.name.lower())
        rejected = [(int(kept[i]), why) for i, why in output.rejected]
        return rejected + [(i, "forgotten") for i in forgotten]

    async def rejections(self, user: str | None) -> list[Rejection]:
        """Return the latest rejections of one user, or of everyone, newest first."""
        return self._rejections.of(user)

    async def forecast(self, user: str, at_ms: int = 0) -> bytes | None:
        """Return the user's latest forecast as JSON, or one for a move at `at_ms`."""
        return self._refusable(lambda embedded: embedded.forecast(user, at_ms))

    async def enroute(self, user: str) -> bytes | None:
        """Return the user's latest forecast on the way as JSON, or None if no trip is under way."""
        with self._state() as embedded:
            return embedded.enroute(user)

    def now_ms(self) -> int:
        """Return the time by the wall clock."""
        return clock.now_ms()

    async def subjects(self, users: Sequence[str]) -> list[Subject]:
        """Return those of some users who have made a visit."""
        with self._state() as embedded:
            return embedded.subjects(users)

    async def everyone(self) -> list[str]:
        """Return every user who has a history."""
        with self._state() as embedded:
            return embedded.store.users_with_histories()

    async def revisions(self) -> tuple[int, float]:
        """Return the numbers of erasures, and of the steps that the weights have learned."""
        return self._embedded.store.erasures(), self._embedded.outlook_steps

    async def report_changes(
        self, changed: Callable[[Iterable[str]], None], started: asyncio.Event
    ) -> None:
        """Pass the users of each committed batch's records to `changed`, until cancelled."""
        self._changed = changed
        started.set()
        try:
            await asyncio.Future()
        finally:
            self._changed = None

    async def history(self, user: str) -> History | None:
        """Return the user's history, or None if they have none."""
        with self._state() as embedded:
            return embedded.history(user)

    async def stays(self, user: str) -> list[Stay]:
        """Return the stays that the user's history remembers, oldest first."""
        with self._state() as embedded:
            return embedded.stays(user)

    async def name_place(self, user: str, place: str, name: str | None) -> str:
        """Name the user's place that has an id or a label, commit, and return the place's id."""
        place = self._refusable(lambda embedded: embedded.name_place(user, place, name))
        self._commit(self._batch)
        self.keeper.note([user])
        if self.relay:
            self.relay.renew([user])
        return place

    async def export(self, user: str) -> dict[str, Any] | None:
        """Return all that is stored about the user, or None if nothing is."""
        with self._state() as embedded:
            held = embedded.export(user)
        if rejections := self._rejections.of(user):
            return (held or {"user": user}) | {"rejections": msgspec.to_builtins(rejections)}
        return held

    async def forget(self, user: str) -> bool:
        """Commit pending posts, erase the user, and return whether they were known."""
        if not self._batch.is_lost:
            self._commit(self._batch)
        self.broadcast.forget(user)
        self._rejections.forget(user)
        with self._state() as embedded:
            was_known = embedded.forget(user, clock.now_ms())
        if self.relay:
            self.relay.renew([user])
        await self.keeper.forget(user)
        return was_known

    async def backup(self) -> IO[bytes]:
        """Return a state file with all that has been acknowledged, for the caller to close."""
        try:
            return self._embedded.store.snapshot()
        except (OSError, apsw.Error, RoamcastError) as error:  # The state itself is unharmed.
            raise Unavailable(f"the state cannot be copied: {error}") from None

    async def positions(self) -> list[UserPositions]:
        """Return the positions of the most recently active users, as a list of one item."""
        with self._state():
            return [self._positions.latest(MAPPED_USERS)]

    async def watch(self, stream: Stream, wait: bool = True) -> None:
        """Do nothing, since every record of this process reaches `broadcast` anyway."""

    async def recheck(self) -> None:
        """After SQLite has failed, try a write, and clear the problem if it succeeds."""
        if "store" in self.monitor.problems:
            with suppress(Unavailable), self._state() as embedded:
                embedded.store.probe()
                del self.monitor.problems["store"]

    async def close(self) -> None:
        """Close the SQLite file."""
        await self.keeper.close()
        self._embedded.store.close()

    def _process(self, events: Events, is_trace: bool = False) -> tuple[Output, _Batch]:
        """Run events through the engine, and return the output and the batch that it joined."""
        started_s = time.perf_counter()
        with self._state() as embedded:
            output = embedded.process(events, is_trace=is_trace)
            self._batch.outputs.append((output, started_s))
            self._batch.unrelayed.append(output)
        if self._changed:  # Late events that are held change a user's answers, but cause no record.
            histories = embedded.users.histories
            self._changed(u for u in events.users if u in histories and histories[u].late.held)
        return output, self._batch

    def _commit(self, batch: _Batch) -> None:
        """Commit a batch unless another request already has, and then broadcast its forecasts.

        Raises `Unavailable` if the batch was lost or cannot be stored.
        """
        if batch.is_lost:
            raise Unavailable("another request failed before these events were stored: try again")
        if batch is not self._batch:
            return
        with self._state() as embedded:
            embedded.commit()
        self._batch = _Batch()
        for output, started_s in batch.outputs:
            self._report_model(output)
            self.monitor.note(output.summary, output.forecasts, output.enroute)
            if self._changed:
                news = output.visits, output.forecasts, output.enroute, output.corrections
                self._changed({record.user for some in news for record in some} | output.stale)
            self.broadcast.send("corrections", output.corrections)
            self.broadcast.send("enroute", output.enroute)
            self.broadcast.send("predictions", output.forecasts)
            if embedded.hgarn and output.visits:
                self.monitor.hgarn_batch.observe(len(output.visits))
            self.monitor.latency_s.observe(time.perf_counter() - started_s)

    def _store_for_relay(self) -> None:
        """Have the relay store its messages in the same transaction as what they came of."""
        outputs, self._batch.unrelayed = self._batch.unrelayed, []
        if self.relay:
            records: list[Record] = []
            for output in outputs:
                records += *output.corrections, *output.forecasts, *output.enroute
            self.relay.note(records, self._embedded.users.histories)

    def _refusable[Result](self, work: Callable[[EmbeddedEngine], Result]) -> Result:
        """Do work that changes nothing if it is refused, so that other requests' events stay."""
        with self._state() as embedded:
            try:
                return work(embedded)
            except (BadRequest, ModelError) as error:
                refusal = error
        raise refusal

    def _report_model(self, output: Output) -> None:
        """Show a model's failure in the log and in `/healthz`, until it copes with a visit.

        The post succeeds all the same: its events are stored, and some phones never send twice.
        """
        if output.model_error:
            log.error("%s; the events are stored, but forecasts may be missing", output.model_error)
            self.monitor.problems["model"] = MODEL_FAILED
        elif output.visits:
            self.monitor.problems.pop("model", None)

    @contextmanager
    def _state(self) -> Iterator[EmbeddedEngine]:
        """Yield the engine, and turn an SQLite error within the block into `Unavailable`.

        After a failure, memory may be ahead of what is stored. The open batch is then marked as
        lost, and the next use reloads the engine from the file.
        """
        try:
            if self._batch.is_lost:
                self._embedded.resume()
                self._batch = _Batch()
            yield self._embedded
        except apsw.Error as error:
            self._batch.is_lost = True
            why = self.monitor.problems["store"] = f"SQLite failed: {error}"
            raise Unavailable(why) from None
        except Exception as error:
            self._batch.is_lost = True
            if isinstance(error, ModelError):
                self.monitor.problems["model"] = MODEL_FAILED
            raise
