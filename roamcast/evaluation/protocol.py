"""A protocol decides which events an evaluation replays, and which moves it scores.

Its decision is a `Trial`. This module holds what all protocols share, and the `stream` protocol.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import polars as pl

from roamcast.models.history.arrival import place_key
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.stays import Ledger
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.schema import Visit
from roamcast.traces.external_sort import Trace

# When a forecast is made: on arrival, on departure, or given the next visit's start time.
Moment = Literal["arrived", "departed", "given"]

_VISITS = {
    "user": pl.String,
    "visit": pl.Int64,
    "place": pl.String,
    "lat": pl.Float64,
    "lon": pl.Float64,
    "category": pl.String,
    "time": pl.Int64,
    "utc_offset_min": pl.Int64,
    "explored": pl.Boolean,
    "key": pl.Int64,
    "left": pl.Int64,
    "announced": pl.Int64,
}


@dataclass(frozen=True)
class Trial:
    """A trial holds the events that a protocol replays, and says how their moves are scored.

    Attributes:
        events: The events to replay, which may be on disk.
        settings: The settings with which the engine and the models run.
        visits: The visits in the events, as `visits_in` returns them, with two more columns.
            `scored` says that the move to this visit is scored. `held_out` marks the visits to
            leave out of HGARN's training. They include the scored ones, unless the trial is
            `early`.
        counts: How much was read, filtered and kept, by the label under which it is shown.
        moments: The moments at which forecasts are scored.
        repeats_apart: Whether a move to the current place is left out of the `all` figures.
        per_user: Whether each user weighs the same in a figure, rather than each move.
        hides_homes: Whether the privacy rule applies. Without it, every place is public.
        sampled: Whether a sample of the unscored moves is forecast too, for learning curves.
        early: Whether an earlier part of the trace is scored, in place of its end.
    """

    events: pl.DataFrame | Trace
    settings: Settings
    visits: pl.DataFrame
    counts: dict[str, int] = field(default_factory=dict)
    moments: tuple[Moment, ...] = ("arrived", "departed", "given")
    repeats_apart: bool = False
    per_user: bool = False
    hides_homes: bool = True
    sampled: bool = False
    early: bool = False


def visits_in(events: pl.DataFrame | Trace, settings: Settings) -> tuple[pl.DataFrame, Summary]:
    """Return each visit that stood, in the order of announcing, and the engine's summary.

    A visit's `time` is its start, `announced` is when that became known, and `left` is its end if
    a departure was seen.
    """
    ledger, summary = Ledger(), Summary()
    for output in run_engine(Engine(settings, models=[]), events):
        summary.add(output.summary)
        ledger.follow(output.news)
    rows = [_row(visit, ledger.stays[visit.id].until) for visit in ledger.visits.values()]
    return pl.DataFrame(rows, _VISITS, orient="row").with_columns(activity="category"), summary


def check_ins_in(events: pl.DataFrame, settings: Settings) -> pl.DataFrame:
    """Return events as check-ins. Unless each names its place, they first become visits."""
    if "place" not in events or events["place"].has_nulls():
        events = visits_in(events, settings)[0]
    if "category" not in events:
        events = events.with_columns(category=pl.lit(None, pl.String))
    return events.select("user", "time", "lat", "lon", "place", "category", "^utc_offset_min$")


def _row(v: Visit, until: datetime | None) -> tuple[object, ...]:
    """Return a visit as a row of `_VISITS`."""
    spot, since_ms = (v.place, v.lat, v.lon), to_epoch_ms(v.since)
    explored = v.move == "explore"
    return (
        v.user,
        v.visit,
        *spot,
        v.category,
        since_ms,
        v.utc_offset_min,
        explored,
        place_key(*spot),
        until and to_epoch_ms(until),
        to_epoch_ms(v.time),
    )


def with_a_third_scored(visits: pl.DataFrame, early: bool) -> pl.DataFrame:
    """Add the `scored` and `held_out` columns, which mark the last third of each user's visits.

    With `early`, which is for tuning, the middle third is scored instead, and the last is still
    held out. A user's first visit is never scored, since no move leads to it.
    """
    third = (pl.col("visit") - 1) * 3 // pl.len().over("user")
    scored = (third == (1 if early else 2)) & (pl.col("visit") > 1)
    return visits.with_columns(scored=scored, held_out=third == 2)


def stream_trial(events: pl.DataFrame | Trace, settings: Settings, early: bool = False) -> Trial:
    """Return the trial of the `stream` protocol, which filters nothing, as in production.

    It scores the last third of each user's visits, or with `early` the middle third.
    """
    visits, summary = visits_in(events, settings)
    counts = {
        "events": len(events),
        **{f"rejected as {reason}": n for reason, n in summary.rejections.most_common()},
        "users": visits["user"].n_unique(),
        "visits": len(visits),
        **{f"visits {kind}": n for kind, n in summary.corrections.most_common()},
    }
    visits = with_a_third_scored(visits, early)
    return Trial(events, settings, visits, counts, repeats_apart=True, early=early)
