"""The `roamcast` command line.

Each command imports its heavy libraries only when it runs, so that `--help` is quick.
"""

import gc
import sys
from typing import Annotated

import typer

from roamcast.cli import admin, backup, demo, evaluate, hgarn, pubsub, relay, replay, serve, worker
from roamcast.cli.groups import ungrouped
from roamcast.models.errors import RoamcastError

app = typer.Typer(
    help="Forecast people's next moves from GPS fixes or check-ins: whether they will go "
    "somewhere new, where they will go, and when they will leave. Start with "
    "`roamcast demo`.",
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks would print local variables, which hold users' coordinates.
    pretty_exceptions_enable=False,
)
for command in (
    demo.demo,
    demo.simulate,
    replay.replay,
    evaluate.evaluate,
    serve.serve,
    backup.backup,
    pubsub.publish,
    pubsub.subscribe,
    worker.worker,
    relay.relay,
    admin.rebuild,
    admin.export,
    admin.forget,
):
    app.command()(ungrouped(command))
hgarn_app = typer.Typer(
    help="Train and run HGARN (Tang et al., 2022), a neural network that forecasts the "
    "next place and activity. It needs PyTorch.",
    no_args_is_help=True,
)
for subcommand in hgarn.train, hgarn.worker, hgarn.attention:
    hgarn_app.command()(ungrouped(subcommand))
app.add_typer(hgarn_app, name="hgarn")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"roamcast {version('roamcast')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Print the version and exit.", callback=_print_version),
    ] = False,
) -> None:
    """Declare the options that come before a command's name."""


def main() -> None:
    """Run the command line, and turn a `RoamcastError` into a one-line message and exit code 1."""
    # Processing events creates millions of objects and hardly any reference cycles, so the default
    # of collecting garbage after every 700 allocations would waste time. This is more than the
    # Kafka records that a worker holds at once.
    gc.set_threshold(300_000)
    # The module of `--model module:Class` may be in the working directory, which is tried last.
    sys.path.append("")
    try:
        app()
    except RoamcastError as error:
        sys.exit(f"roamcast: {error}")
    finally:
        # Python's last collection would spend most of a second on the libraries. PyTorch's Triton
        # needs that collection, though, or it prints a page about leaked objects.
        if "triton" not in sys.modules:
            gc.freeze()
