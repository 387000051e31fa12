"""A partition that a worker holds, and the order in which its work becomes final."""

from zlib import crc32

from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.store import Commit
from roamcast.stream.kafka.records import KafkaRecord, OutgoingRecord
from roamcast.stream.worker import outbox


class Claim:
    """Creating one takes the partition over. After any exception it must be dropped."""

    def __init__(self, number: int, store: RedisNamespace) -> None:
        self.number = number
        self.stored = store.claim(number)
        self.unsent = outbox.decode(self.stored.outbox())
        # What came of the records before this offset has been published, even if Redis has lost
        # them. The crowd has moved on, so a forecast that was made again would have other bytes.
        self.published = 0

    def commit(self, commit: Commit, outgoing: list[OutgoingRecord]) -> None:
        """Store state, offset and outbox at once. The records wait in `unsent`."""
        if commit.next_offset <= self.published:
            outgoing = [record for record in outgoing if record.topic == "locations"]
        self.unsent += outgoing
        commit.outbox = outbox.encode(self.unsent)
        self.stored.commit(commit)

    def commit_through(
        self, last: KafkaRecord, commit: Commit, outgoing: list[OutgoingRecord]
    ) -> None:
        """Commit what came of the records up to and including `last`."""
        commit.next_offset, commit.bookmark = last.offset + 1, _bookmark(last)
        self.commit(commit, outgoing)

    @property
    def has_bookmark(self) -> bool:
        """Whether the last record that was applied can be recognised by `ended_with`."""
        return self.stored.bookmark.startswith(b"%d:" % (self.stored.offset - 1))

    def ended_with(self, record: KafkaRecord) -> bool:
        """Tell whether this is the last record that was applied, and not another in its place."""
        return _bookmark(record) == self.stored.bookmark

    def sent(self) -> None:
        """The broker has acknowledged `unsent`."""
        if self.unsent:
            self.stored.trim_outbox()
            self.unsent = []


def _bookmark(record: KafkaRecord) -> bytes:
    return b"%d:%d:%d" % (record.offset, record.timestamp, crc32(record.value or b""))
