"""Opening an SQLite database so that no byte of a deleted row stays in its file.

`PRAGMA secure_delete` overwrites a row where it stands. But when SQLite moves rows between pages,
it leaves copies in the unused middle of those pages, and about one row in a hundred outlives its
deletion there. Rewriting the whole file would remove them. Instead, that unused part is zeroed
whenever a page is written to the file. https://www.sqlite.org/fileformat2.html#b_tree_pages
describes the layout.
"""

import struct
from collections.abc import Buffer
from pathlib import Path

import apsw

BUSY_MS = 1000
_FILE_HEADER_BYTES = 100  # The first page begins with these.
# The size of a b-tree page's header, by its first byte. Any other page begins with the number of a
# page, whose first byte is 0 or 1 in a file of fewer than `_MAX_PAGES`.
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}
_MAX_PAGES = (1 << 25) - 1


def connect(path: Path | None) -> apsw.Connection:
    """Open a database file that exists, or with None a new database in memory."""
    name = str(path.absolute()) if path else ":memory:"
    db = apsw.Connection(name, apsw.SQLITE_OPEN_READWRITE, _VFS_NAME)
    db.set_busy_timeout(BUSY_MS)
    db.execute("PRAGMA locking_mode = EXCLUSIVE; PRAGMA secure_delete = ON").fetchall()
    return db


def use_log(db: apsw.Connection) -> None:
    """Have a database commit through a write-ahead log, and wait for the disk each time."""
    pragmas = "journal_mode = WAL", "synchronous = FULL", f"max_page_count = {_MAX_PAGES}"
    for pragma in pragmas:
        db.execute(f"PRAGMA {pragma}").fetchall()


def flush(db: apsw.Connection) -> None:
    """Empty the write-ahead log and the page cache, both of which hold pages as they once were."""
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    db.release_memory()


class _File(apsw.VFSFile):
    """A database file whose b-tree pages are written with their unused part zeroed."""

    def xWrite(self, data: Buffer, offset: int) -> None:
        page = bytearray(data)
        at = 0 if offset else _FILE_HEADER_BYTES
        if header_bytes := _HEADER_BYTES.get(page[at]):
            n_cells, end = struct.unpack_from(">HH", page, at + 3)
            start = at + header_bytes + 2 * n_cells
            page[start:end] = bytes(max(end - start, 0))
        super().xWrite(page, offset)


class _Vfs(apsw.VFS):
    """SQLite's default way to reach files, except that it opens a database as a `_File`."""

    def xOpen(self, name: str | apsw.URIFilename | None, flags: list[int]) -> apsw.VFSFile:
        kind = _File if flags[0] & apsw.SQLITE_OPEN_MAIN_DB else apsw.VFSFile
        return kind("", name, flags)


_VFS_NAME = "roamcast"
_VFS = _Vfs(_VFS_NAME, "")  # SQLite knows it by that name for as long as this object lives.
