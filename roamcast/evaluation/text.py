"""This module formats an evaluation's figures as text tables, at most 100 columns wide."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from roamcast.evaluation import published
from roamcast.evaluation.metrics import AHEAD, CUTOFFS, FEW_USERS, Figure, Figures
from roamcast.evaluation.trips import SURE_P

MOMENTS = {
    "arrived": "On arrival",
    "departed": "On departure",
    "given": "Given the next visit's start time",
}
GROUPS = {
    "all": "Next place",
    "returns": "Returns",
    "explorations": "Explorations",
    "repeats": "Repeats of the current place",
    "among_unvisited": "Explorations, ranking only unvisited places",
    "among_unvisited_new_category": "The same, where the category is new too",
}
STAGES = {
    "quarter": "After a quarter of the trip",
    "half": "Half way",
    "three_quarters": "After three quarters",
}
RULES = {
    "enroute": "on the way",
    "departed": "on departure",
    "nearest_ahead": "nearest known place ahead",
}
LATER_RULES = {
    "outlook": "outlook",
    "stays_put": "stays put",
    "usual_place": "usual place at that hour",
    "histogram": "own histogram by hour",
    "regression": "weekly mean with a regression",
}
# What each protocol scores, without --early and with it.
_SCORED = {
    "stream": ("the last third of each user's visits", "the middle third of each user's visits"),
    "amichi": ("the last third of each user's month", "the middle third of each user's month"),
    "hgarn": ("the last visit of each week, in the last fifth", "earlier weeks' last visits"),
    "last": ("each user's last check-in", "each user's last check-in before the last fifth"),
}
SPANS = {
    "after_start": "after the visit began",
    "before_end": "before the stay ended",
    "before_next": "before the next visit",
}


def report(figures: Figures) -> str:
    """Return the text that `roamcast evaluate` prints for `Results.figures`."""
    counts = [f"{n:>12,}  {what}" for what, n in figures["counts"].items()]
    heading = f"Protocol: {figures['protocol']}", *map(_wrapped, (scope(figures), options(figures)))
    blocks = ["\n".join([*heading, *counts])]
    for moment, models in figures["moments"].items():
        early = _timeliness(figures["timeliness"].get(moment, {}))
        blocks += [f"== {MOMENTS[moment]} ==", early, *_moment(models)]
    if "enroute" in figures:
        blocks += ["== On the way ==", *_enroute(figures["enroute"])]
    if any(figures.get("outlook", {}).values()):
        blocks += ["== Hours ahead ==", *_outlook(figures["outlook"])]
    if "paper" in figures:
        blocks += ["== The comparisons of Amichi et al. (2021) ==", *_paper(figures["paper"])]
    if limits := figures["limits"]:
        blocks += ["== What cannot be judged ==", "\n".join(map(_wrapped, limits))]
    blocks.append(
        "Brackets hold the 95% interval, from a bootstrap over users. --json has every interval.\n"
        * (figures["counts"]["users scored"] >= FEW_USERS)
        + "A forecast that came too late counts as wrong, unless it was given the start time.\n"
        "A model is left out of a table in which it has no hit or no estimate."
    )
    return "\n\n".join(filter(None, blocks))


def scope(figures: Figures) -> str:
    """Return the sentences that say which moves were scored."""
    last, early = _SCORED[figures["protocol"]]
    if figures["early"]:
        return f"With --early, it scores {early}. That is for choosing settings, and not final."
    return f"The protocol {figures['protocol']} scores {last}."


def options(figures: Figures) -> str:
    """Return the settings of an evaluation, as the options that give them."""
    settings = figures["settings"].items()
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in settings)


def _wrapped(sentences: str) -> str:
    return textwrap.fill(sentences, 100, break_on_hyphens=False)


def _timeliness(spans: Figures) -> str:
    """Return the table of how early one moment's forecasts came, or "" if it has no spans."""
    columns = ["median_min", AHEAD, "too_late"]
    rows = {SPANS[name]: dict.fromkeys(columns) | span for name, span in spans.items()}
    return _table("How early the forecasts came", rows, columns, "median_min")


def _moment(models: Figures) -> Iterator[str]:
    """Yield the tables for one moment, from each model's figures at that moment."""
    columns = [f"{metric}@{k}" for metric in ("recall", "ndcg") for k in CUTOFFS]
    columns.remove("ndcg@1")  # It always equals recall@1.
    for group, title in GROUPS.items():
        rows = {name: model["places"][group] for name, model in models.items()}
        moves = next(iter(rows.values()))["moves"]
        lead = "recall@10" if "unvisited" in group or group == "explorations" else "recall@1"
        found = {n: row for n, row in rows.items() if moves and row["recall@20"]["value"]}
        yield _table(f"{title}: {moves:,} moves", found, columns, lead)
    decisions = {
        name: model["decision"] | {"top_place_ece": model["top_place_ece"]}
        for name, model in models.items()
    }
    columns = ["precision", "recall", "f1", "mcc", "ece", "top_place_ece"]
    yield _table("Explore or return, and calibration errors", decisions, columns, "mcc")
    zones = {name: model["zone"] for name, model in models.items()}
    yield _table("Explorations inside the zone", zones, ["hits", "area_km2", "ece"], "hits")
    leaves = {name: model["leave"] for name, model in models.items()}
    columns = ["coverage", "pinball_h", "pinball_log"]
    yield _table("Leaving between p10 and p90", leaves, columns, "coverage")
    activities = {name: model["activity"] for name, model in models.items()}
    yield _table("Next activity", activities, ["accuracy"], "accuracy")


