"""Keeping a service's fleet up to date, from when it is first asked for until it is long unused."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol

from roamcast.models.settings import Settings
from roamcast.models.units import SECOND_MS
from roamcast.stream.fleet.fleet import Fleet
from roamcast.stream.fleet.personal import RENEWAL_MS, Subject, phase_ms
from roamcast.web.errors import Unavailable

log = logging.getLogger("roamcast.fleet")
UNUSED_S = 600.0  # The fleet is dropped once nobody has asked for it for this long.
PATIENCE_S = 10.0  # How long a request waits for the users to be counted.
ROUND_S = 0.5  # The pause between two rounds of upkeep.
CHUNK = 32  # This many users are renewed at a time, and requests are answered in between.
# After the weights have learned, this many users are renewed in each round, until all have been.
RELEARNED = 100
BEHIND_S = 10.0  # The fleet is too old to answer from once it is this far behind the store.


class FleetSource(Protocol):
    """What the fleet needs of a service. Each method raises `Unavailable` if the store fails."""

    settings: Settings

    def now_ms(self) -> int:
        """Return the time that questions with a horizon are asked at."""

    async def subjects(self, users: Sequence[str]) -> list[Subject]:
        """Return those of some users who have made a visit."""

    async def everyone(self) -> list[str]:
        """Return every user who has a history."""

    async def revisions(self) -> tuple[int, float]:
        """Return a number that changes with each erasure, and one that does with the weights."""

    async def report_changes(
        self, changed: Callable[[Iterable[str]], None], started: asyncio.Event
    ) -> None:
        """Set `started`, and from then on pass the users whose histories change to `changed`."""


class FleetKeeper:
    """Builds a fleet on demand, and renews each user in it when they change or are due."""

    def __init__(self, source: FleetSource) -> None:
        self._source, self._used_at = source, 0.0
        self._upkeep: _Upkeep | None = None
        self._task: asyncio.Task[None] | None = None

    async def fleet(self) -> Fleet:
        """Return the fleet. Raises `Unavailable` if it is not counted yet, or is far behind."""
        self._used_at = time.monotonic()
        if self._upkeep is None:
            self._upkeep = _Upkeep(self._source)
            self._task = asyncio.create_task(self._keep(self._upkeep))
        upkeep = self._upkeep
        if not upkeep.is_counted.is_set():
            try:
                await asyncio.wait_for(upkeep.is_counted.wait(), PATIENCE_S)
            except TimeoutError:
                raise Unavailable("the users are still being counted: try again") from None
        if upkeep is not self._upkeep:
            raise Unavailable("the users cannot be counted: see the log")
        await upkeep.renew_oldest_changes()  # So a client sees what it has just posted.
        if upkeep.behind_s() > BEHIND_S:
            raise Unavailable("the users' sums are out of date: try again")
        return upkeep.fleet

    def note(self, users: Iterable[str]) -> None:
        """Renew some users, whose histories have changed in a way that no record tells of."""
        if self._upkeep:
            self._upkeep.note(users)

    async def forget(self, user: str) -> None:
        """Take an erased user out at once."""
        if self._upkeep:
            await self._upkeep.forget(user)

    async def close(self) -> None:
        """Stop the upkeep."""
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=1)

    async def _keep(self, upkeep: _Upkeep) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                started = asyncio.Event()
                reporting = tasks.create_task(self._source.report_changes(upkeep.note, started))
                await started.wait()
                while time.monotonic() - self._used_at < UNUSED_S:
                    with suppress(Unavailable):  # The next round does what this one could not.
                        await upkeep.run_round()
                    await asyncio.sleep(ROUND_S)
                reporting.cancel()
        except* Exception as failures:  # The next request counts everyone afresh.
            log.warning("the fleet cannot be kept: %r", failures.exceptions[0])
        finally:
            self._upkeep = None
            upkeep.is_counted.set()


class _Upkeep:
    """Holds one fleet, and the users who wait to be renewed in it.

    Histories are read and entered under one lock, so that an older one never replaces a newer one,
    nor brings back a user who has been forgotten.
    """

    def __init__(self, source: FleetSource) -> None:
        self.fleet, self.is_counted = Fleet(source.settings), asyncio.Event()
        self._source, self._renewing = source, asyncio.Lock()
        self._changed: dict[str, float] = {}  # When each user who waits first changed, in order.
        self._by_phase: defaultdict[int, set[str]] = defaultdict(set)
        self._relearning: list[str] = []
        self._renewed_s = source.now_ms() // SECOND_MS
        self._erasures, self._steps, self._listed_at, self._read_at = -1, -1.0, 0.0, 0.0

    def note(self, users: Iterable[str]) -> None:
        """Queue some users whose histories have changed."""
        now = time.monotonic()
        for user in users:
            self._changed.setdefault(user, now)

    def behind_s(self) -> float:
        """Return how long a change has waited, or how long ago the store last answered."""
        return time.monotonic() - min([self._read_at, *islice(self._changed.values(), 1)])

    async def forget(self, user: str) -> None:
        """Take out a user who has been erased from the store."""
        async with self._renewing:
            self._remove(user)

    async def run_round(self) -> None:
        """Renew the users who have changed, come or gone, are due, or have older weights."""
        erasures, steps = await self._source.revisions()
        self._read_at = time.monotonic()
        # The users are also listed now and then, since a store that loses writes reports nothing.
        if erasures != self._erasures or self._read_at - self._listed_at > RENEWAL_MS / SECOND_MS:
            await self._renew(list(self._members() ^ set(await self._source.everyone())))
            self._erasures, self._listed_at = erasures, time.monotonic()
        for _ in range(0, len(self._changed), CHUNK):
            await self.renew_oldest_changes()
        if not self.is_counted.is_set():
            self._steps = steps
            self.is_counted.set()

        now_s, period_s = self._source.now_ms() // SECOND_MS, RENEWAL_MS // SECOND_MS
        seconds = range(self._renewed_s + 1, now_s + 1)[-period_s:]
        await self._renew([u for s in seconds for u in self._by_phase[s % period_s * SECOND_MS]])
        self._renewed_s = now_s

        if steps != self._steps and not self._relearning:
            self._steps, self._relearning = steps, list(self._members())
        await self._renew(self._relearning[-RELEARNED:])
        del self._relearning[-RELEARNED:]

    async def renew_oldest_changes(self) -> None:
        """Renew a chunk of the users who changed first, if any wait."""
        if not self._changed:
            return
        async with self._renewing:
            waited = {user: self._changed.pop(user) for user in list(islice(self._changed, CHUNK))}
            try:
                await self._read_and_enter(list(waited))
            except BaseException:
                self._changed = waited | self._changed
                raise

    def _members(self) -> set[str]:
        return set().union(*self._by_phase.values())

    def _remove(self, user: str) -> None:
        self.fleet.remove(user)
        self._by_phase[phase_ms(user)].discard(user)

    async def _renew(self, users: Sequence[str]) -> None:
        """Renew many users, and between their chunks those who change meanwhile."""
        for start in range(0, len(users), CHUNK):
            async with self._renewing:
                await self._read_and_enter(users[start : start + CHUNK])
            await self.renew_oldest_changes()

    async def _read_and_enter(self, users: Sequence[str]) -> None:
        """Enter some users as the store has them, and remove those whom it lacks."""
        subjects, now_ms = await self._source.subjects(users), self._source.now_ms()
        self._read_at = time.monotonic()
        for subject in subjects:
            self.fleet.renew(subject, now_ms)
            self._by_phase[phase_ms(subject.user)].add(subject.user)
        for user in set(users) - {subject.user for subject in subjects}:
            self._remove(user)
        await asyncio.sleep(0)
