"""What the worker's loop needs of the consumer that feeds it. `faust_source.py` provides that."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from aiokafka import TopicPartition

from roamcast.stream.kafka.records import KafkaRecord


class Poll(NamedTuple):
    """All the records that were fetched while the worker was busy, by partition.

    Polls are numbered, and a number is skipped whenever records may have been missed or replaced:
    at a rebalance, at a broken connection, and at an offset that the topic does not have.
    """

    number: int
    assigned: frozenset[int]
    records: Mapping[int, list[KafkaRecord]]
    # By partition, the offset after this poll. Transactions leave offsets that hold no record.
    read_to: Mapping[int, int] = {}


class PollSource(Protocol):
    """A member of a consumer group, whose position the worker sets."""

    async def held(self, partitions: Collection[TopicPartition]) -> dict[int, range]:
        """Return the offsets that each partition holds now."""

    async def seek_all(self, offsets: Mapping[TopicPartition, int]) -> int | None:
        """Go on from these offsets, and return the number of the first poll from there.

        Returns None instead if the source no longer has exactly these partitions.
        """

    async def report(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Commit offsets to the consumer group, to show how far results have been published."""

    def lag(self, offsets: Mapping[TopicPartition, int]) -> int:
        """Return how many records lay beyond these offsets at the last fetch."""
