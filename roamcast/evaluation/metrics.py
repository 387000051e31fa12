"""The metrics turn forecasts and their outcomes into figures, each with a 95% interval.

The intervals come from a bootstrap over users. Every figure is a function of sums over rows, so the
rows are summed once for each user, and resampling the users is one matrix product.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypedDict

import numpy as np
import polars as pl

from roamcast.models.tables import Array
from roamcast.models.units import HOUR_MS

# The values of K in recall@K and ndcg@K.
CUTOFFS = (1, 5, 10, 20)
RESAMPLES = 1000
CALIBRATION_BINS = 10

Figures: TypeAlias = dict[str, Any]

# These expressions read the rows that `runner.run_trial` returns.
EXPLORED = pl.col("next_explored")
REPEAT = pl.col("next_place") == pl.col("place")
SAID_EXPLORE = pl.col("decision") == "explore"
TOP_HIT = pl.col("top_place").eq_missing(pl.col("next_place"))
AREA_KM2 = (pl.col("zone_side_m") / 1000) ** 2


class Figure(TypedDict):
    """A figure is a metric's `value`, with `low` and `high` as the ends of its 95% interval."""

    value: float
    low: float
    high: float


class Sample:
    """A sample holds one model's forecasts at one moment, and computes figures from them.

    With `per_user`, a figure is computed for each user and then averaged, so that each user weighs
    the same. Otherwise each row does.
    """

    def __init__(self, rows: pl.DataFrame, per_user: bool) -> None:
        self._rows, self._per_user = rows, per_user
        self._user = (rows["user"].rank("dense") - 1).to_numpy()
        n = int(self._user.max()) + 1
        resamples = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES)
        # Each row says how often each user is drawn. The first row is the sample as it is.
        self._weights = np.vstack([np.ones(n), resamples])

    def count(self, where: pl.Expr) -> int:
        """Return the number of rows that satisfy `where`."""
        return int(self._rows.select(where.sum()).item())

    def figure(
        self,
        formula: Callable[..., Array],
        terms: list[pl.Expr],
        where: pl.Expr,
        pooled: bool = False,
    ) -> Figure | None:
        """Sum each term over the rows that satisfy `where`, and apply `formula` to the sums.

        Rows in which a term is null are skipped. Return None if no row is left, or if the result is
        not finite. With `pooled`, all users' rows are summed together even if the sample is
        `per_user`.
        """
        where = where & pl.all_horizontal(term.is_not_null() for term in terms)
        columns = [where, *(pl.when(where).then(term).otherwise(0) for term in terms)]
        values = self._rows.select(c.cast(pl.Float64).alias(str(i)) for i, c in enumerate(columns))
        rows, *sums = (np.bincount(self._user, column) for column in values.to_numpy().T)
        if not rows.any():
            return None
        with np.errstate(all="ignore"):
            if self._per_user and not pooled:
                # As in Amichi et al. (2021), a user for whom the formula is 0/0 scores 0.
                each = np.nan_to_num(formula(*sums)) * (rows > 0)
                drawn = self._weights @ each / (self._weights @ (rows > 0))
            else:
                drawn = formula(*(self._weights @ np.array(sums).T).T)
        if not np.isfinite(drawn[0]):
            return None
        low, high = np.percentile(drawn[np.isfinite(drawn)], [2.5, 97.5]).round(4).tolist()
        return {"value": round(float(drawn[0]), 4), "low": low, "high": high}

    def mean(self, term: pl.Expr, where: pl.Expr) -> Figure | None:
        """Return the mean of `term` over the rows that satisfy `where`, or None without any."""
        return self.figure(np.divide, [term, pl.lit(1)], where)

    def calibration_error(self, p: pl.Expr, happened: pl.Expr, where: pl.Expr) -> Figure | None:
        """Return the expected calibration error of the probability `p`, over equally wide bins.

        The users are always pooled, because one user has too few moves to fill the bins.
        """
        bins = (p * CALIBRATION_BINS).floor().clip(0, CALIBRATION_BINS - 1)
        gaps = [(p - happened) * (bins == i) for i in range(CALIBRATION_BINS)]
        return self.figure(
            lambda n, *gaps: np.abs(gaps).sum(0) / n, [pl.lit(1), *gaps], where, pooled=True
        )


