"""Learning old traces in one process, and storing the result in Redis for workers to carry on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import polars as pl

from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import ModelState
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.redis.partition import Fenced, PartitionStore
from roamcast.state.store import Commit, digest
from roamcast.state.tracker_cache import TrackerCache
from roamcast.state.users import Users
from roamcast.stream.engine.announcer import BatchModel
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.engine.stateful import StatefulEngine
from roamcast.stream.fleet.personal import outlook_host
from roamcast.stream.kafka.sending import partition_of
from roamcast.traces.rejections import RejectionLog

USERS_PER_COMMIT = 2000


class Backfill:
    """Claims a whole namespace, and runs one engine over all its partitions.

    Pass each table through `admit` and then to `engine`. Nothing of a user is written before
    `finish`, and then all of it or none.
    """

    def __init__(
        self,
        settings: Settings,
        namespace: RedisNamespace,
        partitions: int,
        hgarn: BatchModel | None = None,
        announces_enroute: bool = False,
    ) -> None:
        """Claim the namespace's partitions, or `partitions` new ones if it has none yet."""
        namespace.check(settings)
        numbers = range(max(namespace.partitions(), default=partitions - 1) + 1)
        self._namespace = namespace
        with self._claimed():
            self._stores = [namespace.claim(number, from_workers=False) for number in numbers]
        self._owners: dict[str, int] = {}
        # Users are committed in groups, each with its partition and what it adds to the crowd.
        self._groups: list[tuple[int, list[str], CrowdCounts]] = []
        self._counts: dict[str, CrowdCounts] = {}
        # The users of each partition who have a timer running. They are kept from the engine, whose
        # trace says nothing of how long they have been silent.
        self._waiting = [Users() for _ in numbers]
        crowd = Crowd()
        with self._claimed():
            for store, waiting in zip(self._stores, self._waiting, strict=True):
                crowd.absorb(store.share()[0])
                TrackerCache(store, waiting).checkpoint(commit := Commit())
                waiting.keep_trackers(waiting.with_timers())
                store.commit_in_place(commit)
        engine = Engine(
            settings,
            crowd,
            enroute=enroute_host(settings),
            announces_enroute=announces_enroute,
            outlook=outlook_host(settings),
            batch_model=hgarn,
            counts_of=self._counts.__getitem__,
        )
        self.engine = StatefulEngine(_AllPartitions(self._stores, self._owners), engine)

    def admit(self, rows: pl.DataFrame, rejections: RejectionLog) -> pl.DataFrame:
        """Give each new user a partition, and return the rows that no `forget` has cancelled."""
        everyone = rows["user"].unique().to_list()
        forgotten_ms = self._namespace.forgotten_ms(list(map(digest, everyone)))
        rows = rejections.without_forgotten(rows, everyone, forgotten_ms)
        users = [u for u in rows["user"].unique(maintain_order=True) if u not in self._owners]
        owned = defaultdict(list, self._namespace.owned(users) if users else {})
        known = {user for some in owned.values() for user in some}
        for user in users:
            if user not in known:
                owned[partition_of(user.encode(), len(self._stores))].append(user)
        for number, theirs in owned.items():
            self._owners |= dict.fromkeys(theirs, number)
            for start in range(0, len(theirs), USERS_PER_COMMIT):
                group, added = theirs[start : start + USERS_PER_COMMIT], CrowdCounts()
                self._groups.append((number, group, added))
                self._counts |= dict.fromkeys(group, added)
        return rows

    def finish(self) -> None:
        """Store everything. A partition that has a state for the model keeps its own."""
        learned = self.engine.learned()
        with self._claimed():
            for store in self._stores:
                # Before any user is given an owner, this also finds out whether it is still ours.
                store.commit_in_place(Commit(model_states=learned | store.model_states()))
            for number, users, added in self._groups:
                self._namespace.adopt(users, number)
                commit = replace(self.engine.changes_of(users), crowd_counts=added)
                self._stores[number].commit_in_place(commit)
            for number in {number for number, _, _ in self._groups}:
                self._journal_timers(number)

    def _journal_timers(self, number: int) -> None:
        """Put the trackers that have a timer running into a partition's emptied journal."""
        ours = self.engine.engine.users
        for users, owner in (ours, number), (self._waiting[number], None):
            timed = users.with_timers()
            slots = timed[[self._owners.get(users.names[slot]) == owner for slot in timed]]
            if len(slots):
                packed = codec.encode_trackers(users, slots)
                self._stores[number].commit_in_place(Commit(packed_trackers=packed))

    @contextmanager
    def _claimed(self) -> Iterator[None]:
        """Explain the failure if a worker takes a partition back during the block."""
        try:
            yield
        except Fenced:
            raise RoamcastError(
                f"a worker took namespace {self._namespace.namespace} during the backfill: "
                "stop it, and run this again"
            ) from None


class _AllPartitions:
    """Reads the partitions of a namespace as one `UserStore`, given who owns each user."""

    def __init__(self, stores: Sequence[PartitionStore], owners: dict[str, int]) -> None:
        self._stores, self._owners = stores, owners

    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        return []  # The backfill has put every tracker into a checkpoint.

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read(PartitionStore.trackers, users)

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read(PartitionStore.histories, users)

    def model_states(self) -> dict[str, ModelState]:
        return self._stores[0].model_states()

    def _read(
        self, read: Callable[[PartitionStore, list[str]], dict[str, bytes]], users: Sequence[str]
    ) -> dict[str, bytes]:
        owned = defaultdict(list)
        for user in users:
            owned[self._owners[user]].append(user)
        found: dict[str, bytes] = {}
        for number, theirs in owned.items():
            found |= read(self._stores[number], theirs)
        return found
