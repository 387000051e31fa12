"""Processing one partition of the locations topic, with one commit for each batch of records."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

import numpy as np

from roamcast.models.errors import BadRequest
from roamcast.models.tracking.clock import CLOCK_SKEW_MS
from roamcast.models.tracking.loop import TICK
from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.store import Commit, digest
from roamcast.stream.admin import erasure
from roamcast.stream.clock import SYSTEM_CLOCK, Clock
from roamcast.stream.engine import timers
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.output import Output
from roamcast.stream.engine.stateful import StatefulEngine
from roamcast.stream.kafka import receipt
from roamcast.stream.kafka.markers import marker
from roamcast.stream.kafka.namings import naming_in
from roamcast.stream.kafka.records import FORWARDED, KafkaRecord, OutgoingRecord, Topic
from roamcast.stream.kafka.ticks import decode_with_ticks, tick_record
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.messages.encoding import encode
from roamcast.stream.messages.schema import Correction, Enroute, Forecast
from roamcast.stream.worker.claim import Claim

# A rejected record's key is cut to this length. A key can be as large as a record, and the broker
# would then refuse the rejection, which would block the outbox.
MAX_KEY_BYTES = 512
NO_OWNER = -1


class Partition(Claim):
    """Claims a partition of the locations topic, and runs its records through an engine."""

    def __init__(
        self,
        number: int,
        store: RedisNamespace,
        engine: Engine,
        n_partitions: int = 1,
        cached_users: int | None = None,
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        super().__init__(number, store)
        self.stateful = StatefulEngine(self.stored, engine, n_partitions, cached_users)
        self._clock = clock
        self._store = store
        self._ticked: set[str] = set()  # The users whose tick has been sent, and not yet read.

    def tick(self, now_ms: int) -> None:
        """Put a tick into `unsent` for each user whose timer has run out by the wall clock.

        Ticks need no commit, since the timers are stored and would run out again.
        """
        ticks = timers.expired(self.stateful.engine.users, now_ms)
        for user, time_ms in zip(ticks.users, ticks.columns.time_ms.tolist(), strict=True):
            if user not in self._ticked:
                self._ticked.add(user)
                self.unsent.append(tick_record(user, time_ms, self.number))

    def erase(self, users: Sequence[str]) -> None:
        """Erase users from the partition, in Redis and in memory."""
        self.stateful.follow_removal(erasure.erase(users, self))
        self._ticked.difference_update(users)

    def carry_out_requests(self) -> None:
        """Erase the users whom `forget` has named, and put its markers into `unsent`."""
        requests = self.stored.requests
        if users := requests.to_erase():
            unknown = self.stateful.trackers.load(users)
            if known := [user for user in users if user not in unknown]:
                self.erase(known)
            requests.erased(users)
        if times_ms := requests.to_mark():
            markers = [marker(*each, self.number) for each in times_ms.items()]
            self.commit(Commit(self.stored.offset), markers)
            requests.marked(times_ms)

    def apply(self, records: Sequence[KafkaRecord]) -> Output:
        """Process records and commit the changes, leaving the records to publish in `unsent`.

        Only the last record may be a naming. Raises `ModelError` and commits nothing if a model
        fails.
        """
        received_ms, now_ms = receipt.all_received_ms(records), self._clock.now_ms()
        # A producer may omit the timestamp, or have a clock that is ahead.
        received_ms[(received_ms < 0) | (received_ms > now_ms + CLOCK_SKEW_MS)] = now_ms
        decoded = decode_with_ticks(records, received_ms)
        users, columns = decoded.events.users, decoded.events.columns
        is_tick = columns.kind == TICK
        self._ticked.difference_update(users[i] for i in is_tick.nonzero()[0])
        ignored = self._store.is_ignored(users, erasure.dated_ms(columns))
        markers, forgotten = [], []
        if ignored.any():
            forgotten = np.flatnonzero(ignored & ~is_tick).tolist()
            markers = self._renewed_markers(decoded.take(forgotten), records)
            decoded = decoded.take(np.flatnonzero(~ignored).tolist())
        decoded, forwards = self._split_by_owner(decoded)
        output = self.stateful.process(decoded.events)
        # Nothing is committed, so the records wait until the model is fixed.
        if output.model_error:
            raise output.model_error
        if naming := naming_in(records[-1]):
            with suppress(BadRequest):  # The place, or its user, may have gone since it was sent.
                self.stateful.name_place(*naming)
        for unusable in decoded.unusable:
            output.summary.reject_unread(unusable.reason.name.lower())
        if forgotten:
            output.summary.reject_unread("forgotten", len(forgotten))

        outgoing = markers + forwards + self._outgoing(output, decoded, records)
        self.commit_through(records[-1], self.stateful.changes(), outgoing)
        return output

    def _renewed_markers(
        self, ignored: Decoded, records: Sequence[KafkaRecord]
    ) -> list[OutgoingRecord]:
        """Return new markers for forgotten users whose old events were sent here afterwards.

        Retention would delete the first marker before such events, and a rebuild would then apply
        them.
        """
        sent_ms = dict(
            zip(ignored.events.users, (records[i].timestamp for i in ignored.records), strict=True)
        )
        forgotten_ms = self._store.forgotten_ms(list(map(digest, sent_ms)))
        return [
            marker(digest(user), time_ms, self.number)
            for user, time_ms in zip(sent_ms, forgotten_ms, strict=True)
            if sent_ms[user] > time_ms
        ]

    def _split_by_owner(self, decoded: Decoded) -> tuple[Decoded, list[OutgoingRecord]]:
        """Return this partition's own events, and records that forward the others to their owners.

        This also reads the trackers that are not cached, and adopts the users who have no owner.
        A tick is neither forwarded nor a reason to adopt, or it could bring an erased user back.
        """
        users = decoded.events.users
        unseen = self.stateful.trackers.load(users)
        if not unseen:
            return decoded, []
        is_event = (decoded.events.columns.kind != TICK).tolist()
        senders, owners = set(compress(users, is_event)), dict.fromkeys(unseen, NO_OWNER)
        if new := [user for user in unseen if user in senders]:
            owners.update(zip(new, self._store.adopt(new, self.number), strict=True))
        ours, forwards = [], []
        for i, user in enumerate(users):
            owner = owners.get(user, self.number)
            if owner == self.number:
                ours.append(i)
            elif is_event[i]:
                received_ms = int(decoded.events.columns.received_ms[i])
                fields = user.encode(), decoded.sources[i], owner, received_ms, ((FORWARDED, b""),)
                forwards.append(OutgoingRecord("locations", *fields))
        return decoded.take(ours) if len(ours) < len(users) else decoded, forwards

    def _outgoing(
        self, output: Output, decoded: Decoded, records: Sequence[KafkaRecord]
    ) -> list[OutgoingRecord]:
        """Return the records to publish for a batch: all that it found, and its rejections."""
        found: dict[Topic, Sequence[Forecast | Enroute | Correction]] = {
            "predictions": output.forecasts,
            "enroute": output.enroute,
            "corrections": output.corrections,
        }
        outgoing = [
            OutgoingRecord(topic, record.user.encode(), encode(record))
            for topic, published in found.items()
            for record in published
        ]
        # Visits are dated by their commit, so that HGARN can tell whether a `forget` came later.
        now_ms = self._clock.now_ms()
        outgoing += [
            OutgoingRecord("visits", visit.user.encode(), encode(visit), None, now_ms)
            for visit in output.visits
        ]
        for event, reason in output.rejected:
            user, record = decoded.events.users[event], records[decoded.records[event]]
            outgoing.append(self._rejection(record, user.encode(), decoded.sources[event], reason))
        for index, data, why, detail in decoded.unusable:
            record, reason = records[index], why.name.lower()
            key = record.key and record.key[:MAX_KEY_BYTES]
            outgoing.append(self._rejection(record, key, data, reason, detail=detail))
        return outgoing

    def _rejection(
        self, record: KafkaRecord, key: bytes | None, data: bytes, reason: str, **more: str
    ) -> OutgoingRecord:
        headers = {"reason": reason, **more, "source": f"{self.number}/{record.offset}"}
        encoded = tuple((name, text.encode()) for name, text in headers.items())
        return OutgoingRecord("rejected", key, data, headers=encoded)
