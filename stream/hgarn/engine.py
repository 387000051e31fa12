"""HGARN's engine: visits and user states go in, and forecasts and changed user states come out.

It does no I/O. The HGARN worker, `serve`, `replay` and `evaluate` all forecast through it. It is
a `BatchModel`, since the network is only fast when it scores many users at once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from roamcast.models.base import TOP_PLACES, Activity, Place, Prediction, Zone, round_down
from roamcast.models.geo import grid
from roamcast.models.hgarn.folder import Trained
from roamcast.models.hgarn.model import NOTHING, PLACE, UNKNOWN, slot_and_weekday
from roamcast.models.hgarn.scorer import Scorer
from roamcast.models.history.arrival import category_key, place_key
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.settings import Settings
from roamcast.state.hgarn import HgarnUserState, decode_user_state, encode_user_state
from roamcast.stream.engine.announcer import HistoryLookup
from roamcast.stream.engine.records import CurrentVisit, forecast_record
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.schema import Forecast, Visit

# By default, one pass of the network takes at most this many users.
BATCH = 256
# A resent visit is recognised among this many of a user's latest visits, or by being older.
KNOWN_VISITS = 16
# A place that is further away than this is not forecast for a user who has never been there.
REACH_M = 100_000


class _Step(NamedTuple):
    """Describes one visit for the network to read."""

    key: int
    spot: PlainSpot | None  # The spot is None if the history has dropped the place.
    category: int
    since_ms: int
    utc_offset_min: int
    answer_for: int | None = None  # The visit's index in the batch, if it is to get a forecast.
    is_presumed: bool = False
    replaces: bool = False  # Whether the visit before it was presumed, and has been retracted.


class _Queue(NamedTuple):
    """Lists the visits that the network has yet to read for one user."""

    user: int  # The user's row among the user embeddings.
    user_state: HgarnUserState
    steps: list[_Step]


@dataclass(slots=True)
class _UserInVocabulary:
    """An `Audience` that goes by the training data, since HGARN's worker holds no crowd."""

    own_spots: Sequence[PlainSpot]
    own_rows: Mapping[str, int]
    been: set[int]
    locations: Mapping[PlainSpot, int]
    is_public: Sequence[bool]

    def other_place(self, spot: PlainSpot, p: float) -> Place | None:
        # The window may hold two places of one name, and `own_rows` has only one of them.
        if spot in self.own_spots or (location := self.locations[spot]) in self.been:
            return Place(*spot, p, False)
        return Place(*spot, p, True) if self.is_public[location] else None

    def zone(self, zone: Zone) -> Zone:
        return zone  # The zone reveals nothing more, as it is centred on the first listed place.


