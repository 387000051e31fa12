"""The `hgarn` protocol follows the HGARN paper (Tang et al., 2022), as its authors ran it.

It keeps frequent users and places, and cuts each user's check-ins into sessions of one week. Only
the last check-in of a session is forecast, and that check-in is called its sample.
"""

from dataclasses import replace

import polars as pl

from roamcast.evaluation.protocol import Trial, check_ins_in, visits_in
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS
from roamcast.traces import table

FREQUENT = 11  # A user or a place is frequent with at least this many check-ins.
# The fewest check-ins that a session must have, and the fewest sessions that a user must have.
SESSION_ROWS, USER_SESSIONS = 2, 5


def prepare(events: pl.DataFrame, settings: Settings) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return the filtered check-ins by user and time, and counts of what was dropped and kept.

    Unless every event names its place, the events are first turned into visits. Each row gains the
    number of its `session`, that session's `split` (training, validation or test), and `sample`,
    which says whether the row is the one to be forecast. A user's first session has no sample.
    """
    rows = check_ins_in(events, settings).sort("user", "time", maintain_order=True)
    counts = {"check-ins": len(rows)}

    def keep(condition: pl.Expr, why_not: str) -> None:
        nonlocal rows
        before, rows = len(rows), rows.filter(condition)
        counts[why_not] = counts.get(why_not, 0) + before - len(rows)

    def frequent(*by: str) -> pl.Expr:
        return pl.len().over(by) >= FREQUENT

    day = pl.col("time") // DAY_MS
    same_day = pl.struct("user", "place", day)
    week = (day + 3) // 7  # Weeks start on Monday, in UTC.
    keep(frequent("user") & frequent("place"), "dropped as rare")
    keep(same_day.ne_missing(same_day.shift()), "dropped as a repeat within a day")
    returned_to = pl.len().over("user", "place") > 1
    keep(frequent("user") & (frequent("place") | returned_to), "dropped as rare")
    keep(pl.len().over("user", week) >= SESSION_ROWS, "dropped as alone in a week")
    keep(week.n_unique().over("user") >= USER_SESSIONS, "dropped with a user of few weeks")

    rows = rows.with_columns(session=week.rank("dense").over("user").cast(pl.Int64))
    session = pl.col("session")
    training = session.max().over("user") * 4 // 5
    split = (
        pl.when(session > training)
        .then(pl.lit("test"))
        .when(session > training * 4 // 5)
        .then(pl.lit("validation"))
        .otherwise(pl.lit("training"))
    )
    sample = pl.struct("user", "session").is_last_distinct() & (session > 1)
    rows = rows.with_columns(split=split, sample=sample)
    counts |= {
        "users": rows["user"].n_unique(),
        "activities": rows["category"].drop_nulls().n_unique(),
        "locations": rows["place"].n_unique(),
        "test samples": len(rows.filter("sample", split="test")),
    }
    return rows, counts


def trial(events: pl.DataFrame, settings: Settings, early: bool = False) -> Trial:
    """Return a trial that scores the test samples, or with `early` the validation samples."""
    rows, counts = prepare(events, settings)
    events = table.in_time_order(rows.drop("session", "split", "sample"))
    settings = replace(settings, visits="stays")
    scored = pl.col("sample") & (pl.col("split") == ("validation" if early else "test"))
    roles = rows.group_by("user", "time", "place").agg(
        scored=scored.any(), held_out=(pl.col("split") == "test").any()
    )
    visits = visits_in(events, settings)[0]
    visits = visits.join(roles, ["user", "time", "place"], "left", maintain_order="left")
    return Trial(events, settings, visits, counts, early=early)
