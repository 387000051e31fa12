"""A partition that a worker holds, and the order in which its work becomes final."""

from typing import Protocol

from roamcast.state.redis_store import Commit, RedisStore
from roamcast.stream import outbox
from roamcast.stream.outbox import Outgoing


class Record(Protocol):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None


class Claim:
    """Creating one takes the partition over. After any exception it must be dropped."""

    def __init__(self, number: int, store: RedisStore) -> None:
        self.number = number
        self.stored = store.claim(number)
        self.unsent = outbox.decode(self.stored.unsent) if self.stored.unsent else []

    def commit(self, commit: Commit, outgoing: list[Outgoing]) -> None:
        """Store state, offset and outbox at once. The records wait in `unsent`."""
        self.unsent += outgoing
        commit.outbox = outbox.encode(self.unsent) if self.unsent else b""
        self.stored.commit(commit)

    def sent(self) -> None:
        """The broker has acknowledged `unsent`."""
        if self.unsent:
            self.stored.trim_outbox()
            self.unsent = []
