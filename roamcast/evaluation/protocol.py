"""What a protocol decides: which events are run, and which moves are scored."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import polars as pl

from roamcast.models.crowd.crowd import MIN_VISITORS
from roamcast.models.history.history import History
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine, Output
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages.encoding import Trigger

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


class _Observer(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, models=[])
        self.departures: list[tuple[str, int, int]] = []

    def ask(
        self, user: str, history: History, trigger: Trigger, time_ms: int, output: Output
    ) -> None:
        if trigger == "departed":
            self.departures.append((user, history.n_visits, history.left_ms))


def visits_in(events: pl.DataFrame, settings: Settings) -> tuple[pl.DataFrame, Summary]:
    """Each visit, in the order that the engine finds them. `time` is its start, `left` its end."""
    observer, found, summary = _Observer(settings), [], Summary()
    for output in run_engine(observer, events):
        summary.add(output.summary)
        found += [
            (
                user,
                n,
                v.place,
                v.lat,
                v.lon,
                v.category,
                v.since_ms,
                v.utc_offset_min,
                v.explored,
                v.key,
            )
            for user, n, _, v in output.visits
        ]
    schema = {"user": pl.String, "visit": pl.Int64, "left": pl.Int64}
    departures = pl.DataFrame(observer.departures, schema, orient="row")
    visits = pl.DataFrame(found, _VISITS, orient="row").with_columns(activity="category")
    return visits.join(departures, ["user", "visit"], "left", maintain_order="left"), summary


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
