"""The engine: events and state go in, and records and changed state come out.

It does no I/O and reads no clock. A batch takes two steps, so that a caller can fetch the few
histories that are needed in between. `track` touches only trackers, and `forecast` touches only
the histories of the users whom `track` found to have moved.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeAlias, final

from roamcast.models.base import Query
from roamcast.models.crowd.counts import CrowdCounts, negated_counts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import BadRequest, ModelError
from roamcast.models.history.history import Arrival, History, Step
from roamcast.models.host import ModelHost
from roamcast.models.privacy import UserInCrowd
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking.loop import PROBATION_EVENTS, Reason, track
from roamcast.models.tracking.stays import (
    ARRIVED,
    CONFIRMED,
    DEPARTED,
    PROVISIONAL,
    RESTARTED,
    UNDONE,
    Rules,
)
from roamcast.models.units import SECOND_MS
from roamcast.state.users import Users
from roamcast.stream.engine.records import CurrentVisit, Departure, forecast_record, visit_record
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.events import Events
from roamcast.stream.messages.schema import Forecast, Trigger, Visit

_REASONS = {reason.value: reason.name.lower() for reason in Reason}

# Given a user, their visit's number, the trigger and its time, says what to ask of which model.
QueryPlan: TypeAlias = Callable[[str, int, Trigger, int], Iterable[tuple[ModelHost, Query]]]
ForecastSink: TypeAlias = Callable[[Forecast], object]
HistoryLookup: TypeAlias = Callable[[Sequence[str]], Mapping[str, History]]


class BatchModel(Protocol):
    """A model that forecasts for many visits at once, as HGARN does."""

    def forecast(
        self,
        visits: Sequence[Visit],
        user_states: dict[str, Any],
        histories: HistoryLookup,
    ) -> Mapping[int, Forecast]:
        """Return forecasts by the index of their visit, in order, and update `user_states`."""


class Tracked(NamedTuple):
    """A batch after the engine's first step."""

    events: Events
    slots: Array  # The row of each of `events.users` among the trackers.
    reasons: Array  # The `Reason` of each event.
    changes: Array  # A `CHANGE` for each event that concerns a history.
    movers: list[str]  # The user of each change.


@dataclass(slots=True)
class Output:
    """All that came of one batch, each list in the order in which it happened.

    Attributes:
        forecasts: The forecasts, unless the caller gave a sink to receive them.
        rejected: The index of each event that was not used, with the reason.
        stale: The users whose latest forecast no longer holds, and has no successor.
        crowd_counts: What the batch added to the crowd.
        model_error: The first failure of a model. Every event has been learned all the same, but
            forecasts are missing, so the caller must report it.
    """

    forecasts: list[Forecast] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)
    rejected: list[tuple[int, str]] = field(default_factory=list)
    stale: set[str] = field(default_factory=set)
    crowd_counts: CrowdCounts = field(default_factory=CrowdCounts)
    summary: Summary = field(default_factory=Summary)
    model_error: ModelError | None = None


