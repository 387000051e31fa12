"""Entering visits into a history, so that the crowd and the models stay in step with it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from roamcast.models.crowd.counts import CrowdCounts
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import ModelError
from roamcast.models.history import locate
from roamcast.models.history.amend import Amendment
from roamcast.models.history.history import Arrival, History, Step
from roamcast.models.history.spans import ONGOING
from roamcast.models.host import ModelHost
from roamcast.stream.engine.output import Output


class Learner:
    """Changes histories, and teaches the crowd and the models what it changes.

    Attributes:
        added: Where the changes to the crowd are noted, to be stored.
    """

    def __init__(
        self, crowd: Crowd, counts_crowd: bool, models: Sequence[ModelHost], output: Output
    ) -> None:
        """The crowd is left as it is unless `counts_crowd` is set."""
        self._crowd, self._counts_crowd = crowd, counts_crowd
        self._models, self._output = models, output
        self.added: CrowdCounts = output.crowd_counts

    def enter(self, history: History, arrival: Arrival, error_m: float) -> None:
        """Teach the models and the crowd a move, and add its visit to the history."""
        for model in self._models if history.n_visits else ():
            try:
                model.learn(history, self._crowd, arrival)
            except ModelError as error:
                self._output.model_error = self._output.model_error or error
        self._add(history, arrival, error_m)

    def move_place(
        self, history: History, row: int, lat: float, lon: float, error_m: float
    ) -> None:
        """Give one of a user's places a better position."""
        if locate.share_all_zones(lat, lon, *history.spots[row][1:]):
            history.move_place(row, lat, lon, error_m)
        elif not history.dropped.bits:  # The zones of dropped places cannot be counted again.
            with self._recounting(history):
                history.move_place(row, lat, lon, error_m)

    def amend(self, history: History, amendment: Amendment) -> None:
        """Carry out an amendment. The models learn nothing from it, since it is of the past."""
        history.late.set_gaps(amendment.gaps)
        history.late.held = {}
        if not amendment.differences:
            return
        current = history.key, history.since_ms
        announced = history.departed_ms, history.is_resumed
        with self._recounting(history):
            history.keep_visits(amendment.first)
        for span in amendment.visits:
            times_ms = span.since_ms + span.unknown_ms, span.since_ms, 0
            step = Step(*times_ms, span.lat, span.lon, 0.0, span.place, None, span.utc_offset_min)
            if arrival := history.recognise(step):
                self._add(history, arrival, span.error_m)
                history.annotate_latest(span.category, span.found_late)
                span.explored = arrival.explored
                if 0 < span.until_ms < ONGOING:
                    history.depart(span.until_ms)
                    span.until_ms = history.left_ms
        # A place with no visit left was known from before it was once dropped.
        counts = history.places.rows["visits"]
        counts[counts == 0] = 1
        history.revision += 1
        if (history.key, history.since_ms) == current:
            history.departed_ms, history.is_resumed = announced
        elif history.key == current[0]:
            history.departed_ms = announced[0] or history.left_ms
        else:  # The visit that is now the latest may have had its departure announced.
            history.expected, history.departed_ms = None, history.left_ms
        # A stay that had ended and now goes on must not use the id of its departure again.
        history.is_resumed |= any(
            was.since_ms == now.since_ms and was.until_ms < now.until_ms == ONGOING
            for _, was, now in amendment.differences
        )

    def _add(self, history: History, arrival: Arrival, error_m: float) -> None:
        if self._counts_crowd:
            self._crowd.learn(history, arrival, self.added)
        history.arrive(arrival, error_m)

    def _recounting(self, history: History) -> AbstractContextManager[None]:
        return self._crowd.recounting(history, self.added) if self._counts_crowd else nullcontext()
