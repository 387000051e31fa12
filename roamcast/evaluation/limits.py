"""Saying what an evaluation's data are too few to judge, for the terminal and for the report."""

import math
from collections.abc import Iterator

import polars as pl

from roamcast.evaluation.metrics import FEW_USERS, HIT, Figures

FEW_MOVES = 200  # With fewer moves than this, a share may be off by more than seven points.
FEW_EXPLORATIONS = 50


def leader(rows: pl.DataFrame, per_user: bool) -> str | None:
    """Return the model whose first guess is clearly better than each other's, if there is one.

    `rows` are all models' forecasts at one moment. A lead is clear if it is twice its standard
    error over users, or over moves if the users are few.
    """
    hits = rows.select("user", "visit", "model", hit=HIT.cast(pl.Float64))
    if hits["model"].n_unique() < 2 or hits.n_unique(["user", "visit"]) < FEW_MOVES:
        return None
    unit = ["user"] if hits["user"].n_unique() >= FEW_USERS else ["user", "visit"]
    if per_user:
        hits = hits.with_columns(pl.col("hit") / pl.len().over("user", "model"))
    sums = hits.pivot("model", index=unit, values="hit", aggregate_function="sum").drop(unit)
    best, *others = sorted(sums.fill_null(0), key=lambda column: -column.sum())
    leads = [(best - other).to_numpy() for other in others]
    is_clear = all(lead.mean() > 2 * lead.std(ddof=1) / math.sqrt(len(lead)) for lead in leads)
    return best.name if is_clear else None


def of(figures: Figures) -> Iterator[str]:
    """Yield a sentence for each thing that cannot be judged from an evaluation's figures."""
    models: Figures = next(iter(figures["moments"].values()), {})
    places = next(iter(models.values()))["places"] if models else {}
    moves, explorations = (
        places.get(kind, {"moves": 0})["moves"] for kind in ("all", "explorations")
    )
    if figures["counts"]["users scored"] < FEW_USERS:
        yield (
            f"With fewer than {FEW_USERS} users there are no intervals, and the figures say "
            "nothing of other people."
        )
    if moves < FEW_MOVES:
        yield f"The models cannot be ranked on under {FEW_MOVES} moves, and this has {moves:,}."
    elif len(models) > 1 and not figures["leader"]:
        yield "No model's first guess is better than all the others' by more than chance."
    if explorations < FEW_EXPLORATIONS:
        yield (
            f"New places and zones cannot be judged on fewer than {FEW_EXPLORATIONS} explorations, "
            f"and this has {explorations:,}."
        )
    if figures["protocol"] == "stream" and "adaptive" in models and "outlook" not in figures:
        yield "No departure was seen, as with check-ins, so nothing is scored hours ahead."
