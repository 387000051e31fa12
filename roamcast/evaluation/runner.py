"""This module replays a trial through the engine, which forecasts each move before it learns it."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from roamcast.evaluation.metrics import FEW_USERS, published_after
from roamcast.evaluation.outlooks import Outlooks
from roamcast.evaluation.protocol import Moment, Trial
from roamcast.evaluation.trips import Trips
from roamcast.models.amichi.framework import Framework, Markov
from roamcast.models.base import Place, Query
from roamcast.models.baselines import Decayed, Frequent
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.geo import grid
from roamcast.models.host import ModelHost
from roamcast.replay import run_engine
from roamcast.state.hgarn import HgarnUserState
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.fleet.personal import outlook_host
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.schema import Forecast, Trigger, Visit

if TYPE_CHECKING:
    from roamcast.stream.hgarn.engine import HgarnEngine


DEPTH = 20  # Ranks are recorded down to this one.
SAMPLE_STRIDE_VISITS = 24  # A user's nth move is sampled with a chance of about this number over n.
ASKED_FOR = 160  # A forecast this long has room for twenty unvisited places beside the user's own.

_ANSWERS_HELD = 10_000  # Answers are packed into a table once there are this many.
_MOMENTS: dict[Trigger, Moment] = {"arrived": "arrived", "departed": "departed", "asked": "given"}
# The columns that describe one forecast and how it compares with the outcome.
_ANSWERS = {
    "model": pl.String,
    "moment": pl.String,
    "user": pl.String,
    "visit": pl.Int64,
    "decision": pl.String,
    "p_explore": pl.Float64,
    "top_place": pl.String,
    "top_p": pl.Float64,
    "top_lat": pl.Float64,
    "top_lon": pl.Float64,
    "rank": pl.Int16,
    "rank_among_new": pl.Int16,
    "zone_side_m": pl.Int32,
    "zone_p": pl.Float64,
    "zone_hit": pl.Boolean,
    # How far the next place is from the zone's centre, along the axis on which it is further.
    "zone_off_m": pl.Float64,
    "leave_p10": pl.Int64,
    "leave_p50": pl.Int64,
    "leave_p90": pl.Int64,
    "activity": pl.String,
    "published": pl.Int64,
}


class Outcome(NamedTuple):
    """An outcome is the visit that a move really led to."""

    place: str
    lat: float
    lon: float
    start_ms: int
    after_departure: bool  # Whether a departure from the previous visit was seen.
    ruled_out: str | None  # The place that the user left, if it is struck from the rankings.
    previous_start_ms: int
    is_prompt: bool  # Whether the visit was known as soon as it began, as a check-in is.

    def follows(self, since: datetime) -> bool:
        """Return whether the move was from the visit that began at `since`.

        A visit's number would not tell, because the number of a retracted visit is used again.
        """
        return to_epoch_ms(since) == self.previous_start_ms


def moves_of(trial: Trial) -> pl.DataFrame:
    """Return a row for each scored or sampled move, with the visit that it starts from.

    The columns whose names begin with `next_` describe the visit that it led to. `left` is the time
    of departure, or the start of the next visit if no departure was seen.
    """
    following = pl.col("place", "lat", "lon", "time", "category", "explored", "scored", "activity")
    new_category = pl.struct("user", "category").is_first_distinct() & pl.col("explored")
    # All moves of a few users are needed to chart them. A trial for tuning shows no held-out one.
    is_sampled = _is_sampled() | (pl.col("user").n_unique() < FEW_USERS)
    is_sampled &= ~(pl.col("held_out").shift(-1).over("user") & trial.early) & trial.sampled
    return (
        trial.visits.with_columns(
            following.shift(-1).over("user").name.prefix("next_"),
            next_is_prompt=(pl.col("announced") == pl.col("time")).shift(-1).over("user"),
            next_category_is_new=new_category.shift(-1).over("user"),
        )
        .with_columns(sampled=pl.col("next_place").is_not_null() & is_sampled)
        .filter(pl.col("next_scored") | pl.col("sampled"))
        .select(
            "user",
            "visit",
            "place",
            pl.col("time").alias("since"),
            pl.col("left").is_not_null().alias("departure_seen"),
            pl.coalesce("left", "next_time").alias("left"),
            "^next_.*$",
            "sampled",
        )
    )


def _is_sampled() -> pl.Expr:
    """Pick about equally many moves from each doubling of the length of a user's history."""
    stride = pl.col("visit") // SAMPLE_STRIDE_VISITS + 1
    return pl.struct("user", "visit").hash() % stride == 0


