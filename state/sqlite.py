"""A store that keeps all state in one SQLite file, for one process.

Its values are encoded in the same way as those in Redis.
"""

import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import IO, Any

import apsw
import orjson

from roamcast.models.crowd.counts import VISITORS, CrowdCounts, CrowdPlace
from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import ModelState
from roamcast.models.settings import Settings
from roamcast.state import codec, sqlite_file
from roamcast.state.backlog import Backlog
from roamcast.state.format_mark import check_mark, new_mark, raised_mark
from roamcast.state.recount import recount
from roamcast.state.store import SCAN, Commit, digest

_APPLICATION_ID = int.from_bytes(b"roam")
# This is the version of the SQL schema. The version of the values in it is `formats.FORMAT`.
TABLES = 1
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
SPARE_BYTES = 1_000_000  # A disk with less room than this counts as full.
# These tables have a row for each user.
_BY_USER = "trackers", "histories", "forecasts"
_FORGOTTEN = "forgotten "  # The names in `meta` that record an erasure begin with this.


class SqliteStore:
    """Stores users' state, their latest forecasts and the crowd in SQLite, as a `Store`."""

    def __init__(self, db: apsw.Connection, name: object) -> None:
        self._db, self._name = db, name
        self.backlog = Backlog(db)
        self._is_mark_current, self._erasures = False, 0

    @classmethod
    def in_memory(cls, rule: str) -> SqliteStore:
        """Create an empty store that has no file, for visits that are found with `rule`."""
        store = cls(sqlite_file.connect(None), "memory")
        store._create(rule)
        return store

    @classmethod
    def open(cls, path: Path, rule: str | None = None) -> SqliteStore:
        """Open a state file, and lock it against other processes until it is closed.

        If a visit `rule` is given, a missing or empty file becomes a new store with that rule.
        Raises `RoamcastError` if the file is in use, or is not state that this release can read.
        """
        try:
            if rule and not path.exists():
                path.touch(0o600)
            db = sqlite_file.connect(path)
        except (OSError, apsw.Error) as error:
            raise RoamcastError(f"cannot open {path}: {error}") from None
        store = cls(db, path)
        try:
            store._lock_and_check(rule)
        except BaseException:
            db.close()
            raise
        return store

    def close(self) -> None:
        """Close the database, which releases the lock on its file."""
        self._db.close()

    def copy_in_memory(self) -> SqliteStore:
        """Return a copy of the store that is held in memory, independent of the file."""
        self._copy_to(db := sqlite_file.connect(None))
        return SqliteStore(db, str(self._name))

    def save(self, path: Path) -> None:
        """Copy this store to a state file, replacing what the file holds in one transaction."""
        with closing(SqliteStore.open(path, "to be replaced")) as other:
            self._copy_to(other._db)

    def snapshot(self) -> IO[bytes]:
        """Return a temporary state file, already unlinked, that holds all that is committed."""
        self._require_room("to copy")
        beside = Path(self._name).parent if isinstance(self._name, Path) else None
        with tempfile.TemporaryDirectory(prefix=".roamcast-", dir=beside) as folder:
            self.save(path := Path(folder, "state.db"))
            return path.open("rb")

    def check(self, rule: str) -> None:
        """Raise `RoamcastError` if the store has a later format, or another grid or visit rule.

        An empty `rule` matches any.
        """
        check_mark(str(self.meta("format")), rule, str(self._name), "this has", "file")

    def meta(self, name: str) -> bytes | str | None:
        """Return a named value from the `meta` table, or None if there is none."""
        return self._read("meta", [name]).get(name)

    def set_meta(self, name: str, data: bytes | str) -> None:
        """Write a named value to the `meta` table, and commit it."""
        with self._db:
            self._write("meta", {name: data})

    def identity(self) -> str:
        """Return a random name of this store, which its copies share."""
        if not self.meta("identity"):
            self.set_meta("identity", secrets.token_hex(6))
        return str(self.meta("identity"))

    def transaction(self) -> AbstractContextManager[object]:
        """Return a context within which all writes are made at once or not at all."""
        return self._db

    def commit(self, commit: Commit, forecasts: Mapping[str, bytes] | None = None) -> None:
        """Write a commit and users' latest forecasts to disk, all at once or not at all.

        `forecasts` maps users to JSON. An empty value means that the user's latest forecast no
        longer holds.
        """
        if commit.recount == "end":  # Format 1 left copies of old rows in the file's free space.
            self._db.execute("VACUUM")
        with self._db as db:
            if not self._is_mark_current and commit != Commit():
                self._raise_mark()
            if commit.recount:
                self._note_recount(commit.recount)
            if edits := commit.journal_edits.items():
                query = "UPDATE journal SET data = ?2 WHERE id = ?1 + (SELECT min(id) FROM journal)"
                db.executemany(query, edits)
            if commit.checkpoint:
                self._write("trackers", commit.checkpoint)
                db.execute("DELETE FROM journal")
            if commit.packed_trackers:
                db.execute("INSERT INTO journal (data) VALUES (?)", (commit.packed_trackers,))
            self._write("histories", commit.histories)
            self._write("forecasts", forecasts or {})
            if commit.model_states:
                self._write("meta", {"weights": codec.encode_model_states(commit.model_states)})
            if commit.crowd_counts.totals:
                self._add_counts(commit.crowd_counts)
            if commit.erased:
                for table in _BY_USER:
                    db.executemany(f"DELETE FROM {table} WHERE name = ?", zip(commit.erased))
                self.backlog.forget(commit.erased)
                self._erasures += 1

    def scrub(self) -> None:
        """Make sure that the file holds no byte of what has been deleted."""
        sqlite_file.flush(self._db)

    def upgrade(self) -> None:
        """Convert a store of format 1. Raises `RoamcastError` first if the disk lacks room."""
        if not self.is_recounted():
            self._require_room("to upgrade")
            recount(self, self.commit)

    def probe(self) -> None:
        """Raise `apsw.Error` unless the store can be written to, and has room for more."""
        self.set_meta("checked", bytes(SPARE_BYTES))
        self.set_meta("checked", b"")

    def erasures(self) -> int:
        """Return how many commits have erased users since the store was opened."""
        return self._erasures

    def is_recounted(self) -> bool:
        """Tell whether the stored crowd is known to be the sum of the stored histories."""
        return bool(self.meta("recounted"))

    def note_forgotten(self, user: str, time_ms: int) -> None:
        """Record when a user was forgotten, under a hash of their id."""
        self.set_meta(_FORGOTTEN + digest(user).decode(), str(time_ms))

    def forgotten_ms(self) -> dict[bytes, int]:
        """Return when each erased user was last forgotten, by the `digest` of their id."""
        rows = self._db.execute("SELECT * FROM meta WHERE name LIKE ?", (f"{_FORGOTTEN}%",))
        return {name.removeprefix(_FORGOTTEN).encode(): int(time_ms) for name, time_ms in rows}

    def use_with(self, settings: Settings) -> None:
        """Record the settings in use. If they have changed, delete the stored forecasts."""
        options = settings.options | ({"areas": settings.areas_checksum} if settings.places else {})
        if options != orjson.loads(self.meta("settings") or "{}"):
            with self._db:
                self._db.execute("DELETE FROM forecasts")
                self._write("meta", {"settings": orjson.dumps(options)})

    def options(self) -> dict[str, Any]:
        """Return the settings that the store was last used with."""
        stored = orjson.loads(self.meta("settings") or "{}")
        return {name: stored[name] for name in Settings().options if name in stored}

    def journal(self, start: int = 0, end: int = -1) -> list[bytes]:
        """Return the batches of trackers since the last checkpoint. Entry `end` is included."""
        query = "SELECT data FROM journal ORDER BY id LIMIT ? OFFSET ?"
        return [
            data for (data,) in self._db.execute(query, (-1 if end < 0 else end - start + 1, start))
        ]

    def trackers(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return the trackers of those users who had one at the last checkpoint."""
        return self._read("trackers", users)

    def all_trackers(self) -> Iterator[dict[str, bytes]]:
        """Yield every user's tracker as of the last checkpoint, up to `SCAN` at a time."""
        query = f"SELECT name, data FROM trackers WHERE name > ? ORDER BY name LIMIT {SCAN}"
        trackers = {"": b""}
        while trackers := dict(self._db.execute(query, (max(trackers),))):
            yield trackers

    def histories(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return the encoded histories of those users who have one."""
        return self._read("histories", users)

    def forecasts(self, users: Sequence[str]) -> dict[str, bytes]:
        """Return users' latest stored forecasts as JSON. One that no longer holds is empty."""
        return self._read("forecasts", users)

    def model_states(self) -> dict[str, ModelState]:
        """Return what each model has learned across users, by the model's name."""
        return codec.decode_model_states(self._read("meta", ["weights"]).get("weights"))

    def users_with_histories(self) -> list[str]:
        """Return every user who has a history."""
        return [user for (user,) in self._db.execute("SELECT name FROM histories")]

    def latest_ms(self) -> dict[tuple[int, int], int]:
        """Return when places were last explored, as `CrowdCounts.latest_ms` has it."""
        return {(key, lane): ms for key, lane, ms in self._db.execute("SELECT * FROM latest")}

    def all_places(self) -> Iterator[tuple[int, CrowdPlace]]:
        """Yield each place that the store's users have visited, with its key."""
        rows = self._db.execute("SELECT * FROM landmarks")
        return ((key, codec.decode_crowd_place(data)) for key, data in rows)

    def share(self) -> CrowdCounts:
        """Return this store's share of the crowd, which is the whole crowd."""
        return CrowdCounts(
            dict(self.all_places()),
            {(kind, a, b): n for kind, a, b, n in self._db.execute("SELECT * FROM counts")},
            self.latest_ms(),
        )

    def _lock_and_check(self, rule: str | None) -> None:
        """Lock the file and check what it holds, or create the tables if it is new."""
        db = self._db
        try:
            is_ours = db.execute("PRAGMA application_id").fetchone() == (_APPLICATION_ID,)
            if not is_ours and (not rule or db.execute("SELECT 1 FROM sqlite_master").fetchall()):
                raise apsw.Error("it holds something else")
            if db.execute("PRAGMA auto_vacuum").fetchone() != (0,):  # It adds a kind of page.
                raise apsw.Error("run `PRAGMA auto_vacuum = NONE; VACUUM` on it first")
            sqlite_file.use_log(db)
            if rule and not is_ours:
                self._create(rule)
            if db.execute("PRAGMA user_version").fetchone() != (TABLES,):
                raise RoamcastError(f"{self._name} is of a later release: upgrade roamcast")
            self.check("")
            with suppress(apsw.FullError):  # A crash may have interrupted an erasure.
                sqlite_file.flush(db)
        except apsw.Error as error:
            if isinstance(error, apsw.BusyError):
                raise RoamcastError(
                    f"{self._name} is in use: stop `roamcast serve`, or ask it over HTTP (--server)"
                ) from None
            raise RoamcastError(f"cannot use {self._name} as roamcast's state: {error}") from None

    def _raise_mark(self) -> None:
        """Shut older releases out, in the transaction that first writes what they cannot read."""
        mark = str(self.meta("format"))
        # This transaction may yet roll back, so a raised mark counts only once it is read back.
        self._is_mark_current = raised_mark(mark) == mark
        if not self._is_mark_current:
            self._write("meta", {"format": raised_mark(mark)})

    def _create(self, rule: str) -> None:
        with self._db:
            self._db.execute(_SCHEMA)
            self._write("meta", {"format": new_mark(rule), "recounted": "yes"})

    def _require_room(self, purpose: str) -> None:
        """Raise unless the file's disk has room for a copy of it, and for that copy's log."""
        if isinstance(path := self._name, Path):
            needed = 2 * path.stat().st_size + SPARE_BYTES
            if shutil.disk_usage(path).free < needed:
                raise RoamcastError(f"{purpose} {path}, free {needed / 1e6:,.0f} MB on its disk")

    def _copy_to(self, db: apsw.Connection) -> None:
        with db.backup("main", self._db, "main") as backup:
            backup.step()

    def _note_recount(self, step: str) -> None:
        """Begin or end the recount of a file of format 1, within a transaction."""
        if step == "begin":
            self._db.execute("DELETE FROM landmarks; DELETE FROM counts; DELETE FROM latest")
            # A new place in a stored forecast may be a home.
            self._db.execute("DELETE FROM forecasts WHERE instr(data, ?)", (b'"new":true',))
        else:
            self._write("meta", {"recounted": "yes"})

    def _add_counts(self, added: CrowdCounts) -> None:
        """Add counts to the stored crowd, and delete the places that have no visitor left."""
        execute_many = self._db.executemany
        places = ((key, codec.encode_crowd_place(place)) for key, place in added.places.items())
        execute_many("INSERT OR REPLACE INTO landmarks VALUES (?, ?)", places)
        execute_many(
            "INSERT INTO counts VALUES (?, ?, ?, ?) "
            "ON CONFLICT (kind, a, b) DO UPDATE SET n = n + excluded.n",
            ((*count_key, n) for count_key, n in added.totals.items()),
        )
        execute_many(
            "INSERT INTO latest VALUES (?, ?, ?) "
            "ON CONFLICT (key, lane) DO UPDATE SET time_ms = max(time_ms, excluded.time_ms)",
            ((*lane, time_ms) for lane, time_ms in added.latest_ms.items()),
        )
        lowered = [count_key for count_key, n in added.totals.items() if n <= 0]
        execute_many("DELETE FROM counts WHERE (kind, a, b) = (?, ?, ?) AND n <= 0", lowered)
        query = "SELECT 1 FROM counts WHERE (kind, a, b) = (?, ?, ?)"
        deserted = [
            (count_key[1],)
            for count_key in lowered
            if count_key[0] == VISITORS and not self._db.execute(query, count_key).fetchall()
        ]
        execute_many("DELETE FROM landmarks WHERE key = ?", deserted)
        execute_many("DELETE FROM latest WHERE key = ?", deserted)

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
