"""Announcing arrivals and departures, each with the models' forecasts of the next move."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol

from roamcast.models.base import Query
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import BadRequest, ModelError
from roamcast.models.history.history import History
from roamcast.models.host import ModelHost
from roamcast.models.privacy import UserInCrowd
from roamcast.models.settings import Settings
from roamcast.stream.engine.output import Output
from roamcast.stream.engine.records import CurrentVisit, Departure, forecast_record, visit_record
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.schema import Forecast, Trigger, Visit

# Given a user, their visit's number, the trigger and its time, says what to ask of which model.
type QueryPlan = Callable[[str, int, Trigger, int], Iterable[tuple[ModelHost, Query]]]
type ForecastSink = Callable[[Forecast], object]
type HistoryLookup = Callable[[Sequence[str]], Mapping[str, History]]


class BatchModel(Protocol):
    """A model that forecasts for many visits at once, as HGARN does."""

    def forecast(
        self,
        visits: Sequence[Visit],
        user_states: dict[str, Any],
        histories: HistoryLookup,
    ) -> Mapping[int, Forecast]:
        """Return forecasts by the index of their visit, in order, and update `user_states`."""


class Announcer:
    """Puts one batch's visits and forecasts into its `output`."""

    def __init__(
        self,
        settings: Settings,
        crowd: Crowd,
        plan: QueryPlan | None,
        output: Output,
        sink: ForecastSink | None = None,
        before_move: QueryPlan | None = None,
    ) -> None:
        """Without a `plan` no model is asked. A `sink` gets the forecasts in the output's stead."""
        self.output, self._crowd, self._plan = output, crowd, plan
        self._labeller, self._sink = settings.labeller, sink or output.forecasts.append
        self._before_move = before_move

    def arrival(
        self, user: str, history: History, time_ms: int, category: str | None, presumed: bool
    ) -> None:
        """Announce the latest visit in a history."""
        current, time = self._current(user, history, presumed), to_datetime(time_ms)
        self.output.news.append(visit_record(current, time, history, category))
        self.output.summary.visits += 1
        self._ask(history, current, "arrived", time_ms, time)

    def departure(self, user: str, history: History) -> None:
        """Note the end of the latest visit in a history, and announce it if it has a time."""
        current, time_ms = self._current(user, history), history.departed_ms
        self.output.news.append(Departure(current.id, history.left_ms))
        if time_ms:
            self._ask(history, current, "departed", time_ms, to_datetime(time_ms))
        else:
            self.output.stale.add(user)

    def ask_before_move(self, user: str, history: History, time_ms: int) -> None:
        """Put any queries that are planned for just before a history learns its next visit."""
        if self._before_move and history.n_visits:
            current, time = self._current(user, history), to_datetime(time_ms)
            for host, query in self._before_move(user, current.number, "asked", time_ms):
                self.emit(self._predict(host, query, history, current, "asked", time))

    def emit(self, forecast: Forecast) -> None:
        """Put a forecast out."""
        self.output.summary.forecasts += 1
        self._sink(forecast)

    def answer(
        self, host: ModelHost, user: str, history: History, presumed: bool, at_ms: int
    ) -> Forecast:
        """Return a model's latest forecast afresh, or with `at_ms` one for a move at that time."""
        if at_ms and at_ms < history.since_ms:
            raise BadRequest("that time is before the user's current visit began")
        time_ms = at_ms or max(history.left_ms, history.known_ms)
        trigger: Trigger = "departed" if history.left_ms else "arrived"
        current, query = self._current(user, history, presumed), Query(time_ms, at_ms)
        return self._predict(host, query, history, current, trigger, to_datetime(time_ms))

    def _current(self, user: str, history: History, presumed: bool = False) -> CurrentVisit:
        return CurrentVisit.in_history(user, history, self._labeller(history.labels), presumed)

    def _ask(
        self,
        history: History,
        current: CurrentVisit,
        trigger: Trigger,
        time_ms: int,
        time: datetime,
    ) -> None:
        """Put the planned queries to the models, and add their forecasts to the output."""
        if self._plan is None:
            return
        output = self.output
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
                self.emit(forecast)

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
        prediction = host.predict(history, self._crowd, query)
        audience = UserInCrowd(history, self._crowd, host.model.shares_positions)
        label_of = self._labeller(history.labels)
        return forecast_record(
            current, trigger, time, host.name, prediction, audience, query.n_places, label_of
        )
