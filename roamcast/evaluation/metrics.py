"""The metrics turn forecasts and their outcomes into figures, each with a 95% interval.

The intervals come from a bootstrap over users. Every figure but a median is a function of sums over
rows, so the rows are summed once for each user, and resampling the users is one matrix product.
"""

from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np
import polars as pl

from roamcast.models.tables import Array
from roamcast.models.units import HOUR_MS, MINUTE_MS

# The values of K in recall@K and ndcg@K.
CUTOFFS = (1, 5, 10, 20)
RESAMPLES = 1000
FEW_USERS = 10  # Resampling fewer users than this would give an interval that is far too tight.
DIGITS = 9  # Figures are rounded only so far that the order of a sum does not show.
CALIBRATION_BINS = 10
NOTICE_MIN = 5  # A forecast that comes this many minutes ahead leaves time to act on it.
AHEAD = f"ahead_{NOTICE_MIN}_min"

type Figures = dict[str, Any]

# These expressions read the rows that `runner.run_trial` returns.
EXPLORED = pl.col("next_explored")
REPEAT = pl.col("next_place") == pl.col("place")
SAID_EXPLORE = pl.col("decision") == "explore"
TOP_HIT = pl.col("top_place").eq_missing(pl.col("next_place"))
AREA_KM2 = (pl.col("zone_side_m") / 1000) ** 2
IN_TIME = ~pl.col("too_late")


def published_after(time: str) -> pl.Expr:
    """Say whether a forecast came too late for the time in a column.

    One that came at that very time did, if a departure was seen. Without a departure it did not,
    because check-ins that share a time still come one after the other.
    """
    published = pl.col("published")
    return (published > pl.col(time)) | ((published == pl.col(time)) & pl.col("departure_seen"))


def credited(hit: pl.Expr, in_time: pl.Expr = IN_TIME) -> pl.Expr:
    """Turn a hit that was not in time into a miss. A null, which is no estimate, stays null."""
    return pl.when(hit.is_not_null()).then(hit & in_time)


HIT = credited(pl.col("rank") == 1).fill_null(False)


class Figure(TypedDict):
    """A figure is a metric's `value`, with the ends of its 95% interval if users are enough."""

    value: float
    low: float | None
    high: float | None


