"""What a protocol decides: which events are run, and which moves are scored."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import polars as pl

from roamcast.models.crowd.crowd import MIN_VISITORS
from roamcast.models.history.history import place_key
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.schema import Visit

Moment: TypeAlias = Literal["arrived", "departed", "given"]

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
}


@dataclass(frozen=True)
class Trial:
    events: pl.DataFrame  # a normal table
    settings: Settings
    # That the events give. Those that are `scored` lie in the part that is `held_out` of training.
    visits: pl.DataFrame
    counts: dict[str, int] = field(default_factory=dict)  # of what was read, filtered and kept
    moments: tuple[Moment, ...] = ("arrived", "departed", "given")
    repeats_apart: bool = False  # whether a move to the current place is left out of `all`
    per_user: bool = False  # whether each user weighs the same, rather than each move
    min_visitors: int = MIN_VISITORS
    sampled: bool = False  # whether some unscored moves are forecast too, for learning curves


def visits_in(events: pl.DataFrame, settings: Settings) -> tuple[pl.DataFrame, Summary]:
    """Return each visit in the order in which the engine finds them, and the engine's summary.

    A visit's `time` is its start, and `left` is its end if a departure was seen.
    """
    found: list[tuple[object, ...]] = []
    departures, summary = [], Summary()
    for output in run_engine(Engine(settings, models=[]), events):
        summary.add(output.summary)
        departures += output.departures
        found += map(_row, output.visits)
    schema = {"user": pl.String, "visit": pl.Int64, "left": pl.Int64}
    left = pl.DataFrame(list(map(tuple, departures)), schema, orient="row")
    visits = pl.DataFrame(found, _VISITS, orient="row").with_columns(activity="category")
    return visits.join(left, ["user", "visit"], "left", maintain_order="left"), summary


def _row(v: Visit) -> tuple[object, ...]:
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
    )


def with_a_third_scored(visits: pl.DataFrame, early: bool) -> pl.DataFrame:
    """The last third of each user's visits; for tuning, the middle one."""
    third = (pl.col("visit") - 1) * 3 // pl.len().over("user")
    scored = (third == (1 if early else 2)) & (pl.col("visit") > 1)
    return visits.with_columns(scored=scored, held_out=third == 2)


def stream_trial(events: pl.DataFrame, settings: Settings, early: bool = False) -> Trial:
    """As in production: nothing is filtered."""
    visits, summary = visits_in(events, settings)
    counts = {
        "events": len(events),
        **{f"rejected as {reason}": n for reason, n in summary.rejections.most_common()},
        "users": visits["user"].n_unique(),
        "visits": len(visits),
    }
    return Trial(events, settings, with_a_third_scored(visits, early), counts, repeats_apart=True)
