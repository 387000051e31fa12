"""The geometry of a line chart, which `parts.html` draws as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 480, 300
LEFT, RIGHT, TOP, BOTTOM = 54, 16, 10, 44  # The margins around the plot, in the same units.

type Point = tuple[float, float]
type Lines = Mapping[str, Sequence[Point]]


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


class Chart(NamedTuple):
    """A chart has lines, each with the names that share it, and lone dots, each with a title."""

    x: Axis
    y: Axis
    lines: Mapping[tuple[Point, ...], list[str]]
    dots: Sequence[tuple[Point, str]]
    has_diagonal: bool

    @classmethod
    def of(
        cls,
        x: Axis,
        y_title: str,
        lines: Lines,
        dots: Sequence[tuple[Point, str]] = (),
        has_diagonal: bool = False,
    ) -> Chart | None:
        """Return a chart in which identical lines are one, or None if no line has two points."""
        sharing: dict[tuple[Point, ...], list[str]] = {}
        for name, points in lines.items():
            if points:
                alike = tuple((round(a, 9), round(b, 9)) for a, b in points)
                sharing.setdefault(alike, []).append(name)
        if all(len(points) < 2 for points in sharing):
            return None
        heights = [y for points in (*sharing, [point for point, _ in dots]) for _, y in points]
        y = x._replace(title=y_title) if has_diagonal else Axis.of_shares(y_title, heights)
        return cls(x, y, sharing, dots, has_diagonal)

    def at(self, x: float, y: float) -> Point:
        """Return where a point is drawn."""
        return (
            round(LEFT + self.x.share(x) * (WIDTH - LEFT - RIGHT), 1),
            round(HEIGHT - BOTTOM - self.y.share(y) * (HEIGHT - TOP - BOTTOM), 1),
        )
