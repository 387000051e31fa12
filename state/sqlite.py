"""All state in one SQLite file, for one process. Its values are those that Redis would hold."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from roamcast.models.crowd.counts import VISITORS, CountKey, CrowdCounts, CrowdPlace
from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import ModelState
from roamcast.models.settings import Settings
from roamcast.state import codec
from roamcast.state.format_mark import check_mark, new_mark, raised_mark
from roamcast.state.store import SCAN, Commit

_APPLICATION_ID = int.from_bytes(b"roam")
TABLES = 1  # the version of the schema; that of the values is `formats.FORMAT`
_SCHEMA = f"""
PRAGMA user_version = {TABLES};
PRAGMA application_id = {_APPLICATION_ID};
CREATE TABLE meta (name TEXT PRIMARY KEY, data);
CREATE TABLE journal (id INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE trackers (name TEXT PRIMARY KEY, data BLOB);
CREATE TABLE histories (name TEXT PRIMARY KEY, data BLOB);
CREATE TABLE forecasts (name TEXT PRIMARY KEY, data BLOB);
CREATE TABLE landmarks (key INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE counts (kind, a, b, n, PRIMARY KEY (kind, a, b)) WITHOUT ROWID;
CREATE TABLE latest (key, lane, time_ms, PRIMARY KEY (key, lane)) WITHOUT ROWID;
"""
_BY_USER = "trackers", "histories", "forecasts"


class SqliteStore:
    def __init__(self, db: sqlite3.Connection, name: object) -> None:
        self._db, self._name = db, name
        self._is_mark_current = False

    @classmethod
    def in_memory(cls, rule: str) -> "SqliteStore":
        store = cls(sqlite3.connect(":memory:", check_same_thread=False), "memory")
        store._create(rule)
        return store

    @classmethod
    def open(cls, path: Path, rule: str | None = None) -> "SqliteStore":
        """Locked against other processes until it is closed. Given a rule, it may be a new file."""
        try:
            if rule and not path.exists():
                path.touch(0o600)
            db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=rw", timeout=1, uri=True)
        except (OSError, sqlite3.Error) as error:
            raise RoamcastError(f"cannot open {path}: {error}") from None
        store = cls(db, path)
        try:
            store._take(rule)
        except BaseException:
            db.close()
            raise
        return store

    def close(self) -> None:
        self._db.close()

    def copy_in_memory(self) -> "SqliteStore":
        self._db.backup(db := sqlite3.connect(":memory:", check_same_thread=False))
        return SqliteStore(db, self._name)

    def save(self, path: Path) -> None:
        """Replace what a state file holds, in one transaction."""
        with closing(SqliteStore.open(path, "to be replaced")) as other:
            self._db.backup(other._db)

    def check(self, rule: str) -> None:
        check_mark(str(self.meta("format")), rule, str(self._name), "this has", "file")

    def meta(self, name: str) -> bytes | str | None:
        return self._read("meta", [name]).get(name)

    def set_meta(self, name: str, data: bytes | str) -> None:
        with self._db:
            self._write("meta", {name: data})

    def commit(self, commit: Commit, forecasts: Mapping[str, bytes]) -> None:
        """All of it is on disk when this returns, or none.

        `forecasts` are users' latest, and empty for those whose latest no longer holds.
        """
        with self._db as db:
            if not self._is_mark_current and commit != Commit():
                self._raise_mark()
            if commit.checkpoint:
                self._write("trackers", commit.checkpoint)
                db.execute("DELETE FROM journal")
            if commit.packed_trackers:
                db.execute("INSERT INTO journal (data) VALUES (?)", (commit.packed_trackers,))
            self._write("histories", commit.histories)
            self._write("forecasts", forecasts)
            if commit.model_states:
                self._write("meta", {"weights": codec.encode_model_states(commit.model_states)})
            if commit.crowd_counts.totals:
                self._count(commit.crowd_counts)
            if commit.erased:
                for table in _BY_USER:
                    db.executemany(f"DELETE FROM {table} WHERE name = ?", zip(commit.erased))
                # These may name a place that has just become private.
                db.execute("DELETE FROM forecasts WHERE instr(data, ?)", (b'"new":true',))
                self._write("meta", {"unscrubbed": "yes"})

    def scrub(self) -> None:
        """After an erasure, write the file anew: what was deleted is still in its free space."""
        if self.meta("unscrubbed"):
            self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
            self.set_meta("unscrubbed", "")

    def use_with(self, options: Mapping[str, object]) -> None:
        """Note the settings. Forecasts that were made with others go."""
        if options != self.options():
            with self._db:
                self._db.execute("DELETE FROM forecasts")
                self._write("meta", {"settings": orjson.dumps(options)})

    def options(self) -> dict[str, Any]:
        """The settings that it was last used with."""
        stored = orjson.loads(self.meta("settings") or "{}")
        return {name: stored[name] for name in Settings().options if name in stored}

    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        query = "SELECT data FROM journal ORDER BY id LIMIT ? OFFSET ?"
        return [
            data for (data,) in self._db.execute(query, (-1 if end < 0 else end - start + 1, start))
        ]

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read("trackers", users)

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        last, query = (
            "",
            f"SELECT name, data FROM trackers WHERE name > ? ORDER BY name LIMIT {SCAN}",
        )
        while rows := self._db.execute(query, (last,)).fetchall():
            last = rows[-1][0]
            yield dict(rows)

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read("histories", users)

    def forecasts(self, users: Sequence[str]) -> dict[str, bytes]:
        return self._read("forecasts", users)

    def model_states(self) -> dict[str, ModelState]:
        return codec.decode_model_states(self._read("meta", ["weights"]).get("weights"))

    def visitors(self, count_key: Sequence[CountKey]) -> list[int]:
        query = "SELECT total(n) FROM counts WHERE (kind, a, b) = (?, ?, ?)"
        return [int(self._db.execute(query, each).fetchone()[0]) for each in count_key]

    def all_counts(self) -> Iterator[tuple[CountKey, int]]:
        rows = self._db.execute(f"SELECT * FROM counts WHERE kind < {VISITORS}")
        return (((kind, a, b), n) for kind, a, b, n in rows)

    def all_places(self) -> Iterator[tuple[int, CrowdPlace]]:
        rows = self._db.execute("SELECT * FROM landmarks")
        return ((key, codec.decode_crowd_place(data)) for key, data in rows)

    def share(self) -> CrowdCounts:
        """The whole crowd."""
        return CrowdCounts(
            dict(self.all_places()),
            {(kind, a, b): n for kind, a, b, n in self._db.execute("SELECT * FROM counts")},
            {(key, lane): ms for key, lane, ms in self._db.execute("SELECT * FROM latest")},
        )

    def _take(self, rule: str | None) -> None:
        db = self._db
        try:
            db.execute("PRAGMA locking_mode = EXCLUSIVE")
            is_ours = db.execute("PRAGMA application_id").fetchone() == (_APPLICATION_ID,)
            if not is_ours and (not rule or db.execute("SELECT 1 FROM sqlite_master").fetchall()):
                raise sqlite3.DatabaseError("it holds something else")
            db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
            if rule and not is_ours:
                self._create(rule)
            if db.execute("PRAGMA user_version").fetchone() != (TABLES,):
                raise RoamcastError(f"{self._name} is of a later release: upgrade roamcast")
            self.check("")
            self.scrub()
        except sqlite3.Error as error:
            if "locked" in str(error):
                raise RoamcastError(
                    f"{self._name} is in use: stop `roamcast serve`, or ask it over HTTP"
                ) from None
            raise RoamcastError(f"cannot use {self._name} as roamcast's state: {error}") from None

    def _raise_mark(self) -> None:
        """Shut older releases out, in the transaction that first writes what they cannot read."""
        mark = str(self.meta("format"))
        self._is_mark_current = raised_mark(mark) == mark  # Not before it is seen to be committed.
        if not self._is_mark_current:
            self._write("meta", {"format": raised_mark(mark)})

    def _create(self, rule: str) -> None:
        self._db.executescript(f"BEGIN; {_SCHEMA}")
        self.set_meta("format", new_mark(rule))

    def _count(self, added: CrowdCounts) -> None:
        each = self._db.executemany
        landmarks = ((key, codec.encode_crowd_place(mark)) for key, mark in added.places.items())
        each("INSERT OR IGNORE INTO landmarks VALUES (?, ?)", landmarks)
        each(
            "INSERT INTO counts VALUES (?, ?, ?, ?) "
            "ON CONFLICT (kind, a, b) DO UPDATE SET n = n + excluded.n",
            ((*count_key, n) for count_key, n in added.totals.items()),
        )
        lowered = [count_key for count_key, n in added.totals.items() if n <= 0]
        each("DELETE FROM counts WHERE (kind, a, b) = (?, ?, ?) AND n <= 0", lowered)
        left = zip(lowered, self.visitors(lowered), strict=True)
        deserted = [(key,) for (kind, key, _), n in left if kind == VISITORS and not n]
        each("DELETE FROM landmarks WHERE key = ?", deserted)
        each("DELETE FROM latest WHERE key = ?", deserted)
        each(
            "INSERT INTO latest VALUES (?, ?, ?) "
            "ON CONFLICT (key, lane) DO UPDATE SET time_ms = max(time_ms, excluded.time_ms)",
            ((*lane, time_ms) for lane, time_ms in added.latest_ms.items()),
        )

    def _read(self, table: str, names: Sequence[str]) -> dict[str, bytes]:
        query = f"SELECT name, data FROM {table} WHERE name = ?"
        return dict(row for name in names for row in self._db.execute(query, (name,)))

    def _write(self, table: str, values: Mapping[str, bytes | str]) -> None:
        if values:
            self._db.executemany(
                f"INSERT INTO {table} VALUES (?, ?) "
                "ON CONFLICT (name) DO UPDATE SET data = excluded.data",
                values.items(),
            )