def _enroute(figures: Figures) -> Iterator[str]:
    """Yield the tables of the forecasts on the way, from what `Trips.figures` returns."""
    stages = {title: figures[name] for name, title in STAGES.items()}
    for title, at in stages.items():
        rows = {RULES[rule]: scores for rule, scores in at["places"].items()}
        yield _table(f"{title}: {figures['trips']:,} trips", rows, ["top1", "median_km"], "top1")
    columns = ["published", "sure", "right_if_sure", "top_place_ece", "zone_hits"]
    yield _table(f"Shares of trips, where sure is a p over {SURE_P}", stages, columns)
    etas = {
        title: {"coverage": at["eta_coverage"], **at["eta_miss_min"]}
        for title, at in stages.items()
    }
    title = "Arriving between p10 and p90, and the median miss in minutes, if the place was right"
    yield _table(title, etas, ["coverage", "enroute", "distance_over_speed"], "coverage")
    home = figures["heading_home"]
    title = f"Heading home: {home['homecomings']:,} homecomings"
    yield _table(title, {"enroute": home}, ["foreseen", "median_warning_min", "false_alarms"])


def _outlook(figures: Figures) -> Iterator[str]:
    """Yield the tables of the answers with a horizon, from what `Outlooks.figures` returns."""
    rows = {
        f"{hours} h: {at['outlooks']:,} outlooks": at["top1"] | {"ece": at["top_place_ece"]}
        for hours, at in figures["hours"].items()
    }
    title = "First place right, from stay to stay; ece is the calibration error of all outlooks"
    yield _table(title, rows, ["outlook", "stays_put", "usual_place", "ece"], "outlook")
    for place, at in figures["arrivals"].items():
        rows = {LATER_RULES[rule]: at[rule] for rule in ("outlook", "histogram")}
        title = f"Arriving at {place!r} within the hour: {at['arrivals']:,} arrivals"
        yield _table(title, rows, ["expected_over_actual", "brier"], "expected_over_actual")
    if loads := figures["loads"]:
        rows = {f"in {minutes} minutes": at for minutes, at in loads["rmse"].items()}
        title = f"RMSE of the load of the {loads['areas']} busiest areas, in users"
        yield _table(title, rows, ["outlook", "regression", "stays_put"])


def _paper(paper: Figures) -> Iterator[str]:
    """Yield the tables of Amichi et al. (2021), from what `amichi_protocol.tables` returns."""
    for move in ("explorations", "returns"):
        rows = {name: moves[move] for name, moves in paper["purpose"].items()}
        yield _table(f"Foreseeing {move}", rows, ["precision", "recall", "f1", "accuracy"], "f1")
    spatial = {
        name: {
            label: cell[field]
            for side, cell in sides.items()
            for label, field in ((f"{side} m", "accuracy"), (f"km2/{side}", "area_km2"))
        }
        for name, sides in paper["spatial"].items()
    }
    title = "Right place or zone, by the zone's side, each beside the mean area of the answers"
    yield _table(title, spatial, list(spatial["markov"]))
    for number, zones in (3, "personal"), (4, "joint"):
        rows = paper[f"table_{number}"]
        title = f"Table {number}: foreseen explorations in the right {zones} zone, by its side in m"
        for name, theirs in published.AMICHI[f"table_{number}"].items():
            rows = rows | {f"{name}, as published": {m: _exact(v) for m, v in theirs.items()}}
        yield _table(title, dict(sorted(rows.items())), list(rows["stmp"]))


def _exact(value: float) -> Figure:
    return {"value": value, "low": None, "high": None}


def _table(title: str, rows: Mapping[str, Figures], columns: Sequence[str], lead: str = "") -> str:
    """Format a table with a row for each model that has a figure, or return "" if none has.

    Only the `lead` column shows its interval.
    """
    lines = [
        [name, *(_cell(row[column], column == lead) for column in columns)]
        for name, row in rows.items()
        if any(row[column] for column in columns)
    ]
    if not lines:
        return ""
    lines.insert(0, ["", *columns])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)
    return "\n  ".join([title, *padded])


def _cell(figure: Figure | None, with_interval: bool) -> str:
    if figure is None:
        return "-"
    with_interval &= figure["low"] != figure["high"]
    interval = f" [{figure['low']:.3f}, {figure['high']:.3f}]" if with_interval else ""
    return f"{figure['value']:.3f}{interval}"
