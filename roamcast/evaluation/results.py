"""This module runs an evaluation from end to end: it takes a trial and returns the figures."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import polars as pl

from roamcast.evaluation import amichi_protocol, limits, metrics
from roamcast.evaluation.metrics import REPEAT, Figures, Sample
from roamcast.evaluation.outlooks import Outlooks
from roamcast.evaluation.protocol import Trial
from roamcast.evaluation.runner import moves_of, run_trial
from roamcast.evaluation.trips import Trips
from roamcast.models.adaptive.model import Adaptive
from roamcast.models.errors import RoamcastError
from roamcast.models.registry import host_for, make_model

if TYPE_CHECKING:
    from roamcast.models.hgarn.folder import Trained


_NEEDS = {"hgarn": "five weeks at places with 11 visits", "last": "ten visits to places with ten"}


class Results(NamedTuple):
    """The results of an evaluation are its figures and the forecasts behind them.

    Attributes:
        figures: The counts and metrics, as `--json` prints them.
        rows: A row for each model's forecast of a scored move, beside its outcome.
        throughout: Such rows for a sample of all moves, scored or not, for the learning curves. It
            is empty unless the trial is `sampled`.
        repeats_apart: Whether moves to the current place are left out of the `all` figures.
        per_user: Whether each user weighs the same in a figure, rather than each move.
    """

    figures: Figures
    rows: pl.DataFrame
    throughout: pl.DataFrame
    repeats_apart: bool
    per_user: bool


def evaluate(
    protocol: str,
    trial: Trial,
    names: Sequence[str],
    trained: Trained | None = None,
    advance: Callable[[int], None] = lambda n: None,
) -> Results:
    """Score the models in `names` on a trial, and HGARN too if `trained` is given.

    `protocol` names the protocol that made the trial. `advance` is called with each number of
    events that have been replayed. Raises RoamcastError if two models have the same name, or if
    there is no move to score.
    """
    models, hgarn = [host_for(trial.settings, make_model(name)) for name in names], None
    names = [model.name for model in models]
    if len(set(names)) < len(names):
        raise RoamcastError(
            f"two of the models have the same name ({', '.join(names)}): "
            "give each model once, and under a name of its own"
        )
    if trained:
        from roamcast.stream.hgarn.engine import HgarnEngine

        trial = _unseen_by(trained, trial, protocol)
        hgarn = HgarnEngine(trained, trial.settings, hides_homes=trial.hides_homes)
        names = [hgarn.name, *names]
    scored = trial.visits.filter("scored")
    if scored.is_empty():
        counts = ", ".join(f"{n:,} {what}" for what, n in trial.counts.items())
        needs = _NEEDS.get(protocol, "three visits")
        raise RoamcastError(
            f"there is no move to score: the {protocol} protocol needs a user with {needs} "
            f"({counts})"
        )
    extras = amichi_protocol.variants() if protocol == "amichi" else []
    trips = outlooks = None
    if protocol == "stream" and Adaptive.name in names:
        trips = _trips(trial)
        # Check-ins alone do not say where anyone was between them.
        outlooks = Outlooks(trial) if trial.visits["left"].is_not_null().any() else None
    rows = run_trial(trial, models + extras, hgarn, advance, trips, outlooks)
    throughout, rows = (
        rows.filter("sampled"),
        rows.filter("next_scored").drop("next_scored", "sampled"),
    )

    parts = rows.partition_by("moment", "model", as_dict=True)
    moments = [moment for moment in trial.moments if (moment, names[-1]) in parts]
    settings = {k: v for k, v in trial.settings.options.items() if k != "model"}
    figures: Figures = {
        "protocol": protocol,
        "early": trial.early,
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
            for moment in moments
        },
        # All models forecast at the same times, so the rows of any one of them will do.
        "timeliness": {
            moment: metrics.timeliness(
                Sample(parts[moment, names[-1]], trial.per_user), on_arrival=moment == "arrived"
            )
            for moment in moments
            if moment != "given"
        },
    }
    compared = rows.filter(pl.col("model").is_in(names), pl.col("moment").is_in(moments[:1]))
    compared = compared.filter(~REPEAT) if trial.repeats_apart else compared
    figures["leader"] = limits.leader(compared, trial.per_user)
    if trips:
        figures["enroute"] = trips.figures(rows.filter(model=Adaptive.name))
    if outlooks:
        figures["outlook"] = outlooks.figures()
    figures["limits"] = list(limits.of(figures))
    if extras:
        figures["paper"] = amichi_protocol.tables(rows.filter(~pl.col("model").is_in(names)))
    rows = rows.filter(pl.col("model").is_in(names))
    return Results(figures, rows, throughout, trial.repeats_apart, trial.per_user)


def _trips(trial: Trial) -> Trips | None:
    """Return the trial's trips, or None if it has none that can be scored."""
    trips = Trips(trial, moves_of(trial))
    return trips if len(trips.rows) else None


def with_dates(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert the rows' times from milliseconds since the epoch to UTC datetimes."""
    times = pl.col("since", "left", "next_time", "published", "^leave_.*$")
    return rows.with_columns(times.cast(pl.Datetime("ms", "UTC")))


def _unseen_by(trained: Trained, trial: Trial, protocol: str) -> Trial:
    """Return the trial with each user's visits up to HGARN's last training visit unscored.

    This applies to every model, so that all are scored on the same moves. Raises RoamcastError if
    it leaves nothing to score.
    """
    vocabulary = trained.vocabulary
    until_ms = pl.col("user").replace_strict(
        vocabulary.users, vocabulary.trained_until_ms, default=0
    )
    visits = trial.visits.with_columns(pl.col("scored") & (pl.col("time") > until_ms))
    # A visit that names no category has the activity that its place was given in training.
    activities = [vocabulary.activities[activity] for activity in vocabulary.activity_of]
    of_place = pl.col("key").replace_strict(vocabulary.keys, activities, default=None)
    visits = visits.with_columns(activity=pl.coalesce("category", of_place))
    seen = len(trial.visits.filter("scored")) - len(visits.filter("scored"))
    if seen and not visits["scored"].any():
        hint = f"--hold-out {protocol}" if protocol in ("stream", "hgarn") else "earlier traces"
        raise RoamcastError(f"HGARN was trained on every visit to be scored: train it with {hint}")
    return replace(
        trial, visits=visits, counts=trial.counts | {"not scored, as HGARN knew them": seen}
    )
