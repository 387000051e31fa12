"""The engine: events and state go in, and records and changed state come out.

It does no I/O and reads no clock. A batch takes two steps, so that a caller can fetch the few
histories that are needed in between. `track` touches only trackers, and `forecast` touches only
the histories of the users whom `track` found to have changed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast, final

import numpy as np

from roamcast.models.base import Query
from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import UnknownPlace
from roamcast.models.history.history import History
from roamcast.models.history.labels import Labels
from roamcast.models.host import ModelHost
from roamcast.models.outlook.model import OutlookModel
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking.loop import TICK, Reason, track
from roamcast.models.tracking.tracker import CHANGE, TIMED, WAYPOINT, Rules
from roamcast.models.units import SECOND_MS
from roamcast.state.users import Users
from roamcast.stream.engine import stays, timers
from roamcast.stream.engine.announcer import Announcer, BatchModel, ForecastSink, QueryPlan
from roamcast.stream.engine.enroute import enroute_record
from roamcast.stream.engine.learner import Learner
from roamcast.stream.engine.output import Output
from roamcast.stream.engine.recorder import Change, Recorder
from roamcast.stream.engine.records import relabelled
from roamcast.stream.fleet.personal import Subject
from roamcast.stream.messages.encoding import decode_enroute, encode
from roamcast.stream.messages.events import Events
from roamcast.stream.messages.schema import Forecast, Stay, Trigger, Visit

_REASONS = {reason.value: reason.name.lower() for reason in Reason}


class Tracked(NamedTuple):
    """A batch after the engine's first step."""

    events: Events
    slots: Array  # The rows of the trackers that may have changed.
    reasons: Array  # The `Reason` of each event.
    changes: Array  # A `CHANGE` for all that concerns a history, in the order to apply them in.
    movers: list[str]  # The user of each change.
    new_users: int


