"""Old traces into Redis, through one engine, so that workers carry on from them."""

from collections import defaultdict

import polars as pl

from roamcast.models.adaptive.model import Adaptive
from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.state.redis.namespace import RedisNamespace, digest
from roamcast.state.redis.partition import Fenced
from roamcast.state.store import Commit
from roamcast.state.tracker_cache import TrackerCache
from roamcast.stream.engine.core import Engine, Output, make_model
from roamcast.stream.kafka.sending import partition_of
from roamcast.traces.rejections import RejectionLog

USERS_A_COMMIT = 2000


class Backfill(Engine):
    """Nothing of a user is written before `finish`, and then all of it or none."""

    def __init__(self, settings: Settings, store: RedisNamespace, partitions: int) -> None:
        """`partitions` counts only if the namespace is new."""
        store.check(settings)
        numbers = range(max(store.partitions(), default=partitions - 1) + 1)
        self._store, self._stored = store, [store.claim(n, from_workers=False) for n in numbers]
        super().__init__(settings, Crowd(), [make_model(settings, self._stored[0].weights())])
        for stored in self._stored:
            self.crowd.absorb(stored.share()[0])
        self._trackers = [TrackerCache(stored, self.users) for stored in self._stored]
        self._commits: list[tuple[int, list[str], CrowdCounts]] = []
        self._additions: dict[str, CrowdCounts] = {}

    def admit(self, rows: pl.DataFrame, account: RejectionLog) -> pl.DataFrame:
        """Read what is stored of these rows' users. Returns the rows, less the forgotten."""
        everyone = rows["user"].unique().to_list()
        forgotten_ms = self._store.forgotten_ms(list(map(digest, everyone)))
        if any(forgotten_ms):
            old = rows["time"] <= rows["user"].replace_strict(everyone, forgotten_ms)
            account.unread.update({"forgotten": int(old.sum())} if old.any() else {})
            rows = rows.filter(~old)
        users = [u for u in rows["user"].unique(maintain_order=True) if u not in self._additions]
        owned = defaultdict(list, self._store.owned(users) if users else {})
        known = {user for some in owned.values() for user in some}
        for user in users:
            if user not in known:
                owned[partition_of(user.encode(), len(self._stored))].append(user)
        for number, theirs in owned.items():
            for start in range(0, len(theirs), USERS_A_COMMIT):
                some, added = theirs[start : start + USERS_A_COMMIT], CrowdCounts()
                self._trackers[number].load(some)
                for user, data in self._stored[number].histories(some).items():
                    self.users.histories[user] = codec.decode_history(data)
                self._commits.append((number, some, added))
                self._additions |= dict.fromkeys(some, added)
        return rows

    def tally_of(self, user: str, output: Output) -> CrowdCounts:
        return self._additions[user]

    def finish(self) -> None:
        (model,) = self.models
        try:
            for stored in self._stored:
                # Before any user is given an owner, this also finds out whether it is still ours.
                commit = Commit(stored.offset, stored.outbox())
                if isinstance(model, Adaptive) and stored.weights() is None:
                    commit.weights = codec.encode_weights(model.weights)
                stored.commit(commit)
            for number, users, added in self._commits:
                self._write(number, users, added)
        except Fenced:
            raise RoamcastError(
                f"a worker took namespace {self._store.namespace} during the backfill: "
                "stop it, and run this again"
            ) from None

    def _write(self, number: int, users: list[str], added: CrowdCounts) -> None:
        stored, histories = self._stored[number], self.users.histories
        changed = {
            user: codec.encode_history(histories[user]) for user in users if user in histories
        }
        commit = Commit(stored.offset, stored.outbox(), histories=changed, crowd_counts=added)
        self._trackers[number].checkpoint(commit, self.users.find(users))
        self._store.adopt(users, number)
        stored.commit(commit)
