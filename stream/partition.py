"""One partition of the locations topic: records in, one commit, records out."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from roamcast.models.adaptive.model import Adaptive
from roamcast.models.arrays import Array
from roamcast.models.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.state.redis_store import Commit, RedisStore
from roamcast.state.users import UNKNOWN, Users
from roamcast.stream import messages
from roamcast.stream.claim import Claim, Record
from roamcast.stream.engine import Engine, Output, make_model
from roamcast.stream.events import Decoded, decode
from roamcast.stream.outbox import Outgoing
from roamcast.stream.summary import Summary

JOURNAL_BYTES = 8 << 20  # then its trackers are written one by one, and it starts again
CACHED_TRACKERS = 200_000
CACHED_HISTORIES = 4096


class Partition(Claim):
    def __init__(self, number: int, store: RedisStore, settings: Settings, crowd: Crowd) -> None:
        super().__init__(number, store)
        weights = self.stored.weights()
        self._model = make_model(settings, codec.decode_weights(weights) if weights else None)
        self.engine = Engine(settings, crowd, [self._model])
        self._store = store
        self._journal_bytes = sum(map(len, self.stored.journal))
        self._journaled = [codec.decode_trackers(self._users, data) for data in self.stored.journal]
        self.stored.journal.clear()

    @property
    def _users(self) -> Users:
        return self.engine.users

    def apply(self, records: Sequence[Record]) -> Summary:
        """Commit what the records change, leaving what they produce in `unsent`."""
        received_ms = np.array([record.timestamp for record in records], np.int64)
        decoded = decode([record.value for record in records], received_ms)
        decoded, forwards = self._load_trackers(decoded, records)
        tracked = self.engine.track(decoded.events)
        movers = list(dict.fromkeys(tracked.movers))
        self._load_histories(movers)
        output = self.engine.forecast(tracked)
        for unusable in decoded.unusable:
            output.summary.reject_unread(unusable.reason.name.lower())

        histories = self._users.histories
        commit = Commit(
            next_offset=records[-1].offset + 1,
            histories={user: codec.encode_history(histories[user]) for user in movers},
            tally=output.tally,
        )
        if output.tally.counts and isinstance(self._model, Adaptive):
            commit.weights = codec.encode_weights(self._model.weights)
        self._add_trackers(commit, np.unique(tracked.slots))
        self.commit(commit, forwards + self._outgoing(output, decoded, records))
        self._evict()
        return output.summary

    def _load_trackers(
        self, decoded: Decoded, records: Sequence[Record]
    ) -> tuple[Decoded, list[Outgoing]]:
        """Read the trackers that are not cached, and send on the events of others' users."""
        events = decoded.events
        unknown = np.flatnonzero(self._users.find(events.users) == UNKNOWN)
        if not len(unknown):
            return decoded, []
        uncached = list(dict.fromkeys(events.users[i] for i in unknown.tolist()))
        stored = self.stored.trackers(uncached)
        codec.decode_each_tracker(self._users, stored)
        unseen = [user for user in uncached if user not in stored]
        owners = dict(zip(unseen, self._store.adopt(unseen, self.number), strict=True))
        ours, forwards = [], []
        for i, user in enumerate(events.users):
            owner = owners.get(user, self.number)
            if owner == self.number:
                ours.append(i)
            else:
                received_ms = records[decoded.records[i]].timestamp
                source = decoded.sources[i]
                forwards.append(Outgoing("locations", user.encode(), source, owner, received_ms))
        return decoded.take(ours) if forwards else decoded, forwards

    def _load_histories(self, movers: list[str]) -> None:
        histories = self._users.histories
        for user in movers:
            if user in histories:
                histories[user] = histories.pop(user)  # last in the dict, so last to be evicted
        stored = self.stored.histories([user for user in movers if user not in histories])
        histories.update((user, codec.decode_history(data)) for user, data in stored.items())

    def _add_trackers(self, commit: Commit, slots: Array) -> None:
        self._journaled.append(slots)
        if self._journal_bytes < JOURNAL_BYTES:
            commit.packed_trackers = codec.encode_trackers(self._users, slots)
            self._journal_bytes += len(commit.packed_trackers)
        else:
            changed = np.unique(np.concatenate(self._journaled))
            commit.checkpoint = codec.encode_each_tracker(self._users, changed)
            self._journal_bytes, self._journaled = 0, []

    def _evict(self) -> None:
        histories = self._users.histories
        for user in list(islice(histories, max(0, len(histories) - CACHED_HISTORIES))):
            del histories[user]
        # A tracker in the journal cannot be read back alone, so they go only at a checkpoint.
        if not self._journaled and len(self._users.names) > CACHED_TRACKERS:
            self.engine.users = Users()

    def _outgoing(
        self, output: Output, decoded: Decoded, records: Sequence[Record]
    ) -> list[Outgoing]:
        outgoing = [Outgoing("predictions", user.encode(), json) for user, json in output.forecasts]
        visits = map(messages.visit, output.visits)
        outgoing += [Outgoing("visits", user.encode(), json) for user, json in visits]
        for event, reason in output.rejected:
            record = records[decoded.records[event]]
            outgoing.append(self._rejection(record, decoded.sources[event], reason=reason))
        for index, data, why, detail in decoded.unusable:
            rejection = self._rejection(
                records[index], data, reason=why.name.lower(), detail=detail
            )
            outgoing.append(rejection)
        return outgoing

    def _rejection(self, record: Record, data: bytes, **headers: str) -> Outgoing:
        headers["source"] = f"{self.number}/{record.offset}"
        encoded = tuple((name, text.encode()) for name, text in headers.items())
        # A key can be as large as a record, and one that is too large would block the outbox.
        return Outgoing("rejected", record.key and record.key[:512], data, headers=encoded)
