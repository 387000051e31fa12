"""The command line. Commands import their libraries when they run, so that `--help` is quick."""

import gc
import sys

import typer

from roamcast.cli import hgarn, live, offline, scoring, stored
from roamcast.models.settings import RoamcastError

app = typer.Typer(
    help="Location events in; for every move, a forecast of whether, where and when.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print users' coordinates among the locals
)
for command in (
    offline.demo,
    offline.simulate,
    offline.replay,
    scoring.evaluate,
    live.publish,
    live.subscribe,
    live.worker,
    stored.rebuild,
    stored.export,
    stored.forget,
):
    app.command()(command)
app.add_typer(hgarn.app, name="hgarn")


def main() -> None:
    # Events make objects by the million and cycles hardly ever; the default would hunt every 700.
    gc.set_threshold(100_000)
    try:
        app()
    except RoamcastError as error:
        sys.exit(f"roamcast: {error}")
