"""This module presents the answers with a horizon, as a part of the report's page."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from roamcast.evaluation.charts import Axis, section, shown, table_of, tag
from roamcast.evaluation.metrics import Figures
from roamcast.evaluation.text import LATER_RULES
from roamcast.models.geo.grid import CELL_PREFIX


def hours_ahead(figures: Figures) -> Iterator[Element]:
    """Yield the headings, tables and chart for what `Outlooks.figures` returns."""
    if any(figures.values()):
        yield tag("h2", "Hours ahead")
    if figures["hours"]:
        yield from _outlooks(figures["hours"])
    if figures["arrivals"]:
        yield from _arrivals(figures["arrivals"])
    if figures["loads"]:
        yield from _loads(figures["loads"])


def _outlooks(hours: Figures) -> Iterator[Element]:
    rules = {rule: LATER_RULES[rule] for rule in next(iter(hours.values()))["top1"]}
    yield tag("h3", "Where each user will be")
    yield tag(
        "p",
        "The first guess is scored if the user was in a stay both when asked and at the later "
        "time. The calibration error is that of every outlook's first guess.",
    )
    rows = {
        f"First guess right: {name}": [shown(at["top1"][rule], ".1%") for at in hours.values()]
        for rule, name in rules.items()
    }
    rows["Calibration error"] = [shown(at["top_place_ece"], ".3f") for at in hours.values()]
    rows["Outlooks scored"] = [f"{at['outlooks']:,}" for at in hours.values()]
    yield table_of([f"{h} h ahead" for h in hours], rows)
    lines = {
        name: [(int(h), at["top1"][rule]["value"]) for h, at in hours.items()]
        for rule, name in rules.items()
    }
    about = "This is how often the first guess is right, by how far ahead it is made."
    axis = Axis.logarithmic("Hours ahead", (1, 3, 6, 24))
    chart = section("Accuracy against the horizon", about, axis, "First guess right", lines)
    yield tag("div", chart, class_="charts single")


def _arrivals(places: Figures) -> Iterator[Element]:
    yield tag("h3", "Who will arrive within the hour")
    yield tag(
        "p",
        "The Brier score is the mean square error of each user's chance of arriving, so lower is "
        "better. The histogram is how often that user arrived at that time on earlier days.",
    )
    # A cell's id is a position, which the page must not hold.
    rows = {
        f"Shared place {n}" if place.startswith(CELL_PREFIX) else place: [
            f"{at['arrivals']:,}",
            shown(at["outlook"]["expected_over_actual"], ".2f"),
            *(shown(at[rule]["brier"], ".4f") for rule in ("outlook", "histogram")),
        ]
        for n, (place, at) in enumerate(places.items(), 1)
    }
    yield table_of(["Arrivals", "Expected over actual", "Brier: outlook", "Brier: histogram"], rows)


def _loads(loads: Figures) -> Iterator[Element]:
    yield tag("h3", "How full an area will be")
    yield tag(
        "p",
        f"This is the root mean square error, in users, over the {loads['areas']} busiest areas.",
    )
    errors = loads["rmse"]
    rows = {
        LATER_RULES[rule].capitalize(): [shown(at[rule], ".3f") for at in errors.values()]
        for rule in next(iter(errors.values()))
    }
    yield table_of([f"{minutes} minutes ahead" for minutes in errors], rows)
