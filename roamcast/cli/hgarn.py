"""The commands of the second paper's model: train, worker and attention."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from roamcast.cli import options as o
from roamcast.cli.inputs import Input
from roamcast.cli.terminal import progress, say
from roamcast.cli.worker import Working
from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn.config import PAPER, WITHOUT, Config
from roamcast.models.settings import Settings
from roamcast.training.loading import load, require_torch

Folder = Annotated[Path, typer.Argument(help="What `roamcast hgarn train` wrote.", metavar="DIR")]


def train(
    *,
    traces: Input,
    out: Annotated[Path, typer.Option(help="The model folder.", metavar="DIR")],
    epochs: Annotated[int, typer.Option(help="At most; it stops when none helps.", min=1)] = 20,
    hold_out: Annotated[
        Literal["stream", "hgarn"] | None,
        typer.Option(help="Leave out the visits that this protocol of `evaluate` scores."),
    ] = None,
    points: Annotated[
        Path | None, typer.Option(help="Points of interest: a table of lat, lon and category.")
    ] = None,
    paper: Annotated[bool, typer.Option("--paper", help="Use the paper's settings.")] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(help=f"An ablation: {', '.join(WITHOUT)}. Repeat it.", metavar="PART"),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="On a CPU, one seed gives one model.", min=0, max=2**32)
    ] = 0,
    settings: o.Visiting,
) -> None:
    """Train on traces. Run it again after an interruption, and it resumes."""
    config = PAPER if paper else Config()
    for part in without or ():
        if part not in WITHOUT:
            raise RoamcastError(f"--without must be one of {', '.join(WITHOUT)}, not {part}")
        config = replace(config, **WITHOUT[part])
    require_torch()

    from roamcast.traces.places import read_points
    from roamcast.training import dataset
    from roamcast.training.fit import CHECKPOINT_FILE, Fit

    interests = read_points(points) if points else None
    events, _ = traces.whole(settings)
    with progress("finding visits", None):
        found = dataset.training_visits(events, settings, hold_out)
        rule = "" if "place" in events and not events["place"].has_nulls() else settings.visit_rule
        data = dataset.number(found, config, rule, interests)
    words = data.vocabulary
    say(
        f"{len(found):,} visits of {len(words.users) - 1:,} users, with "
        f"{len(words.locations) - 1:,} locations and {len(words.activities) - 1:,} activities"
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        fit = Fit(data, config, seed, out)
        done = fit.progress
        if done.epochs:
            say(f"resuming after epoch {done.epochs}")
        elif (out / CHECKPOINT_FILE).exists():
            say("starting afresh: the checkpoint is of other traces or options")
        while done.epochs < epochs and done.improving:
            with progress(f"epoch {done.epochs + 1}", 100) as advance:
                fit.epoch(advance)
            say(f"epoch {done.epochs}: validation loss {done.loss:.4f}")
        with progress("finishing", 100) as advance:
            fit.finish(advance)
    except KeyboardInterrupt:
        say("interrupted: the same command resumes from the last whole epoch")
        raise
    except OSError as error:
        raise RoamcastError(f"cannot write to {out}: {error.strerror or error}") from None
    say(f"the model of epoch {done.best_epoch} is in {out}")


def worker(
    *,
    model: Folder,
    working: Working,
    batch: Annotated[int, o.common("batch", "Score once this many visits wait...", min=1)] = 256,
    deadline_ms: Annotated[
        float, o.common("deadline-ms", "...or the first has waited this long.", min=0, max=900)
    ] = 20,
    zone_m: o.ZoneM = o.DEFAULT.zone_m,
) -> None:
    """Forecast for each visit on Kafka, on CUDA if there is one. A new model in DIR is taken up."""
    settings = Settings(zone_m=zone_m)
    require_torch()

    from roamcast.stream.hgarn.job import HgarnJob

    working.run(lambda store: HgarnJob(model, settings, store, batch, deadline_ms / 1000))


def attention(
    model: Folder,
    out: Annotated[Path, typer.Option(help="A .csv, .jsonl or .parquet file.")],
) -> None:
    """Export how much each activity attends to each other: the paper's Figure 8."""
    trained = load(model)

    from roamcast.traces.write import Files
    from roamcast.training.inspection import attention_between_activities

    with Files().table(out) as write:
        rows = attention_between_activities(trained)
        write(rows)
    say(f"{len(rows):,} pairs written to {out}")