def figures(sample: Sample, repeats_apart: bool) -> Figures:
    """Return all of a sample's figures: on places, decision, zone, leave time and activity.

    With `repeats_apart`, moves to the current place have their own group, and count elsewhere only
    in calibration and leave time.
    """
    moves = ~REPEAT if repeats_apart else pl.col("user").is_not_null()
    groups = {
        "all": ("rank", moves),
        "returns": ("rank", moves & ~EXPLORED),
        "explorations": ("rank", EXPLORED),
        "repeats": ("rank", REPEAT),
        "among_unvisited": ("rank_among_new", EXPLORED),
        "among_unvisited_new_category": ("rank_among_new", pl.col("next_category_is_new")),
    }
    everything = pl.col("user").is_not_null()
    return {
        "places": {name: _ranking(sample, *group) for name, group in groups.items()},
        # Calibration includes repeats, because a probability covers every move that can follow.
        "top_place_ece": sample.calibration_error(pl.col("top_p"), TOP_HIT, everything),
        "decision": {
            **decision(sample, moves),
            "ece": sample.calibration_error(pl.col("p_explore"), EXPLORED, everything),
        },
        "zone": {
            "hits": sample.mean(pl.col("zone_hit"), EXPLORED),
            "area_km2": sample.mean(AREA_KM2, EXPLORED),
            "ece": sample.calibration_error(pl.col("zone_p"), pl.col("zone_hit"), EXPLORED),
        },
        "leave": _leave(sample, everything),
        "activity": {"accuracy": sample.mean(pl.col("activity") == pl.col("next_activity"), moves)},
    }


def decision(sample: Sample, where: pl.Expr, explore: bool = True) -> Figures:
    """Return the precision, recall, F1, accuracy and MCC of the explore-or-return decision.

    Explorations are the positives, or returns if `explore` is False. MCC is the Matthews
    correlation coefficient.
    """
    said, was = (SAID_EXPLORE, EXPLORED) if explore else (~SAID_EXPLORE, ~EXPLORED)
    confusion = [said & was, said & ~was, ~said & was, ~said & ~was]

    def mcc(tp: Array, fp: Array, fn: Array, tn: Array) -> Array:
        margins = (tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)
        return np.asarray((tp * tn - fp * fn) / np.sqrt(np.maximum(margins, 1)))

    formulas: dict[str, Callable[..., Array]] = {
        "precision": lambda tp, fp, fn, tn: tp / (tp + fp),
        "recall": lambda tp, fp, fn, tn: tp / (tp + fn),
        "f1": lambda tp, fp, fn, tn: 2 * tp / (2 * tp + fp + fn),
        "accuracy": lambda tp, fp, fn, tn: (tp + tn) / (tp + fp + fn + tn),
        "mcc": mcc,
    }
    return {name: sample.figure(formula, confusion, where) for name, formula in formulas.items()}


def _ranking(sample: Sample, column: str, where: pl.Expr) -> Figures:
    """Return recall@K and ndcg@K from a column of ranks, in which null is a miss."""
    rank = pl.col(column).fill_null(max(CUTOFFS) + 1)
    gain = 1 / (rank + 1).log(2)
    return {
        "moves": sample.count(where),
        **{f"recall@{k}": sample.mean(rank <= k, where) for k in CUTOFFS},
        **{f"ndcg@{k}": sample.mean(gain * (rank <= k), where) for k in CUTOFFS},
    }


def _leave(sample: Sample, where: pl.Expr) -> Figures:
    """Return how often visits ended between p10 and p90, and the quantiles' mean pinball loss."""

    def pinball(scale: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
        errors = {
            q / 100: scale(pl.col("left")) - scale(pl.col(f"leave_p{q}")) for q in (10, 50, 90)
        }
        losses = (error * (q - (error < 0).cast(pl.Float64)) for q, error in errors.items())
        return pl.sum_horizontal(losses, ignore_nulls=False) / len(errors)

    def hours(time: pl.Expr) -> pl.Expr:
        return (time - pl.col("since")) / HOUR_MS

    within = pl.col("left").is_between(pl.col("leave_p10"), pl.col("leave_p90"))
    return {
        "coverage": sample.mean(within, where),
        "pinball_h": sample.mean(pinball(hours), where),
        "pinball_log": sample.mean(pinball(lambda time: (60 * hours(time)).log1p()), where),
    }
