"""The `evaluate` command, which compares the accuracy of the models."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, get_args

import typer

from roamcast.cli import options as o
from roamcast.cli.inputs import Input
from roamcast.cli.terminal import progress
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import ModelName, is_class_path
from roamcast.training.loading import load

# The models that are scored by default: the built-in ones and two baselines.
CONTENDERS = (*get_args(ModelName), "frequent", "decayed")


def evaluate(
    *,
    traces: Input,
    protocol: Annotated[
        Literal["stream", "amichi", "hgarn", "last"],
        typer.Option(
            help="How to filter the data and choose the moves to score: `stream` as in production, "
            "`amichi` as in Amichi et al. (2021), `hgarn` as in the HGARN paper (Tang et "
            "al., 2022), or `last` for each user's final check-in."
        ),
    ] = "stream",
    model: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Score only this model: {', '.join(CONTENDERS)}, or your own as "
            "package.module:Class. Repeat the option for several models."
        ),
    ] = None,
    hgarn: o.Hgarn = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every figure as JSON, instead of tables.")
    ] = False,
    rows_out: Annotated[
        Path | None,
        typer.Option(
            help="Write each forecast, with what really happened next, to this .csv, .jsonl or "
            ".parquet file."
        ),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option(
            help="Write a self-contained HTML page of tables and charts to this file.",
            metavar="FILE.html",
        ),
    ] = None,
    early: Annotated[
        bool,
        typer.Option(
            "--early",
            help="Score an earlier part of each user's visits, so that you can choose settings "
            "without seeing the final test data.",
        ),
    ] = False,
    day_records: Annotated[
        int,
        typer.Option(
            help="With --protocol amichi, how many of a day's 96 quarter hours need a position for "
            "the day to be used.",
            min=1,
        ),
    ] = 96,
    settings: o.Deciding,
) -> None:
    """Compare the accuracy of the models on your own location files.

    Each move is forecast before the models learn from it.
    """
    names = list(dict.fromkeys(model or CONTENDERS))
    if unknown := [name for name in names if not (name in CONTENDERS or is_class_path(name))]:
        raise RoamcastError(
            f"--model must be one of {', '.join(CONTENDERS)}, or package.module:Class, "
            f"not {unknown[0]}"
        )

    import orjson

    from roamcast.evaluation import amichi_protocol, hgarn_protocol, last_protocol, results, text
    from roamcast.evaluation.protocol import stream_trial
    from roamcast.evaluation.report import page as html

    with ExitStack() as stack:
        write = stack.enter_context(traces.outputs(settings).table(rows_out)) if rows_out else None
        page = stack.enter_context(traces.outputs(settings).writing(report)) if report else None
        trained = load(hgarn, settings) if hgarn else None
        events, rejections = traces.whole(settings)
        with progress("finding visits", None):
            if protocol == "amichi":
                chosen = amichi_protocol.trial(events.rows, settings, early, day_records)
            elif protocol == "hgarn":
                chosen = hgarn_protocol.trial(events.rows, settings, early)
            elif protocol == "last":
                chosen = last_protocol.trial(events.rows, settings, early)
            else:
                chosen = stream_trial(events, settings, early)
        chosen.counts.update({f"unread for {reason}": n for reason, n in rejections.unread.items()})
        with progress("forecasting", len(chosen.events)) as advance:
            found = results.evaluate(
                protocol, replace(chosen, sampled=bool(report)), names, trained, advance
            )
        given = {"day_records": day_records} if protocol == "amichi" else {}
        found.figures["settings"] |= given | (
            {"places": settings.places.file.name} if settings.places else {}
        )
        if write:
            write(results.with_dates(found.rows))
        if page:
            page.write(html(found, [path.name for path in traces.names]))
    print(orjson.dumps(found.figures).decode() if as_json else text.report(found.figures))
