"""One partition of the locations topic: records in, one commit, records out."""

import time
from collections.abc import Sequence
from itertools import islice

import numpy as np

from roamcast.models.adaptive.model import Adaptive
from roamcast.models.crowd import Crowd
from roamcast.models.settings import Settings
from roamcast.models.units import SECOND_MS
from roamcast.state import codec
from roamcast.state.partition_store import Commit
from roamcast.state.redis_store import RedisStore
from roamcast.state.trackers import Trackers
from roamcast.stream import messages
from roamcast.stream.claim import Claim, Record
from roamcast.stream.engine import Engine, Output, make_model
from roamcast.stream.events import Decoded, decode
from roamcast.stream.outbox import FORWARDED, Outgoing
from roamcast.stream.summary import Summary

CACHED_TRACKERS = 200_000  # by a worker, among all its partitions
CACHED_HISTORIES = 16_384
MAX_KEY_BYTES = 512  # a key can be as large as a record, and would then block the outbox


class Partition(Claim):
    def __init__(
        self, number: int, store: RedisStore, settings: Settings, crowd: Crowd, one_of: int = 1
    ) -> None:
        super().__init__(number, store)
        self._model = make_model(settings, self.stored.weights())
        self.engine = Engine(settings, crowd, [self._model])
        self.trackers = Trackers(self.stored, self.engine.users)
        self._histories = self.engine.users.histories
        self._store, self._one_of = store, one_of
        self._last_forgetting_ms = store.last_forgetting_ms()  # a later one takes the partition

    def apply(self, records: Sequence[Record]) -> Summary:
        """Commit what the records change, leaving what they produce in `unsent`."""
        received_ms = np.array([record.timestamp for record in records], np.int64)
        decoded = decode([record.value for record in records], received_ms)
        users, received_ms = decoded.events.users, decoded.events.columns.received_ms
        ignored = self._store.is_ignored(users, received_ms, self._last_forgetting_ms)
        if ignored.any():
            decoded = decoded.take(np.flatnonzero(~ignored).tolist())
        decoded, forwards = self._ours(decoded)
        tracked = self.engine.track(decoded.events)
        movers = list(dict.fromkeys(tracked.movers))
        self._load_histories(movers)
        output = self.engine.forecast(tracked)
        for unusable in decoded.unusable:
            output.summary.reject_unread(unusable.reason.name.lower())
        if ignored.any():
            output.summary.reject_unread("forgotten", int(ignored.sum()))

        commit = Commit(
            next_offset=records[-1].offset + 1,
            histories={user: codec.encode_history(self._histories[user]) for user in movers},
            tally=output.tally,
        )
        if output.tally.counts and isinstance(self._model, Adaptive):
            commit.weights = codec.encode_weights(self._model.weights)
        self.trackers.store(commit, np.unique(tracked.slots), CACHED_TRACKERS // self._one_of)
        self.commit(commit, forwards + self._outgoing(output, decoded, records))
        excess = len(self._histories) - CACHED_HISTORIES // self._one_of
        for user in list(islice(self._histories, max(0, excess))):
            del self._histories[user]
        return output.summary

    def _ours(self, decoded: Decoded) -> tuple[Decoded, list[Outgoing]]:
        """Read the trackers that are not cached, and send on the events of others' users."""
        users = decoded.events.users
        unseen = self.trackers.load(users)
        if not unseen:
            return decoded, []
        owners = dict(zip(unseen, self._store.adopt(unseen, self.number), strict=True))
        ours, forwards = [], []
        for i, user in enumerate(users):
            owner = owners.get(user, self.number)
            if owner == self.number:
                ours.append(i)
            else:
                received_ms = int(decoded.events.columns.received_ms[i])
                stray = user.encode(), decoded.sources[i], owner, received_ms, ((FORWARDED, b""),)
                forwards.append(Outgoing("locations", *stray))
        return decoded.take(ours) if forwards else decoded, forwards

    def _load_histories(self, movers: list[str]) -> None:
        histories = self._histories
        for user in movers:
            if user in histories:
                histories[user] = histories.pop(user)  # last in the dict, so last to be evicted
        stored = self.stored.histories([user for user in movers if user not in histories])
        histories.update((user, codec.decode_history(data)) for user, data in stored.items())

    def _outgoing(
        self, output: Output, decoded: Decoded, records: Sequence[Record]
    ) -> list[Outgoing]:
        outgoing = [Outgoing("predictions", user.encode(), json) for user, json in output.forecasts]
        # Dated by their commit, so that HGARN can tell whether that came before a `forget`.
        now_ms = int(time.time() * SECOND_MS)
        visits = map(messages.visit, output.visits)
        outgoing += [Outgoing("visits", user.encode(), json, None, now_ms) for user, json in visits]
        for event, reason in output.rejected:
            user, record = decoded.events.users[event], records[decoded.records[event]]
            outgoing.append(self._rejection(record, user.encode(), decoded.sources[event], reason))
        for index, data, why, detail in decoded.unusable:
            record, reason = records[index], why.name.lower()
            key = record.key and record.key[:MAX_KEY_BYTES]
            outgoing.append(self._rejection(record, key, data, reason, detail=detail))
        return outgoing

    def _rejection(
        self, record: Record, key: bytes | None, data: bytes, reason: str, **more: str
    ) -> Outgoing:
        headers = {"reason": reason, **more, "source": f"{self.number}/{record.offset}"}
        encoded = tuple((name, text.encode()) for name, text in headers.items())
        return Outgoing("rejected", key, data, headers=encoded)