class HgarnEngine:
    """Forecasts with one trained model, for up to `batch` users in each pass of the network."""

    name = "hgarn"

    def __init__(
        self,
        trained: Trained,
        settings: Settings,
        batch: int = BATCH,
        hides_homes: bool = True,
    ) -> None:
        vocabulary = trained.vocabulary
        self.id, self._vocabulary = trained.id, vocabulary
        self._side_m, self._batch = settings.zone_m, batch
        self._is_public = [is_public or not hides_homes for is_public in vocabulary.is_public]
        self._scorer = Scorer(trained.model, torch.tensor(self._is_public))
        self.device = self._scorer.device
        spots = zip(vocabulary.locations, vocabulary.lats, vocabulary.lons, strict=True)
        # A model of format 1 has a private location at its first visitor's position.
        self._spots = [
            spot if is_public else (spot[0], *grid.centre_of_place(*spot))
            for spot, is_public in zip(spots, vocabulary.is_public, strict=True)
        ]
        self._location_at = dict(zip(self._spots, count()))
        self._users = dict(zip(vocabulary.users[1:], count(1)))
        self._locations = dict(zip(vocabulary.keys[1:], count(1)))
        self._activities = dict(zip(map(category_key, vocabulary.activities[1:]), count(1)))

    def forecast(
        self,
        visits: Sequence[Visit],
        user_states: dict[str, HgarnUserState],
        histories: HistoryLookup,
        n_places: Callable[[Visit], int] = lambda visit: TOP_PLACES,
    ) -> dict[int, Forecast]:
        """Return forecasts by the index of their visit, in order, and update `user_states`.

        A visit gets none if it has been seen before, or if its `n_places` is 0. `histories` is
        asked only about users whose state is missing, out of date or another model's.
        """
        queues = self._queues(visits, user_states, histories, n_places)
        answers: dict[int, Forecast] = {}
        # A round reads one visit of each user, so that a user's visits keep their order.
        for turn in range(max((len(queue.steps) for queue in queues), default=0)):
            queues = [queue for queue in queues if turn < len(queue.steps)]
            for start in range(0, len(queues), self._batch):
                some = queues[start : start + self._batch]
                answers.update(self._round(some, turn, visits, n_places))
        return dict(sorted(answers.items()))

    def _queues(
        self,
        visits: Sequence[Visit],
        user_states: dict[str, HgarnUserState],
        histories: HistoryLookup,
        n_places: Callable[[Visit], int],
    ) -> list[_Queue]:
        """Sort the visits into a queue per user, starting with any that the user's state lacks."""
        queues: list[_Queue] = []
        current: dict[str, _Queue] = {}
        rebuilds: list[tuple[Visit, _Queue]] = []
        for i, visit in enumerate(visits):
            user, number, since_ms = visit.user, visit.visit, to_epoch_ms(visit.since)
            user_state = user_states.get(user)
            if user_state and _is_resend(user_state, visit.revision, (since_ms, number)):
                continue
            follows = replaces = False
            answered = []
            if user_state and user_state.revision == visit.revision:
                answered = user_state.answered
                queue = current.get(user)
                was_presumed = queue.steps[-1].is_presumed if queue else bool(user_state.before)
                replaces = (
                    user_state.model == self.id and user_state.visits == number and was_presumed
                )
                follows = replaces or (
                    user_state.model == self.id and user_state.visits == number - 1
                )
            if user_state is None or not follows:
                user_state = user_states[user] = self._blank()
            if not follows or user not in current:
                current[user] = _Queue(self._users.get(user, UNKNOWN), user_state, [])
                queues.append(current[user])
            if not follows and number > 1:
                rebuilds.append((visit, current[user]))
            user_state.answered = [*answered, (since_ms, number)][-KNOWN_VISITS:]
            user_state.revision = visit.revision
            spot = visit.place, visit.lat, visit.lon
            current[user].steps.append(
                _Step(
                    place_key(*spot),
                    spot,
                    category_key(visit.category),
                    since_ms,
                    visit.utc_offset_min,
                    i if n_places(visit) else None,
                    visit.presumed,
                    replaces,
                )
            )
        known = histories([visit.user for visit, _ in rebuilds]) if rebuilds else {}
        for visit, queue in rebuilds:
            if visit.user in known:
                self._rebuild(queue, known[visit.user], visit)
        return queues

    def _blank(self) -> HgarnUserState:
        """Return the state of a user who has made no visit."""
        config = self._scorer.config
        window = np.zeros((config.window, 4), np.int32)
        window[:, PLACE] = NOTHING
        return HgarnUserState(self.id, np.zeros((4, config.hidden), np.float32), window)

    def _rebuild(self, queue: _Queue, history: History, visit: Visit) -> None:
        """Put the history's visits before this one at the front of the queue.

        The history may already hold many later visits, which are left out.
        """
        visits = history.visits.rows
        before = max(len(visits) - max(history.n_visits - visit.visit + 1, 0), 0)
        if history.revision != visit.revision:  # Late events have changed the numbers since.
            before = int(visits["since_ms"].searchsorted(to_epoch_ms(visit.since)))
        fields = ["key", "place", "category", "since_ms", "utc_offset_min"]
        queue.steps[:0] = [
            _Step(key, history.spots[row] if row >= 0 else None, category, since_ms, offset_min)
            for key, row, category, since_ms, offset_min in visits[fields][:before].tolist()
        ]
        later = visits[before:]
        keys = np.setdiff1d(history.places.rows["key"], later["key"][later["explored"]]).tolist()
        queue.user_state.been.update(self._locations[key] for key in keys if key in self._locations)

    def _round(
        self,
        queues: list[_Queue],
        turn: int,
        visits: Sequence[Visit],
        n_places: Callable[[Visit], int],
    ) -> Iterator[tuple[int, Forecast]]:
        """Read step `turn` of each queue in one pass, and yield the forecasts that are wanted."""
        scorer = self._scorer
        for queue in queues:
            _allow_for_retraction(queue.user_state, queue.steps[turn])
            self._remember(queue.user_state, queue.steps[turn])
        users = scorer.send(torch.tensor([queue.user for queue in queues]))
        window = scorer.send(
            torch.from_numpy(np.stack([q.user_state.window for q in queues]))
        ).long()
        state = scorer.send(torch.from_numpy(np.stack([q.user_state.state for q in queues], 1)))
        state = scorer.step(users, window[:, -1], state)

        asked = {j: i for j, q in enumerate(queues) if (i := q.steps[turn].answer_for) is not None}
        ranking: Sequence[torch.Tensor] = ()
        if asked:
            k = max(n_places(visits[i]) for i in asked.values())
            ranking = scorer.rank(state[:, list(asked)], window[list(asked)], k)
        state, *ranking = scorer.fetch(state, *ranking)
        for queue, after in zip(queues, state.numpy().swapaxes(0, 1), strict=True):
            queue.user_state.state = after.copy()
        for (j, i), *answer in zip(
            asked.items(), *(part.tolist() for part in ranking), strict=True
        ):
            yield i, self._record(queues[j].user_state, visits[i], *answer)

    def _remember(self, user_state: HgarnUserState, step: _Step) -> None:
        """Append a visit to the user's window, numbering its place if the model lacks it."""
        window, location = user_state.window, self._locations.get(step.key, UNKNOWN)
        window[:-1] = window[1:]
        if location:
            user_state.been.add(location)
        if step.spot and step.key not in user_state.spots:
            taken = set(window[:-1, PLACE].tolist())
            place = location or next(n for n in count(len(self._spots)) if n not in taken)
            user_state.spots = {key: s for key, s in user_state.spots.items() if s[0] in taken}
            user_state.spots[step.key] = place, step.spot
        place = user_state.spots[step.key][0] if step.key in user_state.spots else location
        if step.spot:  # The place's position may have improved.
            user_state.spots[step.key] = place, step.spot
        activity = self._activities.get(step.category) or self._vocabulary.activity_of[location]
        when = slot_and_weekday(step.since_ms, step.utc_offset_min, self._scorer.config)
        window[-1] = place, activity, *when

    def _record(
        self,
        user_state: HgarnUserState,
        visit: Visit,
        ranked: list[int],
        chances: list[float],
        activity: int,
        activity_p: float,
    ) -> Forecast:
        """Turn the network's ranking of place numbers into a forecast."""
        own, shrink = dict(user_state.spots.values()), grid.shrink_at(visit.lat)

        def options() -> Iterator[tuple[int, float]]:
            yield from ((place, p) for place, p in zip(ranked, chances, strict=True) if p >= 0)
            # A user who is far from every location of the model has only their own places left.
            for place, _ in Counter(user_state.window[::-1, PLACE].tolist()).most_common():
                if place in own:
                    yield place, 0

        places: dict[str, tuple[PlainSpot, float]] = {}
        zone = None
        for place, p in options():
            name, lat, lon = spot = own.get(place) or self._spots[place]
            is_new = place not in own and place not in user_state.been
            if name in places or (
                is_new and grid.distance_m(visit.lat, visit.lon, lat, lon, shrink) > REACH_M
            ):
                continue
            if is_new and not places:
                zone = Zone(lat, lon, self._side_m, None)
            places[name] = spot, round_down(p)
            if len(places) == len(ranked):
                break
        prediction = Prediction(
            list(places.values()),
            explore=zone is not None,
            zone=zone,
            activity=Activity(self._vocabulary.activities[activity], round_down(activity_p)),
        )
        own_spots = list(own.values())
        own_rows = {spot[0]: row for row, spot in enumerate(own_spots)}
        audience = _UserInVocabulary(
            own_spots, own_rows, user_state.been, self._location_at, self._is_public
        )
        current = CurrentVisit.of(visit)
        label_of = {visit.place: visit.label}.get  # Only a history has the other places' labels.
        return forecast_record(
            current, "arrived", visit.time, self.name, prediction, audience, len(ranked), label_of
        )


def _allow_for_retraction(user_state: HgarnUserState, step: _Step) -> None:
    """Unlearn a retracted visit before a step, and keep the state if the step is only presumed."""
    if step.replaces:
        before = decode_user_state(user_state.before)
        user_state.state, user_state.window = before.state, before.window
        user_state.been, user_state.spots = before.been, before.spots
    user_state.before = b""
    if step.is_presumed:
        user_state.before = encode_user_state(replace(user_state, answered=[]))


def _is_resend(user_state: HgarnUserState, revision: int, visit: tuple[int, int]) -> bool:
    """Return whether a visit, given by its start time and number, has been seen before.

    The number alone would not tell, since it is used again after a visit is retracted.
    """
    answered = user_state.answered
    if revision != user_state.revision:
        return revision < user_state.revision
    return visit in answered or (len(answered) == KNOWN_VISITS and visit < min(answered))
