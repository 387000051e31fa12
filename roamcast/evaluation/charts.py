"""This module draws line charts as inline SVG, and plain tables.

They are built as XML elements, so that a name is always escaped and never read as markup.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from roamcast.evaluation.metrics import Figure

WIDTH, HEIGHT = 480, 300
# The margins around the plot, in the same units as the width and the height.
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 16, 10, 44

type Point = tuple[float, float]


def tag(name: str, /, *children: Element | str | None, **attributes: object) -> Element:
    """Build an HTML or SVG element from its children, which are elements, text or None.

    In an attribute's name, a trailing underscore is dropped and any other becomes a hyphen, so
    `class_` gives `class` and `text_anchor` gives `text-anchor`.
    """
    spelt = {k.rstrip("_").replace("_", "-"): str(v) for k, v in attributes.items()}
    element = Element(name, spelt)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


class Axis(NamedTuple):
    """An axis has a title and ticks. `label` formats a value, and `scale` spaces the values."""

    title: str
    ticks: Sequence[float]  # The first and the last tick are the ends of the axis.
    label: Callable[[float], str] = "{:.0%}".format
    scale: Callable[[float], float] = float

    @classmethod
    def of_shares(cls, title: str, values: Sequence[float] = (1,)) -> Axis:
        """Return an axis of percentages, from 0 to the first tick that covers all `values`."""
        top = max(values, default=1)
        step = next(step for step in (0.02, 0.05, 0.1, 0.2, 0.25) if top <= 5 * step)
        return cls(title, [step * i for i in range(max(math.ceil(top / step - 1e-9), 1) + 1)])

    @classmethod
    def logarithmic(cls, title: str, ticks: Sequence[float]) -> Axis:
        """Return a logarithmic axis with these ticks."""
        return cls(title, ticks, "{:,.4g}".format if ticks[0] < 1 else "{:,.0f}".format, math.log)

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 at its start to 1 at its end."""
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        return (self.scale(value) - low) / (high - low)


class Dot(NamedTuple):
    """A dot is a lone point on a chart. Its `title` is shown when the pointer is over it."""

    point: Point
    title: str


def chart(
    x: Axis,
    y: Axis,
    lines: Mapping[str, Sequence[Point]],
    styles: Mapping[str, str],
    dots: Sequence[Dot] = (),
    diagonal: bool = False,
) -> Element:
    """Draw the named lines as an SVG element, with the first line on top.

    `styles` gives the CSS class of each line, and the `dots` take that of the first. `diagonal`
    adds a dashed line from the bottom left to the top right.
    """

    def at(point: Point) -> Point:
        across, up = x.share(point[0]), y.share(point[1])
        return (
            round(_LEFT + across * (WIDTH - _LEFT - _RIGHT), 1),
            round(HEIGHT - _BOTTOM - up * (HEIGHT - _TOP - _BOTTOM), 1),
        )

    def line(points: Sequence[Point], style: str) -> Element:
        return tag(
            "polyline", points=" ".join("{},{}".format(*at(p)) for p in points), class_=style
        )

    def circle(point: Point, radius: float, style: str, title: str) -> Element:
        return tag(
            "circle", tag("title", title), cx=at(point)[0], cy=at(point)[1], r=radius, class_=style
        )

    (left, *_, right), (bottom, *_, top) = x.ticks, y.ticks
    svg = tag(
        "svg", viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=f"{y.title} by {x.title}"
    )
    for tick in y.ticks:
        svg.append(line([(left, tick), (right, tick)], "grid"))
        svg.append(tag("text", y.label(tick), x=_LEFT - 7, y=at((left, tick))[1] + 4, class_="end"))
    for tick in x.ticks:
        svg.append(tag("text", x.label(tick), x=at((tick, bottom))[0], y=HEIGHT - _BOTTOM + 17))
    svg.append(tag("text", x.title, x=(WIDTH + _LEFT) / 2, y=HEIGHT - 6))
    svg.append(tag("text", y.title, x=(_BOTTOM - HEIGHT) / 2, y=11, transform="rotate(-90)"))
    if diagonal:
        svg.append(line([(left, bottom), (right, top)], "ideal"))
    for point, title in dots:
        svg.append(circle(point, 2.5, f"{styles[next(iter(lines))]} faint", title))
    for name, points in reversed(list(lines.items())):
        svg.append(line(points, styles[name]))
        for point in points if len(points) <= 16 else ():
            title = f"{name}: {y.label(point[1])} at {x.label(round(point[0], 2))}"
            svg.append(circle(point, 2.8, styles[name], title))
    return svg


def section(
    title: str,
    about: str,
    x: Axis,
    y_title: str,
    lines: Mapping[str, Sequence[Point]],
    dots: Sequence[Dot] = (),
    diagonal: bool = False,
) -> Element:
    """Return a chart with its heading, caption and legend. Identical lines are drawn as one."""
    sharing: dict[tuple[Point, ...], list[str]] = {}
    for name, points in lines.items():
        if points or (dots and not sharing):
            sharing.setdefault(tuple((round(a, 6), round(b, 6)) for a, b in points), []).append(
                name
            )
    if not sharing:
        return tag(
            "section", tag("h2", title), tag("p", "There are too few such forecasts to draw.")
        )
    drawn = {", ".join(names): points for points, names in sharing.items()}
    styles = {", ".join(names): names[0] for names in sharing.values()}
    heights = [y for points in (*sharing, [dot.point for dot in dots]) for _, y in points]
    y = x._replace(title=y_title) if diagonal else Axis.of_shares(y_title, heights)
    key = tag("div", *(named(label, style) for label, style in styles.items()), class_="key")
    return tag(
        "section",
        tag("h2", title),
        tag("p", about),
        chart(x, y, drawn, styles, dots, diagonal),
        key,
    )


def named(name: str, style: str = "") -> Element:
    """Return a model's name beside a dot of its colour."""
    return tag("span", tag("i", class_=style or name), name)


def table_of(titles: Iterable[str], rows: Mapping[str, Iterable[str]]) -> Element:
    """Return a table whose rows each begin with their name."""
    head = tag("tr", tag("th"), *(tag("th", title) for title in titles))
    body = (tag("tr", *(tag("td", cell) for cell in (name, *row))) for name, row in rows.items())
    return tag("div", tag("table", head, *body), class_="wide")


def shown(figure: Figure | None, style: str) -> str:
    """Return a figure's value in a number format, or a dash if there is none."""
    return format(figure["value"], style) if figure else "–"