class Sample:
    """A sample holds one model's forecasts at one moment, and computes figures from them.

    With `per_user`, a figure is computed for each user and then averaged, so that each user weighs
    the same. Otherwise each row does.
    """

    def __init__(self, rows: pl.DataFrame, per_user: bool) -> None:
        self._rows, self._per_user = rows, per_user
        self._user = (rows["user"].rank("dense") - 1).to_numpy()
        n = int(self._user.max()) + 1
        resamples = np.random.default_rng(0).multinomial(
            n, np.full(n, 1 / n), RESAMPLES * (n >= FEW_USERS)
        )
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
        return _with_interval(drawn)

    def mean(self, term: pl.Expr, where: pl.Expr) -> Figure | None:
        """Return the mean of `term` over the rows that satisfy `where`, or None without any."""
        return self.figure(np.divide, [term, pl.lit(1)], where)

    def median(self, term: pl.Expr, where: pl.Expr) -> Figure | None:
        """Return the median of `term` over the rows that satisfy `where`, or None without any.

        The users are always pooled.
        """
        rows = self._rows.select(value=term, kept=where, user=pl.Series(self._user))
        rows = rows.filter("kept").sort("value")
        if rows.is_empty():
            return None
        values, users = rows["value"].to_numpy(), rows["user"].to_numpy().astype(np.intp)
        drawn = np.full(len(self._weights), np.nan)
        for i, weights in enumerate(self._weights.astype(np.int64)):
            counted = weights[users].cumsum()
            if n := counted[-1]:
                drawn[i] = values[counted.searchsorted([(n + 1) // 2, n // 2 + 1])].mean()
        return _with_interval(drawn)

    def calibration_error(self, p: pl.Expr, happened: pl.Expr, where: pl.Expr) -> Figure | None:
        """Return the expected calibration error of the probability `p`, over equally wide bins.

        The users are always pooled, because one user has too few moves to fill the bins. Forecasts
        that came too late are left out, since a probability cannot be marked wrong.
        """
        bins = (p * CALIBRATION_BINS).floor().clip(0, CALIBRATION_BINS - 1)
        gaps = [(p - happened) * (bins == i) for i in range(CALIBRATION_BINS)]
        return self.figure(
            lambda n, *gaps: np.abs(gaps).sum(0) / n,
            [pl.lit(1), *gaps],
            where & IN_TIME,
            pooled=True,
        )


def _with_interval(drawn: Array) -> Figure | None:
    """Return the first value with the interval of all of them, or None if it is not finite."""
    if not np.isfinite(drawn[0]):
        return None
    ends = np.percentile(drawn[np.isfinite(drawn)], [2.5, 97.5]).round(DIGITS).tolist()
    low, high = ends if len(drawn) > 1 else (None, None)
    return {"value": round(float(drawn[0]), DIGITS), "low": low, "high": high}


def figures(sample: Sample, repeats_apart: bool) -> Figures:
    """Return all of a sample's figures: on places, decision, zone, leave time and activity.

    With `repeats_apart`, moves to the current place have their own group, and count elsewhere only
    in calibration and leave time. A forecast that came too late counts as wrong.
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
    right_activity = credited(pl.col("activity") == pl.col("next_activity"))
    return {
        "places": {name: _ranking(sample, *group) for name, group in groups.items()},
        # Calibration includes repeats, because a probability covers every move that can follow.
        "top_place_ece": sample.calibration_error(pl.col("top_p"), TOP_HIT, everything),
        "decision": {
            **decision(sample, moves),
            "ece": sample.calibration_error(pl.col("p_explore"), EXPLORED, everything),
        },
        "zone": {
            "hits": sample.mean(credited(pl.col("zone_hit")), EXPLORED),
            "area_km2": sample.mean(AREA_KM2, EXPLORED),
            "ece": sample.calibration_error(pl.col("zone_p"), pl.col("zone_hit"), EXPLORED),
        },
        "leave": _leave(sample, everything),
        "activity": {"accuracy": sample.mean(right_activity, moves)},
    }


def timeliness(sample: Sample, on_arrival: bool) -> Figures:
    """Return how long before the next visit a sample's forecasts came.

    For forecasts `on_arrival`, add how long after the visit's start they came, and how long before
    its end where a departure was seen.
    """
    published, everything = pl.col("published"), pl.col("user").is_not_null()

    def before(time: str, where: pl.Expr) -> Figures:
        lead_ms = pl.col(time) - published
        return {
            "forecasts": sample.count(where),
            "median_min": sample.median(lead_ms / MINUTE_MS, where),
            AHEAD: sample.mean(lead_ms >= NOTICE_MIN * MINUTE_MS, where),
            "too_late": sample.mean(published_after(time), where),
        }

    spans = {}
    if on_arrival:
        spans["after_start"] = {
            "forecasts": sample.count(everything),
            "median_min": sample.median((published - pl.col("since")) / MINUTE_MS, everything),
        }
        spans["before_end"] = before("left", pl.col("departure_seen"))
    return spans | {"before_next": before("next_time", everything)}


def decision(sample: Sample, where: pl.Expr, explore: bool = True) -> Figures:
    """Return the precision, recall, F1, accuracy and MCC of the explore-or-return decision.

    Explorations are the positives, or returns if `explore` is False. MCC is the Matthews
    correlation coefficient. A decision that came too late counts as the wrong one.
    """
    said = pl.when(IN_TIME).then(SAID_EXPLORE).otherwise(~EXPLORED)
    said, was = (said, EXPLORED) if explore else (~said, ~EXPLORED)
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
    rank = pl.when(IN_TIME).then(column).fill_null(max(CUTOFFS) + 1)
    gain = 1 / (rank + 1).log(2)
    return {
        "moves": sample.count(where),
        **{f"recall@{k}": sample.mean(rank <= k, where) for k in CUTOFFS},
        **{f"ndcg@{k}": sample.mean(gain * (rank <= k), where) for k in CUTOFFS},
    }


def _leave(sample: Sample, where: pl.Expr) -> Figures:
    """Return how often visits ended between p10 and p90, and the quantiles' mean pinball loss.

    A forecast that came when the visit had ended is a miss. It is left out of the loss, which has
    no worst value to give it.
    """

    def pinball(scale: Callable[[pl.Expr], pl.Expr]) -> pl.Expr:
        errors = {
            q / 100: scale(pl.col("left")) - scale(pl.col(f"leave_p{q}")) for q in (10, 50, 90)
        }
        losses = (error * (q - (error < 0).cast(pl.Float64)) for q, error in errors.items())
        return pl.sum_horizontal(losses, ignore_nulls=False) / len(errors)

    def hours(time: pl.Expr) -> pl.Expr:
        return (time - pl.col("since")) / HOUR_MS

    within = pl.col("left").is_between(pl.col("leave_p10"), pl.col("leave_p90"))
    in_time = IN_TIME & ~published_after("left")
    timely = where & in_time
    return {
        "coverage": sample.mean(credited(within, in_time), where),
        "pinball_h": sample.mean(pinball(hours), timely),
        "pinball_log": sample.mean(pinball(lambda time: (60 * hours(time)).log1p()), timely),
    }
