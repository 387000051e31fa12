"""A worker's claim on a partition, through which it commits state and outgoing records.

Records to publish are committed to an outbox together with the state. They are sent afterwards, and
deleted from the outbox once the broker has them.
"""

from zlib import crc32

from roamcast.state.redis.namespace import RedisNamespace
from roamcast.state.store import Commit
from roamcast.stream.kafka.records import KafkaRecord, OutgoingRecord
from roamcast.stream.worker import outbox


class Claim:
    """Takes a partition over when it is created, and commits to it.

    After any exception the claim must be discarded, since it may no longer match Redis.

    Attributes:
        number: The number of the partition.
        stored: The partition's store in Redis.
        unsent: The records in the outbox, which the broker may not have yet.
    """

    def __init__(self, number: int, store: RedisNamespace) -> None:
        self.number = number
        self.stored = store.claim(number)
        self.unsent = outbox.decode(self.stored.outbox())
        # The results of the records before this offset are already on Kafka. The worker sets it,
        # from its consumer group. If Redis has lost its last writes, those records are processed
        # again but their results are not sent: other users' visits have been counted since, so a
        # forecast with the same id would have different content.
        self.published_offset = 0

    def commit(self, commit: Commit, outgoing: list[OutgoingRecord]) -> None:
        """Store state, offset and outbox atomically. The outgoing records then wait in `unsent`.

        If the results up to this offset are already published, the records are dropped. Those for
        the locations topic still go: they forward events to the partition that owns their user,
        which may have lost them too.
        """
        if commit.next_offset <= self.published_offset:
            outgoing = [record for record in outgoing if record.topic == "locations"]
        self.unsent += outgoing
        commit.outbox = outbox.encode(self.unsent)
        self.stored.commit(commit)

    def commit_through(
        self, last: KafkaRecord, commit: Commit, outgoing: list[OutgoingRecord]
    ) -> None:
        """Commit the results of the records up to and including `last`, and bookmark `last`."""
        commit.next_offset, commit.bookmark = last.offset + 1, _bookmark(last)
        self.commit(commit, outgoing)

    @property
    def has_bookmark(self) -> bool:
        """Whether the record just before the stored offset has been bookmarked."""
        return self.stored.bookmark.startswith(b"%d:" % (self.stored.offset - 1))

    def ended_with(self, record: KafkaRecord) -> bool:
        """Return whether this is the last applied record, and not another at the same offset.

        Kafka uses an offset again if it has lost its last records, or if the topic was made anew.
        """
        return _bookmark(record) == self.stored.bookmark

    def mark_sent(self) -> None:
        """Empty `unsent` and the stored outbox, once the broker has acknowledged their records."""
        if self.unsent:
            self.stored.clear_outbox()
            self.unsent = []


def _bookmark(record: KafkaRecord) -> bytes:
    """Return what identifies a record: its offset, its timestamp and a checksum of its value."""
    return b"%d:%d:%d" % (record.offset, record.timestamp, crc32(record.value or b""))
