"""Working out the report's charts. Each weighs users and moves as the protocol's tables do."""

import math

import polars as pl

from roamcast.evaluation.metrics import (
    CALIBRATION_BINS,
    EXPLORED,
    FEW_USERS,
    HIT,
    IN_TIME,
    REPEAT,
    TOP_HIT,
    Figures,
    credited,
)
from roamcast.evaluation.report.drawing import Axis, Chart, Point
from roamcast.evaluation.results import Results
from roamcast.evaluation.text import LATER_RULES, RULES
from roamcast.evaluation.trips import PROGRESS
from roamcast.models.units import DAY_MS

MIN_MOVES = 20  # A point that averages moves is drawn only if it has this many.
MIN_USER_MOVES = 5  # The charts of users leave out those with fewer scored moves than this.
MAX_DOTS = 1500  # At most this many users are drawn as dots.
PERIODS = 12  # A trace is cut into at most this many periods.
# The sides at which zone hits are charted. Each doubles the area of the one before.
SIDES_M = (250, 354, 500, 707, 1000, 1414, 2000, 2828, 4000, 5657, 8000)
RIGHT = "First guess right"

type ByModel = dict[str, pl.DataFrame]


def of(results: Results) -> dict[str, Chart | None]:
    """Return the charts that apply to some results by name, with None if there is too little."""
    figures, per_user = results.figures, results.per_user
    moment, models = next(iter(figures["moments"].items()))
    counted = ~REPEAT if results.repeats_apart else pl.lit(True)
    scored, moves, throughout = (
        {name: rows.filter(moment=moment, model=name) for name in models}
        for rows in (results.rows, results.rows.filter(counted), results.throughout.filter(counted))
    )
    if figures["counts"]["users scored"] < FEW_USERS:
        charts = {"time": _over_time(throughout, per_user)}
    else:
        charts = _of_users(moves) | {"learning": _learning(throughout, per_user)}
    charts["place"] = _calibration(scored, "top_p", TOP_HIT, "How often it came true")
    charts["explore"] = _calibration(scored, "p_explore", EXPLORED, "How often the user explored")
    charts["zone"] = _zone_hits(scored, per_user)
    if "enroute" in figures:
        charts["progress"] = _progress(figures["enroute"])
    if hours := figures.get("outlook", {}).get("hours"):
        charts["horizon"] = _horizon(hours)
    return charts


