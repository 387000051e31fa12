"""An engine whose state is in a store. The worker, `serve` and a backfill all work through it."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.history.history import History, ModelState
from roamcast.models.tables import Array, distinct
from roamcast.state import codec
from roamcast.state.store import Commit, UserStore
from roamcast.state.tracker_cache import TrackerCache
from roamcast.state.users import Users
from roamcast.stream.engine.announcer import ForecastSink
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.output import Output
from roamcast.stream.messages.events import Events

# These limits are for a whole process. The trackers of a million users fit, even if they are spread
# unevenly over its partitions.
CACHED_TRACKERS = 1_250_000
CACHED_HISTORIES = 16_384


class StatefulEngine:
    """Loads the state that a batch needs, runs the engine, and collects what changed as a commit.

    It never writes. If the caller fails to store a commit, this object is ahead of the store, and
    must be replaced.
    """

    def __init__(
        self,
        stored: UserStore,
        engine: Engine,
        n_partitions: int = 1,
        cached_users: int | None = None,
    ) -> None:
        """Connect an engine that knows no user yet to a store, and load its models' states.

        `n_partitions` is how many partitions this process owns. Each gets that share of the
        caches, which hold the trackers of `cached_users` users in all.
        """
        self.engine, self._stored, self._n_partitions = engine, stored, n_partitions
        self._cached_users = cached_users or CACHED_TRACKERS
        self.trackers = TrackerCache(stored, engine.users)
        self._histories = engine.users.histories
        self._model_states = stored.model_states()  # Those of other models are kept as they are.
        for model in engine.hosts:
            model.load(self._model_states)
        self._slots: list[Array] = []
        self._movers: dict[str, None] = {}
        self._added = CrowdCounts()

    @property
    def users(self) -> Users:
        """The users who are in memory, among whom are all that have a timer running."""
        return self.engine.users

    @property
    def announces_enroute(self) -> bool:
        """Whether the forecasts on the way are in each batch's output."""
        return self.engine.announces_enroute

    def history(self, user: str) -> History | None:
        """Return a user's history with their presumed stay and late events, if they have one."""
        self.histories([user])
        return self.engine.history(user)

    @property
    def is_full(self) -> bool:
        """Whether so much waits to be committed that the caches are over their limits."""
        waiting = max(len(self._slots), len(self._movers), len(self._added.totals) // 16)
        n_trackers = len(self.engine.users.names) - self.trackers.n_kept
        return waiting > CACHED_HISTORIES or n_trackers > self._cached_users

    def process(
        self, events: Events, sink: ForecastSink | None = None, *, is_trace: bool = False
    ) -> Output:
        """Read the trackers and histories that are not cached, and run the engine on a batch."""
        tracked = self.engine.track(events, self.trackers.slots_of(events.users), is_trace)
        self._slots.append(tracked.slots)
        if movers := dict.fromkeys(tracked.movers):
            self.histories(list(movers))
        output = self.engine.forecast(tracked, sink)
        self._movers |= movers
        self._added.add(output.crowd_counts)
        return output

    def histories(self, users: Sequence[str]) -> dict[str, History]:
        """Make sure that these users' histories are cached, and return the whole cache."""
        histories = self._histories
        for user in users:
            if user in histories:
                histories[user] = histories.pop(user)  # The last in the dict is evicted last.
        histories.update(self.peek(users))
        return histories

    def peek(self, users: Sequence[str]) -> dict[str, History]:
        """Return the histories of those users who have one, and leave the cache as it is."""
        found = {user: self._histories[user] for user in users if user in self._histories}
        stored = self._stored.histories([user for user in users if user not in found])
        return found | {user: codec.decode_history(data) for user, data in stored.items()}

    def name_place(self, user: str, place: str, name: str | None) -> str:
        """Name one of a user's places as the engine does, and have the next commit store that."""
        place = self.engine.name_place(self.histories([user]).get(user) or History(), place, name)
        self._movers[user] = None
        return place

    def changes(self) -> Commit:
        """Return all that has changed since the last call, and trim the caches to their limits."""
        commit = Commit(histories=self._encoded(self._movers), crowd_counts=self._added)
        if (states := self._model_states | self.learned()) != self._model_states:
            commit.model_states = self._model_states = states
        if self._slots:
            slots = distinct(np.concatenate(self._slots))
            self.trackers.add_to(commit, slots, self._cached_users // self._n_partitions)
        self._slots, self._movers, self._added = [], {}, CrowdCounts()
        excess = len(self._histories) - CACHED_HISTORIES // self._n_partitions
        for user in list(islice(self._histories, max(0, excess))):
            del self._histories[user]
        if len(self.engine.batch_states) > CACHED_HISTORIES:  # They are rebuilt from histories.
            self.engine.batch_states.clear()
        return commit

    def follow_removal(self, removal: Commit) -> None:
        """Drop from memory the users whom a stored commit has erased, and their part of the crowd.

        All earlier changes must have been committed before it.
        """
        self.trackers.drop(removal.erased)
        self.engine.crowd.absorb(removal.crowd_counts)
        for user in removal.erased:
            self.engine.batch_states.pop(user, None)

    def changes_of(self, users: Sequence[str]) -> Commit:
        """Return the changes of these users alone, for a caller that commits users in groups.

        Their trackers come as a checkpoint, so the journal that it replaces must be empty.
        """
        everyone = self.engine.users
        return Commit(
            checkpoint=codec.encode_each_tracker(everyone, everyone.find(users)),
            histories=self._encoded(user for user in users if user in self._movers),
        )

    def learned(self) -> dict[str, ModelState]:
        """Return the states of the models that have learned since this was last called."""
        states: dict[str, ModelState] = {}
        for model in self.engine.hosts:
            if model.has_learned:
                states |= model.dump()
        return states

    def _encoded(self, users: Iterable[str]) -> dict[str, bytes]:
        return {user: codec.encode_history(self._histories[user]) for user in users}
