"""Progress bars and messages, on standard error, and files that appear only when whole."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from roamcast.models.settings import RoamcastError

if TYPE_CHECKING:
    import polars as pl

    from roamcast.traces.read import Trace

_WRITERS = {".csv": "write_csv", ".jsonl": "write_ndjson", ".parquet": "write_parquet"}


def say(message: object) -> None:
    print(message, file=sys.stderr)


@contextmanager
def progress(
    what: str, total: int | None, *, shown: bool = True
) -> Iterator[Callable[[float], None]]:
    """A function that advances a bar. Only a terminal is shown one."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (shown and sys.stderr.isatty()),
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda n: bar.advance(task, n)


@contextmanager
def writing(path: Path, *, never: Sequence[Path] = ()) -> Iterator[BinaryIO]:
    """A file that replaces `path` once it is complete. Pipes and devices are written directly."""
    if path.resolve() in [other.resolve() for other in never]:
        raise RoamcastError(f"{path} is already an input or an output: choose another name")
    direct = path.exists() and not path.is_file()
    draft = path if direct else path.resolve().with_name(f".{path.name}.partial")
    try:
        with draft.open("wb") as file:
            yield file
        if not direct:
            draft.replace(path.resolve())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RoamcastError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        if not direct:
            draft.unlink(missing_ok=True)


@contextmanager
def writing_table(
    path: Path, *, never: Sequence[Path] = ()
) -> Iterator[Callable[["pl.DataFrame"], None]]:
    """A function that writes a table in the format that the file's name ends in."""
    if path.suffix not in _WRITERS:
        raise RoamcastError(f"{path}: the name must end in one of {', '.join(_WRITERS)}")

    def write(rows: "pl.DataFrame") -> None:
        getattr(_inert(rows) if path.suffix == ".csv" else rows, _WRITERS[path.suffix])(file)

    with writing(path, never=never) as file:
        yield write


def _inert(rows: "pl.DataFrame") -> "pl.DataFrame":
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    import polars as pl

    return rows.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1"))


def read_trace(files: list[Path]) -> "Trace":
    from roamcast.traces.read import read

    with progress("reading", None):
        trace = read(files)
    for example in trace.examples:
        say(f"skipped {example}")
    return trace
