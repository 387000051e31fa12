"""An evaluation as one self-contained HTML page, for `--report`.

The page names users, but holds no position. `page.html` has its words and its tables.
"""

from collections.abc import Sequence

import jinja2

from roamcast.evaluation import limits, published, text, trips
from roamcast.evaluation.metrics import AHEAD, NOTICE_MIN, Figure
from roamcast.evaluation.report import charts, drawing
from roamcast.evaluation.results import Results


def page(results: Results, files: Sequence[str]) -> bytes:
    """Return the page in UTF-8. `files` names the traces that were evaluated."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["shown"] = _shown
    templates.globals |= {"text": text, "published": published, "trips": trips, "frame": drawing}
    html = templates.get_template("page.html").render(
        results=results,
        figures=results.figures,
        files=files,
        charts=charts.of(results),
        FEW_MOVES=limits.FEW_MOVES,
        AHEAD=AHEAD,
        NOTICE_MIN=NOTICE_MIN,
    )
    return html.encode(errors="replace")


def _shown(figure: Figure | float | None, style: str = ".1%") -> str:
    """Return a number or a figure's value in a number format, or a dash if there is none."""
    if figure is None:
        return "–"
    return format(figure["value"] if isinstance(figure, dict) else figure, style)
