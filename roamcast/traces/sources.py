"""This module finds and opens input files, given paths, glob patterns or `-` for standard input.

Folders and zip archives are expanded into their files, and gzip is decompressed.
"""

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
from dataclasses import dataclass, field, replace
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
# Some exports have one file per month: OwnTracks in USER/DEVICE, and Google in a folder per year.
# Each pattern matches the end of such a path. Its value says how many trailing parts of the path to
# drop, and how many of the parts before those make up the user's name.
_MONTHLY = {
    r"/\d{4}-\d\d\.rec$": (1, 2),
    r"/\d{4}/\d{4}_[A-Z]+\.json$": (2, 1),
    r"/\d{4}_[A-Z]+\.json$": (1, 1),
}
# This matches a date in a path, with any folders for its year and month, and any time after it.
_DATE = re.compile(
    r"((?<=/)20\d\d/(\d\d/)?)?[-_ ]?(?<!\d)"
    r"((19|20)\d\d([-_./]?[01]\d[-_./]?[0-3]\d|[-_][01]\d)|[0-3]\d[-_.][0-3]\d[-_.]20\d\d)"
    r"([T_ -]?[0-2]?\d([-_.:h]?[0-5]\d){1,2}(Z|[ap]m)?)?(?!\d)"
)


class NotATrace(RoamcastError):
    """Raised when a file holds no trace. A file found in a folder or an archive is then skipped."""


