"""This module presents the forecasts on the way, as a part of the report's page."""

from collections.abc import Iterator
from functools import reduce
from operator import getitem
from xml.etree.ElementTree import Element

from roamcast.evaluation.charts import Axis, section, shown, table_of, tag
from roamcast.evaluation.metrics import Figures
from roamcast.evaluation.text import RULES, STAGES
from roamcast.evaluation.trips import HOME_P, PROGRESS, SURE_P

# The rows of the table, by title. Each has the path to its figure, and its number format.
_ROWS = {
    **{
        f"First guess right: {name}": (("places", rule, "top1"), ".1%")
        for rule, name in RULES.items()
    },
    **{
        f"Median error in km: {name}": (("places", rule, "median_km"), ".2f")
        for rule, name in RULES.items()
    },
    f"Trips with a probability over {SURE_P:.0%}": (("sure",), ".1%"),
    "Of those, right": (("right_if_sure",), ".1%"),
    "Calibration error of the first guess": (("top_place_ece",), ".3f"),
    "Explorations in the zone": (("zone_hits",), ".1%"),
    "Median miss of the arrival in minutes: on the way": (("eta_miss_min", "enroute"), ".1f"),
    "The same by distance over speed": (("eta_miss_min", "distance_over_speed"), ".1f"),
    "Arrived between p10 and p90": (("eta_coverage",), ".1%"),
}


def on_the_way(figures: Figures) -> Iterator[Element]:
    """Yield the heading, table and chart for what `Trips.figures` returns."""
    yield tag("h2", "On the way")
    yield tag(
        "p",
        f"These are {figures['trips']:,} of the scored moves: those that took five minutes to "
        "three hours, with no long gap in their fixes. At each share of a trip's time the latest "
        "forecast counts, which until the first on the way is that of the arrival before. The "
        "nearest place ahead falls back on that one too. A time of arrival is scored if the first "
        "guess was right.",
    )
    rows = {
        title: [shown(reduce(getitem, path, figures[stage]), style) for stage in STAGES]
        for title, (path, style) in _ROWS.items()
    }
    yield table_of(STAGES.values(), rows)
    if (home := figures["heading_home"])["median_warning_min"]:
        yield tag(
            "p",
            f"Of {home['homecomings']:,} trips home, {shown(home['foreseen'], '.0%')} were "
            f"foreseen with a probability of {HOME_P:.0%} or more, a median of "
            f"{shown(home['median_warning_min'], '.0f')} minutes ahead. Of all such warnings, "
            f"{shown(home['false_alarms'], '.0%')} were false.",
        )
    lines = {
        name: [
            (x, figures[stage]["places"][rule]["top1"]["value"]) for stage, x in PROGRESS.items()
        ]
        for rule, name in RULES.items()
    }
    chart = section(
        "Accuracy against the trip's progress",
        "This is how often the first guess is right, by how much of the trip's time has passed.",
        Axis("Share of the trip's time", (0, *PROGRESS.values(), 1)),
        "First guess right",
        lines,
    )
    yield tag("div", chart, class_="charts single")
