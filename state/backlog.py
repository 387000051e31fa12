"""The relay's tables in SQLite: the messages that wait to be sent, and what it knows of users."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import apsw

MAX_WAITING = 100_000  # A message is dropped once this many newer ones are for its destination.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS backlog (
    destination, number, user, topic, body, made_ms,
    attempts DEFAULT 0, due_ms DEFAULT 0, holds_up DEFAULT 0, UNIQUE (destination, number));
CREATE INDEX IF NOT EXISTS backlog_by_user ON backlog (user);
CREATE INDEX IF NOT EXISTS backlog_holding_up ON backlog (destination, due_ms, user) WHERE holds_up;
CREATE TABLE IF NOT EXISTS destinations (name PRIMARY KEY, added, dropped DEFAULT 0);
CREATE TABLE IF NOT EXISTS relayed (user PRIMARY KEY, since_ms, data);
"""
_SELECT = "SELECT destination, number, user, topic, body, made_ms, attempts FROM backlog"
_ONE = "WHERE (destination, number) = (?, ?)"


class Message(NamedTuple):
    """A message that waits. Its `number` counts the messages for its destination."""

    destination: str
    number: int
    user: str
    topic: str
    body: bytes
    made_ms: int
    attempts: int


class Backlog:
    """Reads and writes the relay's tables, which a file has only once `create` has been called."""

    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def create(self) -> None:
        """Create the tables, unless they exist."""
        with self._db:
            self._db.execute(_SCHEMA)

    def transaction(self) -> AbstractContextManager[object]:
        """Return a context within which all writes are made at once or not at all."""
        return self._db

    def add(
        self, destination: str, messages: Sequence[tuple[str, str, bytes]], now_ms: int
    ) -> None:
        """Append messages, each a user, a topic and a body, and drop those that they push out."""
        db = self._db
        ((last,),) = db.execute(
            "INSERT INTO destinations (name, added) VALUES (?1, ?2) "
            "ON CONFLICT DO UPDATE SET added = added + ?2 RETURNING added",
            (destination, len(messages)),
        )
        numbered = enumerate(messages, last - len(messages) + 1)
        db.executemany(
            "INSERT INTO backlog (destination, number, user, topic, body, made_ms) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            ((destination, number, *message, now_ms) for number, message in numbered),
        )
        self._drop("WHERE destination = ? AND number <= ?", destination, last - MAX_WAITING)

    def due(self, destination: str, now_ms: int, limit: int) -> list[Message]:
        """Return the oldest messages that are due, and that none of their user holds up."""
        rows = self._db.execute(
            f"{_SELECT} WHERE destination = ?1 AND due_ms <= ?2 AND user NOT IN "
            "(SELECT user FROM backlog WHERE holds_up AND destination = ?1 AND due_ms > ?2) "
            "ORDER BY number LIMIT ?3",
            (destination, now_ms, limit),
        )
        return [Message(*row) for row in rows]

    def holds(self, message: Message) -> bool:
        """Tell whether a message still waits, and has not been erased with its user."""
        return bool(self._db.execute(f"SELECT 1 FROM backlog {_ONE}", message[:2]).fetchall())

    def remove(self, message: Message) -> None:
        """Remove a message that has been delivered."""
        self._db.execute(f"DELETE FROM backlog {_ONE}", message[:2])

    def postpone(self, message: Message, due_ms: int, holds_up: bool) -> None:
        """Count a failed attempt. With `holds_up`, the user's later messages wait too."""
        query = f"UPDATE backlog SET attempts = attempts + 1, due_ms = ?, holds_up = ? {_ONE}"
        self._db.execute(query, (due_ms, holds_up, *message[:2]))

    def give_up(self, message: Message) -> None:
        """Remove a message that cannot be delivered, and count it as dropped."""
        self._drop(_ONE, *message[:2])

    def counts(self, destination: str) -> tuple[int, int]:
        """Return how many messages wait for a destination, and how many were ever dropped."""
        query = (
            "SELECT count(*), (SELECT total(dropped) FROM destinations WHERE name = ?1) "
            "FROM backlog WHERE destination = ?1"
        )
        ((waiting, dropped),) = self._db.execute(query, (destination,))
        return waiting, int(dropped)

    def of(self, user: str) -> list[Message]:
        """Return all of a user's messages that wait."""
        if not self._exists():
            return []
        return [Message(*row) for row in self._db.execute(f"{_SELECT} WHERE user = ?", (user,))]

    def memory(self, user: str) -> bytes | None:
        """Return what the relay has noted of a user as JSON, if anything."""
        if not self._exists():
            return None
        data: bytes | None = self._db.execute(
            "SELECT data FROM relayed WHERE user = ?", (user,)
        ).get
        return data

    def remember(self, user: str, data: bytes, now_ms: int) -> None:
        """Replace what the relay has noted of a user."""
        query = "INSERT INTO relayed VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET data = ?3"
        self._db.execute(query, (user, now_ms, data))

    def users(self) -> dict[str, int]:
        """Return when each user was first noted."""
        return dict(self._db.execute("SELECT user, since_ms FROM relayed"))

    def forget(self, users: Sequence[str]) -> None:
        """Delete these users' messages, and all that is noted of them."""
        if self._exists():
            for table in "backlog", "relayed":
                self._db.executemany(f"DELETE FROM {table} WHERE user = ?", zip(users))

    def _exists(self) -> bool:
        return self._db.table_exists("main", "backlog")

    def _drop(self, where: str, destination: str, number: int) -> None:
        self._db.execute(f"DELETE FROM backlog {where}", (destination, number))
        if dropped := self._db.changes():
            query = "UPDATE destinations SET dropped = dropped + ? WHERE name = ?"
            self._db.execute(query, (dropped, destination))
