"""This module presents an evaluation as one self-contained HTML page, for `--report`.

The page names users, but holds no position.
"""

from collections.abc import Iterator
from functools import reduce
from importlib.resources import files
from operator import getitem
from xml.etree.ElementTree import Element, tostring

import polars as pl

from roamcast.evaluation.charts import Axis, Dot, Point, named, section, tag
from roamcast.evaluation.metrics import (
    AHEAD,
    CALIBRATION_BINS,
    EXPLORED,
    IN_TIME,
    NOTICE_MIN,
    REPEAT,
    TOP_HIT,
    Figure,
    Figures,
    credited,
)
from roamcast.evaluation.report_outlooks import hours_ahead
from roamcast.evaluation.report_trips import on_the_way
from roamcast.evaluation.results import Results
from roamcast.evaluation.text import MOMENTS, SPANS

MIN_MOVES = 20  # A point that averages moves is drawn only if it has this many.
MIN_USER_MOVES = 5  # The charts of users leave out those with fewer scored moves than this.
FEW_MOVES = 200  # With fewer scored moves than this, the page warns that results may be chance.
MAX_DOTS = 1500  # At most this many users are drawn as dots.
# The sides at which zone hits are charted. Each doubles the area of the one before.
SIDES_M = (250, 354, 500, 707, 1000, 1414, 2000, 2828, 4000, 5657, 8000)

# The columns of the table of models, by title. Each has the path to its figure, its number format,
# and whether the highest value is the best.
_COLUMNS = {
    "First guess right": (("places", "all", "recall@1"), ".1%", True),
    "Among 5": (("places", "all", "recall@5"), ".1%", True),
    "Among 10": (("places", "all", "recall@10"), ".1%", True),
    "Returns: first guess": (("places", "returns", "recall@1"), ".1%", True),
    "Explorations: among 10 new": (("places", "among_unvisited", "recall@10"), ".1%", True),
    "Explore or return: MCC": (("decision", "mcc"), ".3f", True),
    "Explorations in the zone": (("zone", "hits"), ".1%", True),
    "Left between p10 and p90": (("leave", "coverage"), ".1%", False),
}
# The columns of the table of how early forecasts came, each with its figure and number format.
_TIMELINESS = {
    "Median, minutes": ("median_min", ",.1f"),
    f"At least {NOTICE_MIN} minutes ahead": (AHEAD, ".1%"),
    "Too late": ("too_late", ".1%"),
}
_HIT = credited(pl.col("rank") == 1).fill_null(False)


def page(results: Results, title: str) -> bytes:
    """Return the HTML page in UTF-8. `title` names the traces that were evaluated."""
    figures = results.figures
    (moment, models), *later = figures["moments"].items()
    counts = ", ".join(f"{what}: {n:,}" for what, n in figures["counts"].items())
    certainty = "The small print is the 95% interval, from resampling the users."
    if figures["counts"]["users scored"] < 2 or figures["counts"]["moves scored"] < FEW_MOVES:
        certainty = "With so few users or moves, differences between models may well be chance."
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"roamcast: {title}"),
        tag("style", files(__package__).joinpath("report.css").read_text()),
    )
    body = tag(
        "body",
        tag("h1", "How well the next move is forecast"),
        tag("p", f"{title} · protocol {figures['protocol']} · {counts}"),
        _headlines(models),
        tag("h2", "The models"),
        tag("p", f"Each move is forecast before it is learned. {certainty}"),
        *_table(moment, models),
        *_timeliness(figures["timeliness"]),
        tag("div", *_sections(results, moment, list(models)), class_="charts"),
        tag(
            "p",
            f"The charts are of forecasts made {MOMENTS[moment].lower()}. "
            "Models that give the same answers share a line.",
        ),
        *(on_the_way(figures["enroute"]) if "enroute" in figures else ()),
        tag("h2", "Later in the move") if later else None,
        *(part for when, scores in later for part in _table(when, scores)),
        *(hours_ahead(figures["outlook"]) if "outlook" in figures else ()),
    )
    html = tostring(tag("html", head, body, lang="en"), "unicode", "html")
    return b"<!doctype html>" + html.encode(errors="replace")


