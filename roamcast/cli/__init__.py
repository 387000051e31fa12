"""The command line. Commands import their libraries when they run, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

from roamcast.cli import admin, demo, evaluate, hgarn, pubsub, replay, serve, worker
from roamcast.cli.groups import ungrouped
from roamcast.models.errors import RoamcastError

app = typer.Typer(
    help="Location events in; for every move, a forecast of whether, where and when.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print users' coordinates among the locals
)
for command in (
    demo.demo,
    demo.simulate,
    replay.replay,
    evaluate.evaluate,
    serve.serve,
    pubsub.publish,
    pubsub.subscribe,
    worker.worker,
    admin.rebuild,
    admin.export,
    admin.forget,
):
    app.command()(ungrouped(command))
hgarn_app = typer.Typer(help="HGARN, the second paper's neural network.", no_args_is_help=True)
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
    # Events make objects by the million and cycles hardly ever; the default would hunt every 700.
    gc.set_threshold(100_000)
    sys.path.append("")  # `--model module:Class` may be in the working directory, tried last.
    try:
        app()
    except RoamcastError as error:
        sys.exit(f"roamcast: {error}")
