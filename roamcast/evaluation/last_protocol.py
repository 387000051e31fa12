"""The `last` protocol scores each user's final check-in, as papers on language models do."""

from dataclasses import replace

import polars as pl

from roamcast.evaluation.protocol import Trial, check_ins_in, visits_in
from roamcast.models.settings import Settings
from roamcast.traces import table

FREQUENT = 10  # A place, and then a user, is kept with at least this many check-ins.


def trial(events: pl.DataFrame, settings: Settings, early: bool = False) -> Trial:
    """Return a trial that scores each user's last check-in, if it is in the last fifth of all.

    With `early`, that fifth is left out, and the same is done with the rest.
    """
    rows = check_ins_in(events, settings)
    counts = {"check-ins": len(rows)}
    for by in "place", "user":
        rows = rows.filter(pl.len().over(by) >= FREQUENT)
    counts["dropped as rare"] = counts["check-ins"] - len(rows)
    counts |= {"users": rows["user"].n_unique(), "locations": rows["place"].n_unique()}
    rows, settings = table.in_time_order(rows), replace(settings, visits="stays")
    if early:
        rows = rows.head(len(rows) * 4 // 5)
    is_late = pl.col("time") >= (rows["time"][len(rows) * 4 // 5] if len(rows) else 0)
    scored = is_late & pl.col("user").is_last_distinct() & (pl.col("visit") > 1)
    visits = visits_in(rows, settings)[0].with_columns(scored=scored, held_out=scored & (not early))
    return Trial(rows, settings, visits, counts, ("given", "arrived"), early=early)
