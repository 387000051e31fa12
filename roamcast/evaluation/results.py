"""An evaluation from end to end: the trial, the models, the rows, and what they add up to."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple, cast

import polars as pl

from roamcast.evaluation import amichi, metrics
from roamcast.evaluation.baselines import Decayed, Frequent
from roamcast.evaluation.judge import judge
from roamcast.evaluation.metrics import Figures, Sample
from roamcast.evaluation.trial import Trial
from roamcast.models.prediction import Model
from roamcast.models.settings import ModelName, RoamcastError, Settings
from roamcast.stream.engine import make_model


class Results(NamedTuple):
    figures: Figures
    rows: pl.DataFrame


def evaluate(
    protocol: str,
    trial: Trial,
    names: Sequence[str],
    advance: Callable[[int], None] = lambda n: None,
) -> Results:
    scored = trial.visits.filter("scored")
    if scored.is_empty():
        counts = ", ".join(f"{n:,} {what}" for what, n in trial.counts.items())
        raise RoamcastError(f"the {protocol} protocol leaves no move to score ({counts})")
    models = [_model(name, trial.settings) for name in names]
    extras = amichi.variants() if protocol == "amichi" else []
    rows = judge(trial, models + extras, advance)

    parts = rows.partition_by("moment", "model", as_dict=True)
    settings = asdict(trial.settings)
    del settings["model"]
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
            }
            for moment in trial.moments
            if (moment, names[0]) in parts
        },
    }
    if extras:
        figures["paper"] = amichi.tables(rows.filter(~pl.col("model").is_in(names)))
    return Results(figures, rows.filter(pl.col("model").is_in(names)))


def with_dates(rows: pl.DataFrame) -> pl.DataFrame:
    times = pl.col("since", "left", "next_time", "^leave_.*$")
    return rows.with_columns(times.cast(pl.Datetime("ms", "UTC")))


def _model(name: str, settings: Settings) -> Model:
    if name == Frequent.name:
        return Frequent(settings.zone_m)
    if name == Decayed.name:
        return Decayed()
    return make_model(replace(settings, model=cast(ModelName, name)))