@final
class Engine:
    """Finds the visits of some users, learns from them, and forecasts their next moves."""

    def __init__(
        self,
        settings: Settings,
        crowd: Crowd | None = None,
        models: Sequence[ModelHost] | None = None,
        *,
        enroute: ModelHost | None = None,
        announces_enroute: bool = True,
        outlook: ModelHost | None = None,
        batch_model: BatchModel | None = None,
        plan: QueryPlan | None = None,
        before_move: QueryPlan | None = None,
        counts_of: Callable[[str], CrowdCounts] | None = None,
    ) -> None:
        """Create an engine that knows no user yet.

        Args:
            settings: What counts as a visit, and the default model with its options.
            crowd: A crowd to share with other engines. By default it has one of its own.
            models: Replaces the model that the settings name. With none, only visits come out.
            enroute: Forecasts on the way, as `enroute_host` returns it. By default none does.
            announces_enroute: If false, a forecast on the way is only kept in its user's history.
            outlook: Learns to make outlooks, as `outlook_host` returns it. By default none does.
            batch_model: Forecasts too, for many visits at once. Its forecasts follow the others.
            plan: Replaces the one query that each model gets at an arrival or a departure.
            before_move: Plans queries for just before a move is learned, under the trigger `asked`.
            counts_of: Says where to note a user's additions to the crowd, if not in the output.
        """
        self.users = Users()
        self.models = [host_for(settings)] if models is None else models
        self.crowd = Crowd() if crowd is None else crowd
        self.enroute, self.outlook, self.batch_model = enroute, outlook, batch_model
        self.batch_states: dict[str, Any] = {}  # What the batch model keeps about each user.
        self._settings, self._counts_of = settings, counts_of
        self.announces_enroute = announces_enroute and enroute is not None
        self._plan = (plan or self._ask_each_model) if self.models else None
        self._before_move = before_move
        # A crowd that is handed in outlives this engine, and may serve another model later.
        self._counts_crowd = crowd is not None or any(m.model.uses_crowd for m in self.models)
        cells, dwell_ms = settings.visits == "cells", round(settings.dwell_s * SECOND_MS)
        waypoints = bool(enroute or outlook) and not cells
        self._rules = Rules(cells, float(settings.radius_m), dwell_ms, waypoints)

    @property
    def hosts(self) -> list[ModelHost]:
        """All the models whose states are stored."""
        return [*self.models, *filter(None, (self.enroute, self.outlook))]

    def process(
        self, events: Events, sink: ForecastSink | None = None, *, is_trace: bool = False
    ) -> Output:
        """Take a batch through both steps, for a caller that keeps all state in memory."""
        return self.forecast(self.track(events, self.users.admit(events.users), is_trace), sink)

    def track(self, events: Events, slots: Array, is_trace: bool = False) -> Tracked:
        """Run the events through the trackers in `slots`, and find whose history changes.

        A user's timer fires when one of their own events or ticks passes it. If the batch is part
        of a trace of all users in time order, any user's event does that too.
        """
        trackers, columns, named = self.users.trackers.rows, events.columns, self._settings.places
        areas = named.keys_at(columns.lat, columns.lon) if named else None
        reasons, changes, new_users = track(columns, slots, trackers, self._rules, areas)
        if is_trace:
            ticks, due = timers.passed(self.users, timers.end_ms(columns, reasons))
            if len(due):
                _, fired, _ = track(ticks.columns, due, trackers, self._rules)
                fired["event"] = len(reasons) - 1
                changes, slots = np.concatenate([changes, fired]), np.concatenate([slots, due])
            if (changes["flags"] & TIMED).any():
                changes = timers.in_time_order(changes, columns.time_ms, self.users.names)
        movers = list(map(self.users.names.__getitem__, changes["slot"].tolist()))
        return Tracked(events, slots, reasons, changes, movers, new_users)

    def forecast(self, tracked: Tracked, sink: ForecastSink | None = None) -> Output:
        """Learn what `track` found, and forecast from it. The movers' histories must be loaded.

        A `sink` is given each forecast as it is made, in place of `Output.forecasts`. For a large
        batch that is quicker, since thousands of records would not fit in the processor's cache.
        """
        output, reasons = Output(), tracked.reasons
        if tracked.movers:
            announcer = Announcer(
                self._settings, self.crowd, self._plan, output, sink, self._before_move
            )
            self._apply(tracked, announcer)
        summary = output.summary
        if len(rejected := reasons.nonzero()[0]):
            names = list(map(_REASONS.__getitem__, reasons[rejected].tolist()))
            output.rejected = list(zip(rejected.tolist(), names, strict=True))
            summary.rejections.update(names)
        summary.events = len(reasons) - len((tracked.events.columns.kind == TICK).nonzero()[0])
        summary.users = tracked.new_users
        return output

    def answer(self, user: str, history: History, at_ms: int = 0) -> Forecast | None:
        """Make the first model's forecast afresh, or None if the user has made no visit.

        With `at_ms`, forecast where the user would go if they moved at that time. Nothing changes.
        """
        known = self.as_known(history)
        if not known.n_visits:
            return None
        announcer = Announcer(self._settings, self.crowd, None, Output())
        return announcer.answer(self.models[0], user, known, bool(history.presumed), at_ms)

    def subjects(self, histories: Mapping[str, History]) -> list[Subject]:
        """Return the users who have made a visit, ready to be asked for their outlooks."""
        assert self.outlook
        return self.subjects_with(cast(OutlookModel, self.outlook.model), histories)

    def subjects_with(self, model: OutlookModel, histories: Mapping[str, History]) -> list[Subject]:
        """Do as `subjects` does, but with a model that has learned elsewhere."""
        known = zip(histories, map(self.as_known, histories.values()), strict=True)
        return [Subject(user, history, model) for user, history in known if history.n_visits]

    def stays(self, user: str, history: History) -> list[Stay]:
        """Return the visits that a user's history remembers, oldest first. Nothing changes."""
        return stays.remembered(user, self.as_known(history), self._settings)

    def history(self, user: str) -> History | None:
        """Return a user's history as it is known now, if they have one in memory."""
        history = self.users.histories.get(user)
        return history and self.as_known(history)

    def as_known(self, history: History) -> History:
        """Return a history, or a copy with its late events, presumed stay and new named places."""
        if history.late.held or history.areas_checksum != self._settings.areas_checksum:
            announcer = Announcer(self._settings, self.crowd, None, Output())
            history, learner = history.copy(), Learner(self.crowd, False, [], announcer.output)
            recorder = Recorder(self._settings, self._rules, learner, announcer)
            recorder.follow_named_places("", history, 0)
            if history.late.held:
                recorder.amend("", history, 0)
        return history.with_presumed() if history.presumed else history

    def labels_with(self, history: History, place: str, name: str | None) -> tuple[str, Labels]:
        """Return the id of a place, and the user's labels if it had a name, or with None had none.

        `place` may be a label. Nothing changes. Raises `UnknownPlace` if the user has no such
        place, and `BadRequest` if the name is not allowed.
        """
        known = self.as_known(history)
        if (row := known.row_of(place)) >= 0:
            place = known.names[row]
        elif name is not None or place not in known.labels.given:
            raise UnknownPlace("the user has no place with that id or label")
        labels = history.labels
        return place, Labels(
            known.labels.with_name(place, name, known.rows).given, labels.home, labels.work
        )

    def name_place(self, history: History, place: str, name: str | None) -> str:
        """Give one of a user's places a name, as `labels_with` says, and return the place's id."""
        place, history.labels = self.labels_with(history, place, name)
        if history.enroute:
            label_of = self._settings.labeller(history.labels)
            history.enroute = encode(relabelled(decode_enroute(history.enroute), label_of))
        return place

    def _apply(self, tracked: Tracked, announcer: Announcer) -> None:
        """Apply a batch's changes to the histories."""
        output, histories = announcer.output, self.users.histories
        taught = [*self.models, self.outlook] if self.outlook else self.models
        learner = Learner(self.crowd, self._counts_crowd, taught, output, self.enroute)
        recorder, scored = Recorder(self._settings, self._rules, learner, announcer), 0
        waypoints = Counter(
            compress(tracked.movers, (tracked.changes["flags"] & WAYPOINT).tolist())
        )
        for user, change in zip(tracked.movers, _changes(tracked), strict=True):
            if self._counts_of:
                learner.added = self._counts_of(user)
            history = histories.get(user) or histories.setdefault(user, History())
            if reason := recorder.apply(user, history, change):
                tracked.reasons[change.event] = reason
            if change.flags & WAYPOINT:
                waypoints[user] -= 1
                # A forecast that is not announced is needed only if no other replaces it.
                if self.announces_enroute or not waypoints[user]:
                    self._forecast_on_the_way(user, history, output)
            # The batch model reads an amended history again, and must see it as it is now.
            if self.batch_model and history.revision and self._is_revised(output.news[-2:]):
                scored = self._score(announcer, scored)
        self._score(announcer, scored)

    def _forecast_on_the_way(self, user: str, history: History, output: Output) -> None:
        """Forecast at the waypoint that a history was just given, if it is on the way."""
        if self.enroute and history.is_on_the_way and not history.presumed:
            forecast = enroute_record(self.enroute, self._settings, user, history)
            history.enroute = encode(forecast)
            if self.announces_enroute:
                output.enroute.append(forecast)
                output.summary.enroute += 1

    def _is_revised(self, news: Iterable[object]) -> bool:
        """Tell whether some news holds a visit of a revision that the batch model has not seen."""
        states = self.batch_states
        return any(
            isinstance(visit, Visit)
            and visit.revision != getattr(states.get(visit.user), "revision", 0)
            for visit in news
        )

    def _score(self, announcer: Announcer, start: int) -> int:
        """Have the batch model forecast for the news from `start` on, and return where it ends."""
        news, histories = announcer.output.news, self.users.histories
        if self.batch_model and (visits := [v for v in news[start:] if isinstance(v, Visit)]):
            answers = self.batch_model.forecast(visits, self.batch_states, lambda _: histories)
            for forecast in answers.values():
                announcer.emit(forecast)
        return len(news)

    def _ask_each_model(
        self, user: str, visit: int, trigger: Trigger, time_ms: int
    ) -> Iterable[tuple[ModelHost, Query]]:
        return [(model, Query(time_ms)) for model in self.models]


def _changes(tracked: Tracked) -> Iterator[Change]:
    """Yield each change with the fields of its event, in Python's own types."""
    events, at = tracked.events, tracked.changes["event"]
    _, _, lat, lon, accuracy_m, _, until_ms, _, offset_min = events.columns
    fields = lat, lon, accuracy_m, until_ms, offset_min, events.place, events.category
    # NumPy converts a column several times as fast as it does the same number of rows' fields.
    columns = [tracked.changes[name] for name in CHANGE.names or ()] + [f[at] for f in fields]
    return map(Change, *(column.tolist() for column in columns), strict=True)
