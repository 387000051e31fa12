"""The production engine, asked about the scored moves and told nothing of their outcome."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import polars as pl

from roamcast.evaluation.protocol import Moment, Trial
from roamcast.models.adaptive.model import Adaptive
from roamcast.models.base import Model, Prediction, Query
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.geo import grid
from roamcast.models.history.history import History
from roamcast.replay import run_engine
from roamcast.state.hgarn import HgarnUserState
from roamcast.stream.engine.core import Engine, Output
from roamcast.stream.messages.encoding import NumberedArrival, Trigger

if TYPE_CHECKING:
    from roamcast.stream.hgarn.engine import HgarnEngine

DEPTH = 20
SAMPLED_A_DOUBLING = 24  # about
ASKED_FOR = 160  # enough to hold twenty unvisited places beside the user's own

_ANSWERS = {
    "model": pl.String,
    "moment": pl.String,
    "user": pl.String,
    "visit": pl.Int64,
    "decision": pl.String,
    "p_explore": pl.Float64,
    "top_place": pl.String,
    "top_p": pl.Float64,
    "rank": pl.Int16,
    "rank_among_new": pl.Int16,
    "zone_side_m": pl.Int32,
    "zone_p": pl.Float64,
    "zone_hit": pl.Boolean,
    "zone_off_m": pl.Float64,  # from its centre, along the further axis
    "leave_p10": pl.Int64,
    "leave_p50": pl.Int64,
    "leave_p90": pl.Int64,
    "activity": pl.String,
}


class Outcome(NamedTuple):
    place: str
    lat: float
    lon: float
    start_ms: int
    after_departure: bool
    ruled_out: str | None  # the place that the user is known to have left


def moves_of(trial: Trial) -> pl.DataFrame:
    """Each move that is scored or sampled: the visit that it starts from, and how it turned out."""
    following = pl.col("place", "lat", "lon", "time", "category", "explored", "scored", "activity")
    new_category = pl.struct("user", "category").is_first_distinct() & pl.col("explored")
    return (
        trial.visits.with_columns(
            following.shift(-1).over("user").name.prefix("next_"),
            next_category_is_new=new_category.shift(-1).over("user"),
        )
        .with_columns(sampled=pl.col("next_place").is_not_null() & _is_sampled() & trial.sampled)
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
    """As many in each doubling of a user's history."""
    stride = pl.col("visit") // SAMPLED_A_DOUBLING + 1
    return pl.struct("user", "visit").hash() % stride == 0


def answer(
    model: str, moment: Moment, user: str, visit: int, prediction: Prediction, outcome: Outcome
) -> tuple[Any, ...]:
    """One row of `_ANSWERS`."""
    explore, places, zone, p_explore, leave_ms, activity = prediction
    ranked = [
        candidate["place"] for candidate in places if candidate["place"] != outcome.ruled_out
    ][:DEPTH]
    new = [candidate["place"] for candidate in places if candidate["new"]][:DEPTH]
    in_zone: tuple[Any, ...] = (None,) * 4
    if zone:
        north_m = (outcome.lat - zone["lat"]) * grid.M_PER_DEGREE
        east = grid.wrap(outcome.lon - zone["lon"]) * grid.shrink_at(zone["lat"])
        off_m = max(abs(north_m), abs(east) * grid.M_PER_DEGREE)
        in_zone = zone["side_m"], zone["p"], off_m <= zone["side_m"] / 2, round(off_m, 1)
    return (
        *(model, moment, user, visit, "explore" if explore else "return", p_explore),
        *((places[0]["place"], places[0]["p"]) if places else (None, None)),
        *(
            among.index(outcome.place) + 1 if outcome.place in among else None
            for among in (ranked, new)
        ),
        *in_zone,
        *(leave_ms if leave_ms and moment == "arrived" else (None, None, None)),
        activity and activity["category"],
    )


class _Judge(Engine):
    def __init__(self, trial: Trial, models: Sequence[Model], moves: pl.DataFrame) -> None:
        super().__init__(trial.settings, Crowd(trial.min_visitors), models)
        self.answers: list[tuple[Any, ...]] = []
        self._moments = trial.moments
        self._memories: dict[str, HgarnUserState] = {}
        # Where repeats are scored apart, a model must not lose a rank for allowing for one.
        moved = (pl.col("place") != pl.col("next_place")) & trial.repeats_apart
        ruled_out = pl.when(moved).then("place")
        outcomes = moves.select(
            "next_place", "next_lat", "next_lon", "next_time", "departure_seen", ruled_out
        )
        starts = moves.select("user", "visit").iter_rows()
        self._outcomes = dict(zip(starts, map(Outcome._make, outcomes.iter_rows()), strict=True))
        self._scored = set(moves.filter("next_scored").select("user", "visit").iter_rows())

    def ask(
        self, user: str, history: History, trigger: Trigger, time_ms: int, output: Output
    ) -> None:
        outcome = self._outcomes.get((user, history.n_visits))
        if outcome is None:
            return
        starts_ms: dict[Moment, int] = {"arrived" if trigger == "arrived" else "departed": 0}
        # Asked with the last live forecast, so that the time is all that it knows beyond that one.
        if trigger == "departed" or not outcome.after_departure:
            starts_ms["given"] = outcome.start_ms
        moments = self._moments if (user, history.n_visits) in self._scored else self._moments[:1]
        for moment, start_ms in starts_ms.items():
            for model in self.models if moment in moments else ():
                places = ASKED_FOR if isinstance(model, Adaptive) else DEPTH + 1
                prediction = model.predict(history, self.crowd, Query(time_ms, start_ms, places))
                self.answers.append(
                    answer(model.name, moment, user, history.n_visits, prediction, outcome)
                )

    def ask_hgarn(self, hgarn: "HgarnEngine", arrivals: list[NumberedArrival]) -> None:
        """It forecasts on arrival only, and has no use for the next visit's time."""

        def places(arrival: NumberedArrival) -> int:
            return ASKED_FOR * ((arrival.user, arrival.number) in self._scored)

        moment = self._moments[0]
        answers = hgarn.forecast(arrivals, self._memories, lambda _: self.users.histories, places)
        for (user, visit, *_), prediction in answers:
            outcome = self._outcomes[user, visit]
            self.answers.append(answer(hgarn.name, moment, user, visit, prediction, outcome))


def run_trial(
    trial: Trial,
    models: Sequence[Model],
    hgarn: "HgarnEngine | None" = None,
    advance: Callable[[int], None] = lambda n: None,
) -> pl.DataFrame:
    """A row for each forecast of a scored move, beside its outcome."""
    moves = moves_of(trial)
    engine = _Judge(trial, models, moves)
    frames = [pl.DataFrame(schema=_ANSWERS)]
    for output in run_engine(engine, trial.events):
        if hgarn:
            engine.ask_hgarn(hgarn, output.visits)
        frames.append(pl.DataFrame(engine.answers, _ANSWERS, orient="row"))
        engine.answers.clear()
        advance(output.summary.events)
    return pl.concat(frames).join(moves, ["user", "visit"], maintain_order="left")
