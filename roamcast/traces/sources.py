"""The files behind what a user names: folders, patterns, archives and standard input."""

import glob
import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path, PurePath
from typing import IO, cast

import charset_normalizer
import polars as pl

from roamcast.models.errors import RoamcastError

BLOCK_CHARACTERS = 8 << 20
MAX_LINE_CHARACTERS = 64 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
_FAILURES = OSError, EOFError, zlib.error, zipfile.BadZipFile, pl.exceptions.PolarsError
# OwnTracks keeps a file a month in USER/DEVICE, and Google in a folder a year. By the end of a
# path: how many of its parts to drop, and how many before those name the user.
_MONTHLY = {
    r"/\d{4}-\d\d\.rec$": (1, 2),
    r"/\d{4}/\d{4}_[A-Z]+\.json$": (2, 1),
    r"/\d{4}_[A-Z]+\.json$": (1, 1),
}


class NotATrace(RoamcastError):
    """A file holds something else. In a folder or an archive, it is passed over."""


@dataclass
class Source:
    path: PurePath  # through an archive as if it were a folder
    open: Callable[[], IO[bytes]]  # decompressed
    on_disk: Path | None = None  # if it can be read as it is
    named: bool = True  # by the user, and not found in a folder or an archive
    user: str = ""  # of the rows that name none

    def __str__(self) -> str:
        return str(self.path)

    @property
    def inner_path(self) -> PurePath:
        return self.path.with_suffix("") if self.path.suffix.lower() == ".gz" else self.path

    @property
    def suffix(self) -> str:
        return self.inner_path.suffix.lower()

    def start(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def head(self) -> str:
        """Enough of its text to tell what it holds."""
        return next(self.pieces(1 << 16), "")

    def text(self) -> IO[str]:
        """With every line ending in LF."""
        return io.TextIOWrapper(self.open(), self._encoding)

    def pieces(self, size: int = 1 << 16) -> Iterator[str]:
        with self.text() as text:
            yield from iter(partial(text.read, size), "")

    def blocks(self, size: int = BLOCK_CHARACTERS, quote: str = "") -> Iterator[tuple[int, str]]:
        """Whole lines, never cut within quotes, and the number of the first."""
        line = 1
        with self.text() as text:
            while block := text.read(size):
                block += (rest := text.readline(MAX_LINE_CHARACTERS))
                if len(rest) == MAX_LINE_CHARACTERS:
                    raise RoamcastError(f"{self} has a line of over {len(rest):,} characters")
                if quote and quote in block and block.count(quote) % 2:
                    block += _until_closed(text, quote)
                yield line, block
                line += block.count("\n")

    @cached_property
    def _encoding(self) -> str:
        """Judged where the file first leaves ASCII, which may be far down."""
        with self.open() as file:
            blocks = iter(partial(file.read, 1 << 18), b"")
            sample = next(blocks, b"")
            is_wide = b"\0" in sample[:4]
            if sample.isascii() and not is_wide:
                sample = next((block for block in blocks if not block.isascii()), b"")
            while sample[-1:] >= b"\x80" and (more := file.read(2)):  # to the end of a character
                sample += more
        found = charset_normalizer.from_bytes(sample, threshold=1, cp_isolation=_ENCODINGS)
        best = min(found, key=lambda match: match.encoding != "utf_8" or is_wide, default=None)
        if best is None:
            raise UnicodeError
        return "utf_8_sig" if best.encoding == "utf_8" else best.encoding


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Say which file it was that could not be read."""
    try:
        yield
    except UnicodeError:
        raise RoamcastError(f"{source} mixes encodings, or is not text: save it as UTF-8") from None
    except _FAILURES as error:
        why = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise RoamcastError(f"cannot read {source}: {why}") from None


def paths_in(names: Sequence[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was itself named."""
    found: dict[Path, tuple[Path, bool]] = {}
    for name in names:
        matches = [] if name.exists() else glob.glob(str(name), recursive=True)  # noqa: PTH207
        for match in sorted(map(Path, matches)) or [name]:
            within = (path for path in sorted(match.rglob("*")) if path.is_file())
            for path in within if match.is_dir() else [match]:
                if not _is_hidden(path.relative_to(match)):
                    found.setdefault(path.resolve(), (path, path == match))
    return dict(found.values())


def sources_in(names: Sequence[Path], stack: ExitStack) -> list[Source]:
    """They can be read until the stack is closed."""
    sources = []
    for path, named in paths_in(names).items():
        with reading(path):
            sources += _unpacked(_from_disk(path, named, stack), stack)
    _name_users(sources)
    return sources


def copied(file: IO[bytes], stack: ExitStack) -> Path:
    """On disk, for what has to be read twice or out of order."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="roamcast-"))  # noqa: SIM115
    with file:
        shutil.copyfileobj(file, copy)
    copy.flush()
    return Path(copy.name)


def _from_disk(path: Path, named: bool, stack: ExitStack) -> Source:
    on_disk = path
    if str(path) == "-":
        path, on_disk = Path("stdin"), copied(sys.stdin.buffer, stack)
    elif not path.is_file():
        on_disk = copied(path.open("rb"), stack)
    return Source(path, lambda: on_disk.open("rb"), on_disk, named)


def _unpacked(source: Source, stack: ExitStack) -> list[Source]:
    magic = source.start(4)
    if magic.startswith(b"\x1f\x8b"):

        def decompressed() -> IO[bytes]:
            return cast(IO[bytes], gzip.open(source.on_disk or source.open()))

        return [replace(source, open=decompressed, on_disk=None)]
    if magic != b"PK\x03\x04" or not source.on_disk:
        return [source]
    archive = stack.enter_context(zipfile.ZipFile(source.on_disk))
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):  # a spreadsheet
        return [source]
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise RoamcastError(f"{source} has a password: unpack it first")
    names = [n for n in sorted(archive.namelist()) if n[-1] != "/" and not _is_hidden(PurePath(n))]
    named = source.named and len(names) == 1
    members = (Source(source.path / n, partial(archive.open, n), named=named) for n in names)
    return [found for member in members for found in _unpacked(member, stack)]


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _name_users(sources: list[Source]) -> None:
    """After the file, with as many of its folders as it takes to tell two files apart."""

    def owner(source: Source) -> tuple[tuple[str, ...], int]:
        path = os.path.abspath(source.inner_path)  # noqa: PTH100 (it leaves links as they are)
        parts = PurePath(path).with_suffix("").parts
        for pattern, (up, depth) in _MONTHLY.items():
            if re.search(pattern, path):
                return parts[:-up], depth
        return parts, 1

    owners = list(map(owner, sources))
    endings = Counter(parts[i:] for parts in dict(owners) for i in range(len(parts)))
    for source, (parts, depth) in zip(sources, owners, strict=True):
        while endings[parts[-depth:]] > 1:
            depth += 1
        source.user = "/".join(parts[-depth:]).encode(errors="replace").decode()


def _until_closed(text: IO[str], quote: str) -> str:
    lines: list[str] = []
    while len(lines) < 10_000 and (line := text.readline(MAX_LINE_CHARACTERS)):
        lines.append(line)
        if line.count(quote) % 2:
            break
    return "".join(lines)