@final
class Engine:
    """Finds the visits of some users, learns from them, and forecasts their next moves."""

    def __init__(
        self,
        settings: Settings,
        crowd: Crowd | None = None,
        models: Sequence[ModelHost] | None = None,
        *,
        batch_model: BatchModel | None = None,
        plan: QueryPlan | None = None,
        counts_of: Callable[[str], CrowdCounts] | None = None,
    ) -> None:
        """Create an engine that knows no user yet.

        Args:
            settings: What counts as a visit, and the default model with its options.
            crowd: A crowd to share with other engines. By default it has one of its own.
            models: Replaces the model that the settings name. With none, only visits come out.
            batch_model: Forecasts too, once for each batch. Its forecasts follow the others.
            plan: Replaces the one query that each model gets at an arrival or a departure.
            counts_of: Says where to note a user's additions to the crowd, if not in the output.
        """
        self.users = Users()
        self.models = [host_for(settings)] if models is None else models
        self.crowd = Crowd() if crowd is None else crowd
        self.batch_model = batch_model
        self.batch_states: dict[str, Any] = {}  # What the batch model keeps about each user.
        self._plan, self._counts_of = plan or self._ask_each_model, counts_of
        self._sink: ForecastSink  # Each call of `forecast` sets it for its batch.
        # A crowd that is handed in outlives this engine, and may serve another model later.
        self._counts_crowd = crowd is not None or any(m.model.uses_crowd for m in self.models)
        cells = settings.visits == "cells"
        self._rules = Rules(cells, float(settings.radius_m), round(settings.dwell_s * SECOND_MS))
        self._snap_m = 0.0 if cells else float(settings.radius_m)
        self._named = settings.places

    def process(self, events: Events, sink: ForecastSink | None = None) -> Output:
        """Take a batch through both steps, for a caller that keeps all state in memory."""
        return self.forecast(self.track(events, self.users.admit(events.users)), sink)

    def track(self, events: Events, slots: Array) -> Tracked:
        """Run the events through the trackers in `slots`, and find who has arrived or departed."""
        reasons, changes = track(events.columns, slots, self.users.trackers.rows, self._rules)
        movers = [events.users[user] for user in events.columns.user[changes["event"]].tolist()]
        return Tracked(events, slots, reasons, changes, movers)

    def forecast(self, tracked: Tracked, sink: ForecastSink | None = None) -> Output:
        """Learn what `track` found, and forecast from it. The movers' histories must be loaded.

        A `sink` is given each forecast as it is made, in place of `Output.forecasts`. For a large
        batch that is quicker, since thousands of records would not fit in the processor's cache.
        """
        output, reasons, histories = Output(), tracked.reasons, self.users.histories
        self._sink = sink or output.forecasts.append
        steps = _steps(tracked) if tracked.movers else ()
        for user, (event, flags, step) in zip(tracked.movers, steps, strict=True):
            added = self._counts_of(user) if self._counts_of else output.crowd_counts
            history = histories.get(user)
            if history is None or history.pending or flags & (UNDONE | RESTARTED):
                history = self._settle_leaps(user, flags, added, output)
            if flags & (DEPARTED | ARRIVED):
                if flags & PROVISIONAL:
                    is_new = self._take_provisionally(user, history, step, output)
                else:
                    is_new = self._take(user, history, step, added, output)
                if not is_new and (step.place or step.until_ms):
                    reasons[event] = Reason.DUPLICATE
        if self.batch_model and output.visits:
            states = self.batch_states
            answers = self.batch_model.forecast(output.visits, states, lambda _: histories)
            for forecast in answers.values():
                self._emit(forecast, output)

        summary = output.summary
        if len(rejected := reasons.nonzero()[0]):
            names = list(map(_REASONS.__getitem__, reasons[rejected].tolist()))
            output.rejected = list(zip(rejected.tolist(), names, strict=True))
            summary.rejections.update(names)
        summary.events, summary.visits = len(reasons), len(output.visits)
        return output

    def answer(self, user: str, history: History, at_ms: int = 0) -> Forecast | None:
        """Make the first model's forecast afresh, or None if the user has made no visit.

        With `at_ms`, forecast where the user would go if they moved at that time. Nothing changes.
        """
        if history.pending:
            history = self._as_if_believed(history)
        if not history.n_visits:
            return None
        if at_ms and at_ms < history.since_ms:
            raise BadRequest("that time is before the user's current visit began")
        time_ms = at_ms or max(history.left_ms, history.known_ms)
        trigger: Trigger = "departed" if history.left_ms else "arrived"
        current, query = CurrentVisit.in_history(user, history), Query(time_ms, at_ms)
        return self._predict(self.models[0], query, history, current, trigger, to_datetime(time_ms))

    def _settle_leaps(self, user: str, flags: int, added: CrowdCounts, output: Output) -> History:
        """Return the user's history, once a leap in their clock has been undone or believed."""
        history = self.users.histories.get(user)
        if history and flags & RESTARTED and self._counts_crowd:
            self.crowd.absorb(undone := negated_counts(history))
            added.add(undone)
        if history is None or flags & RESTARTED:
            history = self.users.histories[user] = History()
        if flags & (UNDONE | RESTARTED):
            output.stale.add(user)
        if flags & UNDONE:
            history.pending, history.expected = [], None
        # Check-ins at one time and spot do not shorten a probation, and could pile up.
        if flags & CONFIRMED or len(history.pending) >= PROBATION_EVENTS:
            pending, history.pending = history.pending, []
            for step in pending:  # Their records are already out.
                self._take(user, history, step, added, output, announce=False)
        return history

    def _take_provisionally(self, user: str, history: History, step: Step, output: Output) -> bool:
        """Forecast from a copy of the history, so that nothing will have to be unlearned."""
        copy = self._as_if_believed(history)
        is_new = self._take(user, copy, step, None, output)
        if is_new or step.left_ms:
            history.pending.append(step)
        history.expected = copy.expected
        return is_new

    def _as_if_believed(self, history: History) -> History:
        """Return a copy of a history that includes the steps since a leap in time."""
        copy, unused = history.copy(), Output()
        copy.pending = []
        for step in history.pending:
            self._take("", copy, step, None, unused, announce=False)
        return copy

    def _take(
        self,
        user: str,
        history: History,
        step: Step,
        added: CrowdCounts | None,
        output: Output,
        announce: bool = True,
    ) -> bool:
        """Apply a step to a history, and return whether it began a visit.

        The models and the crowd learn from it unless `added` is None. Its records go into the
        output if it is to be announced.
        """
        if step.left_ms and history.n_visits and not history.left_ms:
            history.depart(step.left_ms)
            if announce:
                self._announce_departure(user, history, step.time_ms, output)
        arrival = history.recognise(step, self._snap_m, self._named) if step.since_ms else None
        if arrival is None:
            return False
        if added is not None:
            self._learn(history, arrival, added, output)
        history.arrive(arrival)
        if announce:
            self._announce_arrival(user, history, arrival, output)
        if step.until_ms:
            history.depart(step.until_ms)
            if announce:
                self._announce_departure(user, history, step.until_ms, output)
        return True

    def _learn(
        self, history: History, arrival: Arrival, added: CrowdCounts, output: Output
    ) -> None:
        for model in self.models if history.n_visits else ():
            try:
                model.learn(history, self.crowd, arrival)
            except ModelError as error:
                output.model_error = output.model_error or error
        if self._counts_crowd:
            self.crowd.learn(history, arrival, added)

    def _announce_arrival(
        self, user: str, history: History, arrival: Arrival, output: Output
    ) -> None:
        if history.expected:
            explore, place = history.expected
            output.summary.score(place == arrival.place, explore == arrival.explored)
        current, time = CurrentVisit.in_history(user, history), to_datetime(arrival.time_ms)
        output.visits.append(visit_record(current, time, arrival))
        if self.models:
            self._ask(history, current, "arrived", arrival.time_ms, time, output)

    def _announce_departure(
        self, user: str, history: History, time_ms: int, output: Output
    ) -> None:
        output.departures.append(Departure(user, history.n_visits, history.left_ms))
        if self.models:
            current = CurrentVisit.in_history(user, history)
            self._ask(history, current, "departed", time_ms, to_datetime(time_ms), output)

    def _ask(
        self,
        history: History,
        current: CurrentVisit,
        trigger: Trigger,
        time_ms: int,
        time: datetime,
        output: Output,
    ) -> None:
        """Put the planned queries to the models, and add their forecasts to the output."""
        output.stale.discard(current.user)
        for model, query in self._plan(current.user, current.number, trigger, time_ms):
            try:
                forecast = self._predict(model, query, history, current, trigger, time)
            except ModelError as error:
                output.model_error, history.expected = output.model_error or error, None
                output.stale.add(current.user)
            else:
                top_place = forecast.places[0].place if forecast.places else ""
                history.expected = forecast.decision == "explore", top_place
                self._emit(forecast, output)

    def _emit(self, forecast: Forecast, output: Output) -> None:
        output.summary.forecasts += 1
        self._sink(forecast)

    def _ask_each_model(
        self, user: str, visit: int, trigger: Trigger, time_ms: int
    ) -> Iterable[tuple[ModelHost, Query]]:
        return [(model, Query(time_ms)) for model in self.models]

    def _predict(
        self,
        host: ModelHost,
        query: Query,
        history: History,
        current: CurrentVisit,
        trigger: Trigger,
        time: datetime,
    ) -> Forecast:
        if query.start_ms:
            trigger, time = "asked", to_datetime(query.start_ms)
        prediction = host.predict(history, self.crowd, query)
        audience = UserInCrowd(history, self.crowd, host.model.shares_positions)
        return forecast_record(
            current, trigger, time, host.name, prediction, audience, query.n_places
        )


def _steps(tracked: Tracked) -> Iterator[tuple[int, int, Step]]:
    """Yield the index of each change's event, its flags, and the change in Python's own types."""
    events, at = tracked.events, tracked.changes["event"]
    for change, time_ms, until_ms, place, category, offset_min in zip(
        tracked.changes.tolist(),
        events.columns.time_ms[at].tolist(),
        events.columns.until_ms[at].tolist(),
        events.place[at].tolist(),
        events.category[at].tolist(),
        events.utc_offset_min[at].tolist(),
        strict=True,
    ):
        event, flags, left_ms, since_ms, lat, lon = change
        offset_min = None if math.isnan(offset_min) else int(offset_min)
        step = Step(time_ms, left_ms, since_ms, until_ms, lat, lon, place, category, offset_min)
        yield event, flags, step
