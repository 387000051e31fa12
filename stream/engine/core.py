"""The engine: events and state in, forecasts and changed state out. No I/O, and no clock.

A batch takes two steps, so that a shell can fetch the few histories that it needs in between:
`track` touches only trackers, and `forecast` only the histories that `track` named.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from roamcast.models.adaptive.model import Adaptive, Weights
from roamcast.models.amichi.framework import Framework, Markov
from roamcast.models.base import Model, Query
from roamcast.models.crowd.counts import CrowdCounts, negated_counts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import RoamcastError
from roamcast.models.history.history import Arrival, History, Step
from roamcast.models.history.purpose import profile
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
from roamcast.state import codec
from roamcast.state.users import Users
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages import encoding
from roamcast.stream.messages.encoding import Message, NumberedArrival, Standing, Trigger
from roamcast.stream.messages.events import Events

_REASONS = {reason.value: reason.name.lower() for reason in Reason}


class Tracked(NamedTuple):
    events: Events
    slots: Array  # of `events.users`
    reasons: Array  # for each event
    changes: Array
    movers: list[str]  # the user of each change


@dataclass(slots=True)
class Output:
    forecasts: list[Message] = field(default_factory=list)
    visits: list[NumberedArrival] = field(default_factory=list)
    rejected: list[tuple[int, str]] = field(default_factory=list)  # the event's index, and why
    undone: set[str] = field(default_factory=set)  # users whose latest forecast no longer holds
    crowd_counts: CrowdCounts = field(default_factory=CrowdCounts)  # what the crowd learned
    summary: Summary = field(default_factory=Summary)


def make_model(settings: Settings, weights: Weights | None = None) -> Model:
    if settings.model == "adaptive":
        return Adaptive(settings, weights)
    return Markov() if settings.model == "markov" else Framework(settings)


class Engine:
    """Forecasts for the users of one partition. The engines of a process share one `crowd`."""

    def __init__(
        self, settings: Settings, crowd: Crowd | None = None, models: Sequence[Model] | None = None
    ) -> None:
        """`models` replaces the one that the settings name. With none, only visits come out."""
        self.users = Users()
        self.models = [make_model(settings)] if models is None else models
        self.crowd = Crowd() if crowd is None else crowd
        # A crowd that is handed in outlives this engine, and may serve another model later.
        self._counts_crowd = crowd is not None or any(model.uses_crowd for model in self.models)
        cells = settings.visits == "cells"
        self._rules = Rules(cells, float(settings.radius_m), round(settings.dwell_s * SECOND_MS))
        self._snap_m = 0.0 if cells else float(settings.radius_m)
        self._named = settings.places

    def process(self, events: Events) -> Output:
        """Both steps, for a shell that holds every history in memory."""
        return self.forecast(self.track(events))

    def track(self, events: Events) -> Tracked:
        slots = self.users.admit(events.users)
        trackers = self.users.trackers.rows
        reasons, changes = track(events.columns, slots, trackers, self._rules)
        movers = [events.users[user] for user in events.columns.user[changes["event"]].tolist()]
        return Tracked(events, slots, reasons, changes, movers)

    def forecast(self, tracked: Tracked) -> Output:
        output = Output()
        histories, reasons = self.users.histories, tracked.reasons
        steps = _steps(tracked) if tracked.movers else ()
        for user, (event, flags, step) in zip(tracked.movers, steps, strict=True):
            history, added = histories.get(user), self.tally_of(user, output)
            if history and flags & RESTARTED and self._counts_crowd:
                self.crowd.absorb(undone := negated_counts(history))
                added.add(undone)
            if history is None or flags & RESTARTED:
                history = histories[user] = History()
            if flags & (UNDONE | RESTARTED):
                output.undone.add(user)
            if flags & UNDONE:
                history.pending, history.expected = [], None
            # Check-ins at one time and spot do not shorten a probation, and could pile up.
            if flags & CONFIRMED or len(history.pending) >= PROBATION_EVENTS:
                self._catch_up(history, added)
            if not flags & (DEPARTED | ARRIVED):
                continue
            if flags & PROVISIONAL:
                # Forecast from a copy: nothing is learned that might have to be unlearned.
                stored, history = history, self._as_if_believed(history)
                is_new = self._publish(user, history, step, None, output)
                if is_new or step.left_ms:
                    stored.pending.append(step)
                stored.expected = history.expected
            else:
                is_new = self._publish(user, history, step, added, output)
            if not is_new and (step.place or step.until_ms):
                reasons[event] = Reason.DUPLICATE

        summary = output.summary
        if len(rejected := reasons.nonzero()[0]):
            names = list(map(_REASONS.__getitem__, reasons[rejected].tolist()))
            output.rejected = list(zip(rejected.tolist(), names, strict=True))
            summary.rejections.update(names)
        summary.events, summary.visits = len(reasons), len(output.visits)
        summary.forecasts = len(output.forecasts)
        return output

    def tally_of(self, user: str, output: Output) -> CrowdCounts:
        """Where what a user adds to the crowd is noted. A backfill keeps partitions apart."""
        return output.crowd_counts

    def ask(
        self, user: str, history: History, trigger: Trigger, time_ms: int, output: Output
    ) -> None:
        """Have each model forecast, after an arrival or a departure. An evaluation asks more."""
        output.undone.discard(user)
        for model in self.models:
            standing = Standing.of(user, history, trigger, time_ms)
            prediction = model.predict(history, self.crowd, Query(time_ms))
            places = prediction.places
            history.expected = prediction.explore, places[0]["place"] if places else ""
            output.forecasts.append(encoding.forecast(standing, model.name, prediction))

    def answer(self, user: str, history: History, at_ms: int = 0) -> bytes | None:
        """The user's forecast, made afresh; or where they would go if they moved at that time."""
        if history.pending:
            history = self._as_if_believed(history)
        if not history.n_visits:
            return None
        if at_ms and at_ms < history.since_ms:
            raise RoamcastError("that time is before the user's current visit began")
        trigger: Trigger = "asked" if at_ms else "departed" if history.left_ms else "arrived"
        time_ms, (model,) = at_ms or max(history.left_ms, history.known_ms), self.models
        prediction = model.predict(history, self.crowd, Query(time_ms, at_ms))
        standing = Standing.of(user, history, trigger, time_ms)
        return encoding.forecast(standing, model.name, prediction).json

    def _as_if_believed(self, history: History) -> History:
        """A copy that has learned the steps since a leap in time."""
        copy = codec.decode_history(codec.encode_history(history))
        self._catch_up(copy, None)
        return copy

    def _learn(
        self, history: History, step: Step, added: CrowdCounts | None
    ) -> Iterator[tuple[int, Arrival | None]]:
        """Apply a step, pausing with its time after each departure (None) and each arrival."""
        if step.left_ms and history.n_visits and not history.left_ms:
            history.depart(step.left_ms)
            yield step.time_ms, None
        if step.since_ms and (visit := history.recognise(step, self._snap_m, self._named)):
            if added is not None:
                if history.n_visits:
                    for model in self.models:
                        model.learn(history, self.crowd, visit)
                if self._counts_crowd:
                    self.crowd.learn(history, visit, added)
            history.arrive(visit)
            yield step.time_ms, visit
            if step.until_ms:
                history.depart(step.until_ms)
                yield step.until_ms, None

    def _catch_up(self, history: History, added: CrowdCounts | None) -> None:
        """Learn the steps since a leap in time, whose forecasts are already out."""
        pending, history.pending = history.pending, []
        for step in pending:
            for _ in self._learn(history, step, added):
                pass

    def _publish(
        self, user: str, history: History, step: Step, added: CrowdCounts | None, output: Output
    ) -> bool:
        """Learn a step and forecast from it. Returns whether it began a visit."""
        before = history.n_visits
        for time_ms, visit in self._learn(history, step, added):
            trigger: Trigger = "departed"
            if visit:
                trigger = "arrived"
                kind = profile(history.exploration_ratio)
                output.visits.append(NumberedArrival(user, history.n_visits, kind, visit))
                _score(history, visit, output.summary)
            self.ask(user, history, trigger, time_ms, output)
        return history.n_visits > before


def _score(history: History, visit: Arrival, summary: Summary) -> None:
    if history.expected:
        explore, place = history.expected
        summary.moves += 1
        summary.right_decisions += explore == visit.explored
        summary.right_places += place == visit.place


def _steps(tracked: Tracked) -> Iterator[tuple[int, int, Step]]:
    """Each change in Python's own types, joined with the event that caused it."""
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
