"""Entering visits into a history, so that the crowd and the models stay in step with it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from roamcast.models.crowd import counts
from roamcast.models.crowd.counts import CountKey, CrowdCounts, CrowdPlace
from roamcast.models.crowd.crowd import Crowd
from roamcast.models.errors import ModelError
from roamcast.models.history import roles
from roamcast.models.history.amend import Amendment
from roamcast.models.history.arrival import Arrival, Step, category_key
from roamcast.models.history.history import SPARE_VISITS, History, PlainSpot
from roamcast.models.history.spans import ONGOING
from roamcast.models.host import ModelHost
from roamcast.stream.engine.output import Output


class Learner:
    """Changes histories, and teaches the crowd and the models what it changes.

    Attributes:
        added: Where the changes to the crowd are noted, to be stored.
    """

    def __init__(
        self,
        crowd: Crowd,
        counts_crowd: bool,
        models: Sequence[ModelHost],
        output: Output,
        enroute: ModelHost | None = None,
    ) -> None:
        """The crowd is left as it is unless `counts_crowd` is set."""
        self._crowd, self._counts_crowd = crowd, counts_crowd
        self._models, self._output = models, output
        self._enroute = [enroute] if enroute else []
        self.added: CrowdCounts = output.crowd_counts

    def enter(self, history: History, arrival: Arrival, error_m: float) -> None:
        """Teach the models and the crowd a move, and add its visit to the history."""
        if history.n_visits:
            self._teach(self._models, history, arrival)
        if history.is_on_the_way:
            self._teach(self._enroute, history, arrival)
        # Outlooks learn from the waypoints of the dwell, when the arrival was still in doubt.
        history.end_trip(arrival.time_ms)
        self._add(history, arrival, error_m, category_key(arrival.category))

    def resume(self, history: History, step: Step) -> None:
        """Go on with the current visit, and learn the round trip that has led back to it."""
        if history.is_on_the_way and (arrival := history.recognise(step)):
            self._teach(self._enroute, history, arrival)
            history.end_trip(step.since_ms)
            history.add_waypoint(step.since_ms, arrival.lat, arrival.lon, ends_round_trip=True)
        history.resume()

    def amend(self, history: History, amendment: Amendment) -> None:
        """Carry out an amendment. The models learn nothing from it, since it is of the past."""
        history.late.set_gaps(amendment.gaps)
        history.late.held = {}
        if not amendment.differences:
            return
        current, trip_start_ms = (history.key, history.since_ms), history.trip_start_ms
        announced = history.departed_ms, history.is_resumed
        with self._recounting(history):
            history.keep_visits(amendment.first)
        for span in amendment.visits:
            times_ms = span.since_ms + span.unknown_ms, span.since_ms, 0
            step = Step(*times_ms, span.lat, span.lon, 0.0, span.place, None, span.utc_offset_min)
            if arrival := history.recognise(step):
                self._add(history, arrival, span.error_m, span.category)
                history.annotate_latest(span.category, span.found_late)
                span.explored = arrival.explored
                if 0 < span.until_ms < ONGOING:
                    history.depart(span.until_ms)
                    span.until_ms = history.left_ms
        # A place with no visit left was known from before it was once dropped.
        visits = history.places.rows["visits"]
        visits[visits == 0] = 1
        history.revision += 1
        if (history.key, history.since_ms) == current:
            history.departed_ms, history.is_resumed = announced
        elif history.key == current[0]:
            history.departed_ms = announced[0] or history.left_ms
        else:  # The visit that is now the latest may have had its departure announced.
            history.expected, history.departed_ms = None, history.left_ms
        if history.trip_start_ms != trip_start_ms:
            history.enroute = b""
        # A stay that had ended and now goes on must not use the id of its departure again.
        history.is_resumed |= any(
            was.since_ms == now.since_ms and was.until_ms < now.until_ms == ONGOING
            for _, was, now in amendment.differences
        )

    def merge(self, history: History, old: str, into: PlainSpot) -> None:
        """Make one of a user's places part of another, which may be new to them."""
        with self._recounting(history):
            history.merge_place(old, into)
            if self._counts_crowd:
                key, category = history.places.rows[["key", "category"]].item(history.rows[into[0]])
                self._crowd.introduce(key, CrowdPlace.of(*into, category), self.added)

    def _teach(self, models: Iterable[ModelHost], history: History, arrival: Arrival) -> None:
        for model in models:
            try:
                model.learn(history, self._crowd, arrival)
            except ModelError as error:
                self._output.model_error = self._output.model_error or error

    def _add(self, history: History, arrival: Arrival, error_m: float, category: int) -> None:
        # The history would make room by itself, but the crowd has to lose what it drops.
        while arrival.place not in history.rows and history.is_full_of_places:
            with self._recounting(history):
                history.drop_places()
        if history.is_full_of_visits:
            self._recount(counts.of_visits(history.visits.rows, SPARE_VISITS), ())
            history.drop_visits()
        if self._counts_crowd:
            self._crowd.learn(history, arrival, category, self.added)
        last_day = roles.day_of(history.since_ms, history.utc_offset_min)
        history.arrive(arrival, error_m)
        if roles.day_of(arrival.since_ms, arrival.utc_offset_min) != last_day:
            self._judge_roles(history)

    def _judge_roles(self, history: History) -> None:
        """Decide afresh where a user lives. It takes a night to tell, so once a day is enough."""
        history.judge_labels()
        lost, gained = [], []
        for row, key, old, new in roles.judge(history.places.rows, history.visits.rows):
            lost += counts.of_role(old, key, history.spots[row])
            gained += counts.of_role(new, key, history.spots[row])
        self._recount(lost, gained)

    @contextmanager
    def _recounting(self, history: History) -> Iterator[None]:
        """Have the crowd follow whatever the block changes in a history."""
        before = counts.of_history(history) if self._counts_crowd else ()
        yield
        if before:
            self._recount(before, counts.of_history(history))

    def _recount(self, lost: Iterable[CountKey], gained: Iterable[CountKey]) -> None:
        """Lower some of the crowd's counts, and raise others."""
        if self._counts_crowd and (lost or gained):
            self._crowd.recount(counts.differences(lost, gained), self.added)
