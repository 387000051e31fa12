"""The `hgarn` commands, for the model of the HGARN paper (Tang et al., 2022)."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from roamcast.cli import options as o
from roamcast.cli.inputs import Input
from roamcast.cli.terminal import progress, say
from roamcast.cli.worker import Working
from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn.config import PAPER, PAPER_EXPLORATIVE, WITHOUT, Config
from roamcast.models.settings import Settings
from roamcast.training.loading import load, require_torch

Folder = Annotated[
    Path, typer.Argument(help="The model folder that `roamcast hgarn train` wrote.", metavar="DIR")
]


def train(
    *,
    traces: Input,
    out: Annotated[
        Path,
        typer.Option(
            help="The folder to write the trained model to. It is created if need be.",
            metavar="DIR",
        ),
    ],
    epochs: Annotated[
        int,
        typer.Option(
            help="The most passes to make over the data. Training stops earlier after two in a row "
            "bring no improvement.",
            min=1,
        ),
    ] = 20,
    hold_out: Annotated[
        Literal["stream", "hgarn"] | None,
        typer.Option(
            help="Do not train on the visits that `roamcast evaluate` scores under this protocol. "
            "Omit it for a model that will go live."
        ),
    ] = None,
    points: Annotated[
        Path | None,
        typer.Option(
            help="A table of points of interest, with the columns lat, lon and category. A visit "
            "with no category takes that of the nearest point within 150 m."
        ),
    ] = None,
    paper: Annotated[
        bool,
        typer.Option(
            "--paper",
            help="Use the network size and training settings of the HGARN paper (Tang et al., "
            "2022) instead of roamcast's smaller defaults.",
        ),
    ] = False,
    explorative: Annotated[
        bool,
        typer.Option(
            "--explorative",
            help="Train only on moves to a new place of a new category, as the HGARN paper does "
            "for its explorative setting. Such a model expects every move to be one, so its other "
            "forecasts and its probabilities are of no use.",
        ),
    ] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Leave out a part of the model, to measure what it adds: {', '.join(WITHOUT)}. "
            "Repeat the option for several parts.",
            metavar="PART",
        ),
    ] = None,
    seed: Annotated[
        int,
        typer.Option(
            help="The random seed. On the same kind of CPU and number of threads, the same seed "
            "gives the same model.",
            min=0,
            max=2**32,
        ),
    ] = 0,
    settings: o.Visiting,
) -> None:
    """Train an HGARN model on recorded location files.

    If it is interrupted, run the same command again to resume from the last
    whole epoch.
    """
    config = Config(explorative=explorative)
    if paper:
        config = PAPER_EXPLORATIVE if explorative else PAPER
    for part in without or ():
        if part not in WITHOUT:
            raise RoamcastError(f"--without must be one of {', '.join(WITHOUT)}, not {part}")
        config = replace(config, **WITHOUT[part])
    require_torch()

    from roamcast.traces.places import read_points
    from roamcast.training import dataset
    from roamcast.training.fit import CHECKPOINT_FILE, Fit

    interests = read_points(points) if points else None
    events = traces.whole(settings)[0].rows
    with progress("finding visits", None):
        found = dataset.training_visits(events, settings, hold_out)
        rule = "" if "place" in events and not events["place"].has_nulls() else settings.visit_rule
        data = dataset.number(found, config, rule, interests)
    words = data.vocabulary
    say(
        f"{len(found):,} visits of {len(words.users) - 1:,} users, with "
        f"{len(words.locations) - 1:,} locations ({sum(words.is_public):,} public) and "
        f"{len(words.activities) - 1:,} activities"
    )
    try:
        out.mkdir(parents=True, exist_ok=True)
        fit = Fit(data, config, seed, out)
        done = fit.progress
        if done.epochs:
            say(f"resuming after epoch {done.epochs}")
        elif (out / CHECKPOINT_FILE).exists():
            say("starting afresh: the checkpoint was made with other input files or options")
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
    batch: Annotated[
        int, o.common("batch", "Make forecasts as soon as this many visits are waiting.", min=1)
    ] = 256,
    deadline_ms: Annotated[
        float,
        o.common(
            "deadline-ms",
            "Make forecasts for an incomplete batch once its first visit has waited this many "
            "milliseconds.",
            min=0,
            max=900,
        ),
    ] = 20,
    gpu: Annotated[
        bool,
        typer.Option("--gpu", help="Refuse to start without a CUDA GPU, instead of using the CPU."),
    ] = False,
    zone_m: o.ZoneM = o.DEFAULT.zone_m,
) -> None:
    """Publish an HGARN forecast for each visit that the main workers find.

    Give it the same --kafka, --state, --namespace and --zone-m as `roamcast
    worker`. It uses a CUDA GPU if there is one, and loads a new model that
    appears in DIR without a restart.
    """
    settings = Settings(zone_m=zone_m)
    require_torch()

    from roamcast.stream.hgarn.job import HgarnJob, require_gpu

    if gpu:
        require_gpu()
    working.run(lambda store: HgarnJob(model, settings, store, batch, deadline_ms / 1000))


def attention(
    model: Folder,
    out: Annotated[Path, typer.Option(help="The .csv, .jsonl or .parquet file to write.")],
) -> None:
    """Export a trained model's attention weights between pairs of activities.

    An activity is a kind of place, such as a category of venue. The weights are
    those that Figure 8 of the HGARN paper (Tang et al., 2022) shows.
    """
    trained = load(model)

    from roamcast.traces.write import Files
    from roamcast.training.inspection import attention_between_activities

    with Files().table(out) as write:
        rows = attention_between_activities(trained)
        write(rows)
    say(f"{len(rows):,} pairs written to {out}")