def _headlines(models: Figures) -> Element:
    """Return the cards at the top of the page, about the model with the best first guess."""

    def first_guess(name: str) -> float:
        return float((models[name]["places"]["all"]["recall@1"] or {"value": 0})["value"])

    best = max(models, key=first_guess)
    places = models[best]["places"]
    tied = sum(first_guess(name) == first_guess(best) for name in models) - 1
    cards = [
        (
            best,
            f"ties with {tied} more for the best first guess"
            if tied
            else "has the best first guess",
        ),
        (f"{first_guess(best):.1%}", "of its first guesses are right"),
    ]
    if best != "markov" and "markov" in models and first_guess("markov"):
        cards.append(
            (f"{first_guess(best) / first_guess('markov'):.2f}×", "as often as a Markov chain's")
        )
    explored = places["explorations"]["moves"] / max(places["all"]["moves"], 1)
    cards.append((f"{explored:.0%}", f"of {places['all']['moves']:,} moves were to a new place"))
    return tag("div", *(tag("div", tag("b", big), small) for big, small in cards), class_="figures")


def _table(moment: str, models: Figures) -> tuple[Element, Element]:
    """Return the heading and the table that compare the models at one moment."""
    rows = {name: tag("tr", tag("td", named(name))) for name in models}
    titles = [tag("th", "Model")]
    for title, (path, style, highest_is_best) in _COLUMNS.items():
        column: dict[str, Figure | None] = {n: reduce(getitem, path, m) for n, m in models.items()}
        values = [figure["value"] for figure in column.values() if figure]
        if not values:
            continue
        for name, figure in column.items():
            cell = tag("td", format(figure["value"], style) if figure else "–")
            if figure and highest_is_best and figure["value"] == max(values) > 0:
                cell.set("class", "best")
            if figure and len(titles) == 1 and figure["low"] < figure["high"]:
                cell.append(tag("small", f"{100 * figure['low']:.1f}–{100 * figure['high']:.1f}"))
            rows[name].append(cell)
        titles.append(tag("th", title))
    table = tag("table", tag("tr", *titles), *rows.values())
    return tag("h3", MOMENTS[moment]), tag("div", table, class_="wide")


def _timeliness(moments: Figures) -> Iterator[Element]:
    """Yield the heading, caption and table of how early forecasts came, if any were timed."""
    if not moments:
        return
    table = tag(
        "table", tag("tr", *(tag("th", t) for t in ("Published", "Forecasts", *_TIMELINESS)))
    )
    for moment, spans in moments.items():
        for name, span in spans.items():
            if span["forecasts"]:
                cells = [f"{MOMENTS[moment]}, {SPANS[name]}", f"{span['forecasts']:,}"]
                for key, style in _TIMELINESS.values():
                    cells.append(format(span[key]["value"], style) if key in span else "–")
                table.append(tag("tr", *(tag("td", cell) for cell in cells)))
    yield tag("h2", "How early the forecasts came")
    yield tag(
        "p",
        "These times are the same for every model. A forecast counts as wrong if the next visit "
        "had begun, and its time of leaving does if the stay had ended. Forecasts that are given "
        "the next visit's start time are asked with hindsight, and are never too late.",
    )
    yield tag("div", table, class_="wide")