@dataclass
class Source:
    """One input file, which may be compressed or inside an archive."""

    path: PurePath  # The file's path, in which an archive appears as a folder.
    open: Callable[[], IO[bytes]]  # A function that opens the decompressed content.
    on_disk: Path | None = None  # Where the content is on disk, if it needs no unpacking.
    named: bool = True  # Whether the file was asked for, not just found in a folder or archive.
    user: str = ""  # The user to assign to rows that name none.
    series: str = ""  # The same without any date, which files such as one a day have in common.
    # The file's reader counts here what is sound but is not an event, and adds any remarks.
    left_out: Counter[str] = field(default_factory=Counter, init=False)
    notes: list[str] = field(default_factory=list, init=False)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def inner_path(self) -> PurePath:
        """Return the path without any final `.gz`."""
        return self.path.with_suffix("") if self.path.suffix.lower() == ".gz" else self.path

    @property
    def suffix(self) -> str:
        """Return the file's extension in lower case, ignoring a final `.gz`."""
        return self.inner_path.suffix.lower()

    def start(self, size: int) -> bytes:
        """Return the first `size` bytes of the decompressed content."""
        with self.open() as file:
            return file.read(size)

    def head(self) -> str:
        """Return the beginning of the text, which is enough to recognise its format."""
        return next(self.pieces(1 << 16), "")

    def text(self) -> IO[str]:
        """Open the file as text in its detected encoding, with all line endings read as LF."""
        return io.TextIOWrapper(self.open(), self._encoding)

    def pieces(self, size: int = 1 << 16) -> Iterator[str]:
        """Yield the text in pieces of `size` characters, which may end in the middle of a line."""
        with self.text() as text:
            yield from iter(partial(text.read, size), "")

    def blocks(self, size: int = BLOCK_CHARACTERS, quote: str = "") -> Iterator[tuple[int, str]]:
        """Yield blocks of whole lines, each as the number of its first line and its text.

        A block has about `size` characters. If `quote` is given, a block that would end inside a
        quoted field is extended to the closing quote. Raises `RoamcastError` for an overlong line.
        """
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
        """Detect the encoding from the first block that is not ASCII, which may be far down."""
        with self.open() as file:
            blocks = iter(partial(file.read, 1 << 18), b"")
            sample = next(blocks, b"")
            is_wide = b"\0" in sample[:4]
            if sample.isascii() and not is_wide:
                sample = next((block for block in blocks if not block.isascii()), b"")
            # The sample must not end in the middle of a character.
            while sample[-1:] >= b"\x80" and (more := file.read(2)):
                sample += more
        found = charset_normalizer.from_bytes(sample, threshold=1, cp_isolation=_ENCODINGS)
        best = min(found, key=lambda match: match.encoding != "utf_8" or is_wide, default=None)
        if best is None:
            raise UnicodeError
        return "utf_8_sig" if best.encoding == "utf_8" else best.encoding


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn a failure to read or decode within the block into a `RoamcastError` naming `source`."""
    try:
        yield
    except UnicodeError:
        raise RoamcastError(f"{source} mixes encodings, or is not text: save it as UTF-8") from None
    except _FAILURES as error:
        why = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise RoamcastError(f"cannot read {source}: {why}") from None


def paths_in(names: Sequence[Path]) -> dict[Path, bool]:
    """Expand folders and glob patterns into files, listing each file once.

    A file maps to True if it was named or matched a pattern, and to False if it was found in a
    folder. Hidden files in folders are left out.
    """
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
    """Return the files that `names` stand for, including those in archives.

    Each is given a default user, named after it. The files can be read until `stack` is closed.
    """
    sources = []
    for path, named in paths_in(names).items():
        with reading(path):
            sources += _unpacked(_from_disk(path, named, stack), stack)
    users, series = _names(sources, has_dates=True), _names(sources, has_dates=False)
    for source, user, undated in zip(sources, users, series, strict=True):
        source.user, source.series = user, undated
    return sources


def copied(file: IO[bytes], stack: ExitStack) -> Path:
    """Copy a stream to a temporary file, so that it can be read twice or out of order.

    Closes `file` and returns the path of the copy, which is deleted when `stack` is closed.
    """
    copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="roamcast-"))  # noqa: SIM115
    with file:
        shutil.copyfileobj(file, copy)
    copy.flush()
    return Path(copy.name)


def _from_disk(path: Path, named: bool, stack: ExitStack) -> Source:
    """Return the source for a path. Standard input and pipes are first copied to disk."""
    on_disk = path
    if str(path) == "-":
        path, on_disk = Path("stdin"), copied(sys.stdin.buffer, stack)
    elif not path.is_file():
        on_disk = copied(path.open("rb"), stack)
    return Source(path, lambda: on_disk.open("rb"), on_disk, named)


def _unpacked(source: Source, stack: ExitStack) -> list[Source]:
    """Return the members of a zip archive, the content of a gzip file, or else the file itself."""
    magic = source.start(4)
    if magic.startswith(b"\x1f\x8b"):

        def decompressed() -> IO[bytes]:
            return cast(IO[bytes], gzip.open(source.on_disk or source.open()))

        return [replace(source, open=decompressed, on_disk=None)]
    if magic != b"PK\x03\x04" or not source.on_disk:
        return [source]
    archive = stack.enter_context(zipfile.ZipFile(source.on_disk))
    if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):  # It is a spreadsheet.
        return [source]
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise RoamcastError(f"{source} has a password: unpack it first")
    names = [n for n in sorted(archive.namelist()) if n[-1] != "/" and not _is_hidden(PurePath(n))]
    named = source.named and len(names) == 1
    members = (Source(source.path / n, partial(archive.open, n), named=named) for n in names)
    return [found for member in members for found in _unpacked(member, stack)]


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _names(sources: list[Source], has_dates: bool) -> Iterator[str]:
    """Yield a user's name for each file: its own, with as many folders as it takes to be unique.

    The monthly files of one export share a user.
    """

    def owner(source: Source) -> tuple[tuple[str, ...], int]:
        path = os.path.abspath(source.inner_path)  # noqa: PTH100 (Links must not be resolved.)
        parts = PurePath(path).with_suffix("").parts
        for pattern, (up, depth) in _MONTHLY.items():
            if re.search(pattern, path):
                return parts[:-up], depth
        if not has_dates:
            undated = _DATE.sub("", "/".join(parts[1:])).split("/")
            parts = parts[0], *filter(None, (part.strip("-_ ") for part in undated))
        return parts, 1

    owners = list(map(owner, sources))
    endings = Counter(parts[i:] for parts in dict(owners) for i in range(len(parts)))
    for parts, depth in owners:
        while endings[parts[-depth:]] > 1:
            depth += 1
        yield "/".join(parts[-depth:]).encode(errors="replace").decode()


def _until_closed(text: IO[str], quote: str) -> str:
    """Read on to the line that closes an open quote, giving up after 10,000 lines."""
    lines: list[str] = []
    while len(lines) < 10_000 and (line := text.readline(MAX_LINE_CHARACTERS)):
        lines.append(line)
        if line.count(quote) % 2:
            break
    return "".join(lines)