def _answer(forecast: Forecast, moment: Moment, outcome: Outcome) -> tuple[Any, ...]:
    """Compare a forecast with what happened, and return a row of `_ANSWERS`."""
    f, places, zone = forecast, forecast.places, forecast.zone
    in_zone: tuple[Any, ...] = (None,) * 4
    if zone:
        north_m = (outcome.lat - zone.lat) * grid.M_PER_DEGREE
        east = grid.wrap(outcome.lon - zone.lon) * grid.shrink_at(zone.lat)
        off_m = max(abs(north_m), abs(east) * grid.M_PER_DEGREE)
        in_zone = zone.side_m, zone.p, off_m <= zone.side_m / 2, round(off_m, 1)
    leave: tuple[int | None, ...] = (None,) * 3
    if f.leave and moment == "arrived":
        leave = tuple(map(to_epoch_ms, (f.leave.p10, f.leave.p50, f.leave.p90)))
    top = attrgetter("place", "p", "lat", "lon")(places[0]) if places else (None,) * 4
    who, published_ms = (f.model, moment, f.user, f.visit), to_epoch_ms(f.time)
    ranks, activity = _ranks(places, outcome), f.activity and f.activity.category
    return *who, f.decision, f.p_explore, *top, *ranks, *in_zone, *leave, activity, published_ms


def _ranks(places: list[Place], outcome: Outcome) -> tuple[int | None, int | None]:
    """Return the true place's rank in a forecast and among its new places, each up to `DEPTH`."""
    names = [place.place for place in places]
    if outcome.place not in names:
        return None, None
    at = names.index(outcome.place)
    rank = at + 1 - (outcome.ruled_out in names[:at])
    among_new = sum(place.new for place in places[: at + 1]) if places[at].new else DEPTH + 1
    return rank if rank <= DEPTH else None, among_new if among_new <= DEPTH else None


class _Questions:
    """Decides what the models are asked about each move, and holds the moves' outcomes."""

    def __init__(self, trial: Trial, models: Sequence[ModelHost], moves: pl.DataFrame) -> None:
        self._moments = trial.moments
        own_places_only = Markov, Framework, Frequent, Decayed
        self._depths = [
            (host, DEPTH + 1 if type(host.model) in own_places_only else ASKED_FOR)
            for host in models
        ]
        # Where repeats are scored apart, the current place is struck from the ranking for any other
        # move, so that a model does not lose a rank by allowing for a repeat.
        moved = (pl.col("place") != pl.col("next_place")) & trial.repeats_apart
        ruled_out = pl.when(moved).then("place")
        visit = "next_place", "next_lat", "next_lon", "next_time"
        outcomes = moves.select(*visit, "departure_seen", ruled_out, "since", "next_is_prompt")
        starts = moves.select("user", "visit").iter_rows()
        self.outcomes = dict(zip(starts, map(Outcome._make, outcomes.iter_rows()), strict=True))
        self._scored = set(moves.filter("next_scored").select("user", "visit").iter_rows())

    def plan(
        self, user: str, visit: int, trigger: Trigger, time_ms: int
    ) -> Iterator[tuple[ModelHost, Query]]:
        """Yield the queries for an arrival, a departure or a move, as the engine's `QueryPlan`."""
        outcome = self.outcomes.get((user, visit))
        if outcome is None:
            return
        starts_ms = {} if trigger == "asked" else {_MOMENTS[trigger]: 0}
        # The "given" query is asked just before the move. A stay that is found from fixes is known
        # only later, when the crowd has seen what followed, so there it goes with the last forecast
        # before the move. The answer does not say when it was asked, so one at a departure that was
        # withdrawn for good could not be dropped later.
        last = "departed" if outcome.after_departure else "arrived"
        if trigger == ("asked" if outcome.is_prompt else last):
            starts_ms["given"] = outcome.start_ms
        moments = self._moments if (user, visit) in self._scored else self._moments[:1]
        for moment, start_ms in starts_ms.items():
            for host, depth in self._depths if moment in moments else ():
                yield host, Query(time_ms, start_ms, depth)

    def hgarn_depth(self, visit: Visit) -> int:
        """Return how many places HGARN should rank after a visit, which is 0 if it is unscored."""
        key = visit.user, visit.visit
        return ASKED_FOR * (key in self._scored and self.outcomes[key].follows(visit.since))


