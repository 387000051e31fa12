"""Progress bars and messages, which go to standard error to keep standard output for data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def say(message: object) -> None:
    """Print a message to standard error."""
    print(message, file=sys.stderr)


@contextmanager
def progress(
    what: str, total: int | None, *, shown: bool = True
) -> Iterator[Callable[[float], None]]:
    """Show a progress bar labelled `what`, and yield a function that advances it.

    `total` is None if the amount of work is unknown. The bar is drawn only if `shown` is true and
    standard error is a terminal.
    """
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
