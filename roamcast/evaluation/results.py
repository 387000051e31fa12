"""An evaluation from end to end: the trial, the models, the rows, and what they add up to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from roamcast.evaluation import amichi_protocol, metrics
from roamcast.evaluation.metrics import Figures, Sample
from roamcast.evaluation.protocol import Trial
from roamcast.evaluation.runner import run_trial
from roamcast.models.errors import RoamcastError
from roamcast.models.registry import host_for, make_model

if TYPE_CHECKING:
    from roamcast.models.hgarn.folder import Trained


class Results(NamedTuple):
    figures: Figures
    rows: pl.DataFrame
    throughout: pl.DataFrame  # like them, for a sample of all moves, if the trial has one
    repeats_apart: bool


def evaluate(
    protocol: str,
    trial: Trial,
    names: Sequence[str],
    trained: "Trained | None" = None,
    advance: Callable[[int], None] = lambda n: None,
) -> Results:
    models, hgarn = [host_for(trial.settings, make_model(name)) for name in names], None
    names = [model.name for model in models]
    if len(set(names)) < len(names):
        raise RoamcastError(f"two of the models have the same name ({', '.join(names)})")
    if trained:
        from roamcast.stream.hgarn.engine import HgarnEngine

        trial = _unseen_by(trained, trial, protocol)
        hgarn = HgarnEngine(trained, trial.settings, min_visitors=trial.min_visitors)
        names = [hgarn.name, *names]
    scored = trial.visits.filter("scored")
    if scored.is_empty():
        counts = ", ".join(f"{n:,} {what}" for what, n in trial.counts.items())
        needs = "five weeks at places with 11 visits" if protocol == "hgarn" else "three visits"
        raise RoamcastError(f"no move to score: {protocol} needs a user with {needs} ({counts})")
    extras = amichi_protocol.variants() if protocol == "amichi" else []
    rows = run_trial(trial, models + extras, hgarn, advance)
    throughout, rows = (
        rows.filter("sampled"),
        rows.filter("next_scored").drop("next_scored", "sampled"),
    )

    parts = rows.partition_by("moment", "model", as_dict=True)
    settings = {k: v for k, v in trial.settings.options.items() if k != "model"}
    figures = {
        "protocol": protocol,
        "settings": settings,
        "counts": trial.counts
        | {"moves scored": len(scored), "users scored": scored["user"].n_unique()},
        "moments": {
            moment: {
                name: metrics.figures(
                    Sample(parts[moment, name], trial.per_user), trial.repeats_apart
                )
                for name in names
                if (moment, name) in parts
            }
            for moment in trial.moments
            if (moment, names[-1]) in parts
        },
    }
    if extras:
        figures["paper"] = amichi_protocol.tables(rows.filter(~pl.col("model").is_in(names)))
    return Results(
        figures, rows.filter(pl.col("model").is_in(names)), throughout, trial.repeats_apart
    )


def with_dates(rows: pl.DataFrame) -> pl.DataFrame:
    times = pl.col("since", "left", "next_time", "^leave_.*$")
    return rows.with_columns(times.cast(pl.Datetime("ms", "UTC")))


def _unseen_by(trained: "Trained", trial: Trial, protocol: str) -> Trial:
    """Score no model on a visit that HGARN was trained on, or one that came before such a visit."""
    words = trained.vocabulary
    until_ms = pl.col("user").replace_strict(words.users, words.trained_until_ms, default=0)
    visits = trial.visits.with_columns(pl.col("scored") & (pl.col("time") > until_ms))
    # A visit that names no category has the activity that its place was given in training.
    activities = [words.activities[activity] for activity in words.activity_of]
    of_place = pl.col("key").replace_strict(words.keys, activities, default=None)
    visits = visits.with_columns(activity=pl.coalesce("category", of_place))
    seen = len(trial.visits.filter("scored")) - len(visits.filter("scored"))
    if seen and not visits["scored"].any():
        hint = f"--hold-out {protocol}" if protocol != "amichi" else "earlier traces"
        raise RoamcastError(f"HGARN was trained on every visit to be scored: train it with {hint}")
    return replace(
        trial, visits=visits, counts=trial.counts | {"not scored, as HGARN knew them": seen}
    )
