"""The command that scores the models."""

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

CONTENDERS = (*get_args(ModelName), "frequent", "decayed")


def evaluate(
    *,
    traces: Input,
    protocol: Annotated[
        Literal["stream", "amichi", "hgarn"],
        typer.Option(help="As in production, or as in the first or the second paper."),
    ] = "stream",
    model: Annotated[
        list[str] | None,
        typer.Option(
            help=f"Score only this model: {', '.join(CONTENDERS)}, or your own as "
            "package.module:Class. Repeat it for several."
        ),
    ] = None,
    hgarn: o.Hgarn = None,
    as_json: Annotated[bool, typer.Option("--json", help="Every figure, for programs.")] = False,
    rows_out: Annotated[
        Path | None, typer.Option(help="Each forecast beside its outcome: .csv, .jsonl, .parquet.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(help="One page of tables and charts.", metavar="FILE.html")
    ] = None,
    early: Annotated[
        bool, typer.Option("--early", help="Score earlier visits instead, to choose settings on.")
    ] = False,
    day_records: Annotated[
        int, typer.Option(help="With --protocol amichi: what makes a day complete.", min=1)
    ] = 96,
    settings: o.Deciding,
) -> None:
    """Score the models side by side on your traces, forecasting each move before learning it."""
    names = list(dict.fromkeys(model or CONTENDERS))
    if unknown := [name for name in names if not (name in CONTENDERS or is_class_path(name))]:
        raise RoamcastError(
            f"--model must be one of {', '.join(CONTENDERS)}, or package.module:Class, "
            f"not {unknown[0]}"
        )

    import orjson

    from roamcast.evaluation import amichi_protocol, hgarn_protocol, results, text
    from roamcast.evaluation.protocol import stream_trial
    from roamcast.evaluation.report import page as html

    with ExitStack() as stack:
        write = stack.enter_context(traces.outputs(settings).table(rows_out)) if rows_out else None
        page = stack.enter_context(traces.outputs(settings).writing(report)) if report else None
        trained = load(hgarn, settings) if hgarn else None
        events, account = traces.whole(settings)
        with progress("finding visits", None):
            if protocol == "amichi":
                chosen = amichi_protocol.trial(events, settings, early, day_records)
            else:
                prepare = hgarn_protocol.trial if protocol == "hgarn" else stream_trial
                chosen = prepare(events, settings, early)
        chosen.counts.update({f"unread for {reason}": n for reason, n in account.unread.items()})
        with progress("forecasting", len(chosen.events)) as advance:
            found = results.evaluate(
                protocol, replace(chosen, sampled=bool(report)), names, trained, advance
            )
        if write:
            write(results.with_dates(found.rows))
        if page:
            page.write(html(found, ", ".join(path.name for path in traces.names[:3])))
    print(orjson.dumps(found.figures).decode() if as_json else text.report(found.figures))