def run_trial(
    trial: Trial,
    models: Sequence[ModelHost],
    hgarn: HgarnEngine | None = None,
    advance: Callable[[int], None] = lambda n: None,
    trips: Trips | None = None,
    outlooks: Outlooks | None = None,
) -> pl.DataFrame:
    """Return a row for each forecast of a scored or sampled move, beside its outcome.

    A model has at most one row for each move and moment. Forecasts at a visit that was retracted,
    or at a departure that was withdrawn, have none. `too_late` says that the next visit had begun
    when the forecast was `published`.

    `advance` is called with each number of events that have been dealt with. `trips` is given the
    forecasts on the way, and `outlooks` asks its own questions.
    """
    moves = moves_of(trial)
    questions = _Questions(trial, models, moves)
    engine = Engine(
        trial.settings,
        Crowd(trial.hides_homes),
        models,
        enroute=enroute_host(trial.settings) if trips or outlooks else None,
        outlook=outlook_host(trial.settings) if outlooks else None,
        plan=questions.plan,
        before_move=questions.plan,
    )
    pauses = outlooks.pauses(engine) if outlooks else None
    hgarn_states: dict[str, HgarnUserState] = {}
    frames = []
    answers: list[tuple[Any, ...]] = []

    def score(forecast: Forecast, moment: Moment | None = None) -> None:
        outcome = questions.outcomes[forecast.user, forecast.visit]
        withdrawn = forecast.trigger == "departed" and not outcome.after_departure
        if outcome.follows(forecast.at.since) and not withdrawn:
            answers.append(_answer(forecast, moment or _MOMENTS[forecast.trigger], outcome))

    for output in run_engine(engine, trial.events, sink=score, pauses=pauses):
        if hgarn:  # HGARN forecasts on arrival only, and does not use the next visit's start time.
            forecasts = hgarn.forecast(
                output.visits, hgarn_states, lambda _: engine.users.histories, questions.hgarn_depth
            )
            for forecast in forecasts.values():
                score(forecast, trial.moments[0])
        if len(answers) >= _ANSWERS_HELD:
            frames.append(pl.DataFrame(answers, _ANSWERS, orient="row"))
            answers.clear()
        if trips:
            trips.note(output.enroute)
        advance(output.summary.events)
    frames.append(pl.DataFrame(answers, _ANSWERS, orient="row"))
    # A stay that resumes is left more than once, and only the last departure holds.
    latest = pl.concat(frames).unique(
        ["model", "moment", "user", "visit"], keep="last", maintain_order=True
    )
    rows = latest.join(moves, ["user", "visit"], maintain_order="left")
    # The "given" query is asked with hindsight, so it cannot be late.
    too_late = published_after("next_time") & (pl.col("moment") != "given")
    return rows.select(pl.exclude("published", "next_is_prompt"), "published", too_late=too_late)