def _over_time(throughout: ByModel, per_user: bool) -> Chart | None:
    start_ms = min(
        rows.select(pl.col("since").min()).item() or math.inf for rows in throughout.values()
    )
    day = (pl.col("next_time") - start_ms) / DAY_MS
    periods = _quantile("next_time", (pl.len() // MIN_MOVES).clip(1, PERIODS))
    lines = {
        name: _means(rows, day, HIT, periods, per_user, 1) for name, rows in throughout.items()
    }
    step = math.ceil(max((x for line in lines.values() for x, _ in line), default=1) / 4) or 1
    axis = Axis("Days since the first visit", range(0, 5 * step, step), "{:,.0f}".format)
    return Chart.of(axis, RIGHT, lines)


def _of_users(moves: ByModel) -> dict[str, Chart | None]:
    users = {
        name: rows.group_by("user")
        .agg(hit=HIT.mean(), ratio=EXPLORED.mean(), moves=pl.len())
        .filter(pl.col("moves") >= MIN_USER_MOVES)
        .sort("user")
        for name, rows in moves.items()
    }
    first, ratio = next(iter(users.values())), pl.col("ratio")
    lines = {
        n: _means(u, ratio, pl.col("hit"), _quantile("ratio", 6), False, 2)
        for n, u in users.items()
    }
    drawn = first.gather_every(len(first) // MAX_DOTS + 1).rows()
    dots = [((ratio, hit), f"{user}: {n} moves") for user, hit, ratio, n in drawn]
    axis = Axis.of_shares("Share of the user's moves that explore", first["ratio"].to_list())
    spread = {
        name: [(i / 40, int((u["hit"] >= i / 40 - 1e-9).sum()) / len(u)) for i in range(41)]
        for name, u in users.items()
        if len(u) >= FEW_USERS
    }
    return {
        "exploration": Chart.of(axis, RIGHT, lines, dots),
        "users": Chart.of(Axis.of_shares(f"{RIGHT}, at least"), "Share of users", spread),
    }


def _learning(throughout: ByModel, per_user: bool) -> Chart | None:
    visit = pl.col("visit")
    lines = {
        n: _means(r, visit, HIT, visit.log(2).floor(), per_user) for n, r in throughout.items()
    }
    longest = max((x for line in lines.values() for x, _ in line), default=1)
    ticks = [4**i for i in range(12) if i < 2 or 4 ** (i - 1) < longest]
    return Chart.of(Axis.logarithmic("Visits so far", ticks), RIGHT, lines)


def _calibration(scored: ByModel, p: str, happened: pl.Expr, y_title: str) -> Chart | None:
    bins = _quantile(p, CALIBRATION_BINS)
    lines = {n: _means(r.filter(IN_TIME), pl.col(p), happened, bins) for n, r in scored.items()}
    values = [value for line in lines.values() for point in line for value in point]
    return Chart.of(Axis.of_shares("Probability given", values), y_title, lines, has_diagonal=True)


def _zone_hits(scored: ByModel, per_user: bool) -> Chart | None:
    off_m, lines = pl.col("zone_off_m"), dict[str, list[Point]]()
    for name, rows in scored.items():
        zoned = rows.filter(EXPLORED, off_m.is_not_null())
        for side_m in SIDES_M:
            area_km2, inside = pl.lit((side_m / 1000) ** 2), credited(off_m <= side_m / 2)
            lines.setdefault(name, []).extend(_means(zoned, area_km2, inside, pl.lit(0), per_user))
    axis = Axis.logarithmic("Area, km²", [1 / 16, 1 / 4, 1, 4, 16, 64])
    return Chart.of(axis, "Explorations inside", lines)


def _progress(stages: Figures) -> Chart | None:
    lines = {
        name: [(x, stages[stage]["places"][rule]["top1"]["value"]) for stage, x in PROGRESS.items()]
        for rule, name in RULES.items()
    }
    return Chart.of(Axis("Share of the trip's time", (0, *PROGRESS.values(), 1)), RIGHT, lines)


def _horizon(hours: Figures) -> Chart | None:
    lines = {
        LATER_RULES[rule]: [(float(h), at["top1"][rule]["value"]) for h, at in hours.items()]
        for rule in next(iter(hours.values()))["top1"]
    }
    return Chart.of(Axis.logarithmic("Hours ahead", (1, 3, 6, 24)), RIGHT, lines)


def _quantile(name: str, n: pl.Expr | int) -> pl.Expr:
    """Number each row from 0 to `n` - 1, by the quantile of a column in which it lies."""
    return (pl.col(name).rank("min") - 1) * n // pl.len()


def _means(
    rows: pl.DataFrame,
    x: pl.Expr,
    y: pl.Expr,
    bins: pl.Expr,
    per_user: bool = False,
    at_least: int | None = None,
) -> list[Point]:
    """Return the mean `x` and `y` of each bin that has enough rows, in order of `x`.

    With `per_user`, each user in a bin weighs the same.
    """
    points = rows.with_columns(x=x, y=y.cast(pl.Float64), bin=bins, n=1).drop_nulls(["x", "y"])
    for group in (["bin", "user"], ["bin"]) if per_user else (["bin"],):
        points = points.group_by(group).agg(pl.col("x", "y").mean(), pl.col("n").sum())
    return points.filter(pl.col("n") >= (at_least or MIN_MOVES)).sort("x").select("x", "y").rows()