def _sections(results: Results, moment: str, names: list[str]) -> Iterator[Element]:
    """Yield a section for each chart, drawn from the forecasts made at one moment."""

    def by_model(rows: pl.DataFrame) -> dict[str, pl.DataFrame]:
        return {name: rows.filter(moment=moment, model=name) for name in names}

    counted = ~REPEAT if results.repeats_apart else pl.lit(True)
    scored, moves = by_model(results.rows), by_model(results.rows.filter(counted))
    users = {
        name: rows.group_by("user")
        .agg(hit=_HIT.mean(), ratio=EXPLORED.mean(), moves=pl.len())
        .filter(pl.col("moves") >= MIN_USER_MOVES)
        .sort("user")
        for name, rows in moves.items()
    }
    right = "First guess right"

    lines = {
        n: _means(u, pl.col("ratio"), pl.col("hit"), _quantile("ratio", 6), 3)
        for n, u in users.items()
    }
    each = users[names[0]].gather_every(len(users[names[0]]) // MAX_DOTS + 1)
    dots = [Dot((ratio, hit), f"{user}: {n} moves") for user, hit, ratio, n in each.rows()]
    yield section(
        "Accuracy against exploration",
        f"The more of a user's moves are to new places, the harder they are to forecast. "
        f"Each dot is a user, as forecast by {names[0]}.",
        Axis.of_shares(
            "Share of the user's moves that explore", users[names[0]]["ratio"].to_list()
        ),
        right,
        lines,
        dots,
    )
    steps = [i / 40 for i in range(41)]
    lines = {
        n: [(x, int((u["hit"] >= x - 1e-9).sum()) / len(u)) for x in steps]
        for n, u in users.items()
        if len(u)
    }
    yield section(
        "User by user",
        f"This is the share of users who are forecast at least this well, among those with "
        f"{MIN_USER_MOVES} scored moves or more.",
        Axis.of_shares(f"{right}, at least"),
        "Share of users",
        lines,
    )
    for title, what, p, happened in (
        ("Calibration of the first guess", "it came true", "top_p", TOP_HIT),
        ("Calibration of exploring", "the user explored", "p_explore", EXPLORED),
    ):
        lines = {
            n: _means(rows.filter(IN_TIME), pl.col(p), happened, _quantile(p, CALIBRATION_BINS))
            for n, rows in scored.items()
        }
        about = "On the dashed line, things happen exactly as often as the model says they will."
        yield section(
            title,
            about,
            Axis.of_shares(
                "Probability given", [v for line in lines.values() for xy in line for v in xy]
            ),
            f"How often {what}",
            lines,
            diagonal=True,
        )
    off_m, areas_km2 = pl.col("zone_off_m"), [(side / 1000) ** 2 for side in SIDES_M]
    inside = [credited(off_m <= side / 2).mean().alias(str(side)) for side in SIDES_M]
    zoned = {n: rows.filter(EXPLORED, off_m.is_not_null()) for n, rows in scored.items()}
    lines = {
        n: list(zip(areas_km2, rows.select(inside).row(0), strict=True))
        for n, rows in zoned.items()
        if len(rows)
    }
    yield section(
        "Zone hits against area",
        "This is the share of explorations that would fall in the zone, if it were grown or "
        "shrunk about its centre.",
        Axis.logarithmic("Area, km²", [1 / 16, 1 / 4, 1, 4, 16, 64]),
        "Explorations inside",
        lines,
    )
    octave = pl.col("visit").log(2).floor()
    lines = {
        n: _means(rows, pl.col("visit"), _HIT, octave)
        for n, rows in by_model(results.throughout.filter(counted)).items()
    }
    longest = max((x for line in lines.values() for x, _ in line), default=1)
    ticks = [4**i for i in range(12) if i < 2 or 4 ** (i - 1) < longest]
    yield section(
        "Learning curves",
        "This is how accuracy changes as a user's history grows. It is measured on a sample of "
        "all moves, including the unscored ones.",
        Axis.logarithmic("Visits so far", ticks),
        right,
        lines,
    )


def _quantile(name: str, n: int) -> pl.Expr:
    """Number each row from 0 to `n` - 1, by the quantile of a column in which it lies."""
    return (pl.col(name).rank("min") - 1) * n // pl.len()


def _means(
    rows: pl.DataFrame, x: pl.Expr, y: pl.Expr, bins: pl.Expr, at_least: int = MIN_MOVES
) -> list[Point]:
    """Return the mean `x` and `y` of each bin that has `at_least` rows, in order of `x`."""
    means = rows.with_columns(bin=bins).group_by("bin").agg(x=x.mean(), y=y.mean(), n=pl.len())
    return means.drop_nulls().filter(pl.col("n") >= at_least).sort("x").select("x", "y").rows()
