"""HGARN's engine: visits and user states go in, and forecasts and changed user states come out.

It does no I/O. The HGARN worker, `serve`, `replay` and `evaluate` all forecast through it. It is
a `BatchModel`, since the network is only fast when it scores many users at once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from roamcast.models.base import TOP_PLACES, Activity, Place, Prediction, Zone, round_down
from roamcast.models.crowd.crowd import MIN_VISITORS
from roamcast.models.geo import grid
from roamcast.models.hgarn.folder import Trained
from roamcast.models.hgarn.model import NOTHING, PLACE, UNKNOWN, slot_and_weekday
from roamcast.models.hgarn.scorer import Scorer
from roamcast.models.history.history import History, PlainSpot, category_key, place_key
from roamcast.models.settings import Settings
from roamcast.state.hgarn import HgarnUserState
from roamcast.stream.engine.core import HistoryLookup
from roamcast.stream.engine.records import CurrentVisit, forecast_record
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.schema import Forecast, Visit

BATCH = 256
KNOWN_VISITS = 16  # Resends are recognised among this many, more than a leap in time can undo.
REACH_M = 100_000  # A place further than this is not offered to someone who has never been there.


class _Step(NamedTuple):
    """One visit for the network to read."""

    key: int
    spot: PlainSpot | None  # None if the history has dropped the place.
    category: int
    since_ms: int
    utc_offset_min: int
    answer_for: int | None = None  # The visit's index in the batch, if it is to get a forecast.


class _Queue(NamedTuple):
    """The steps that one user has to take, with their row among the user embeddings."""

    user: int
    memory: HgarnUserState
    steps: list[_Step]


class _UserInVocabulary(NamedTuple):
    """An `Audience` that goes by the training data, since HGARN's worker holds no crowd."""

    own: set[PlainSpot]
    been: set[int]
    locations: Mapping[PlainSpot, int]
    is_public: Sequence[bool]

    def place(self, spot: PlainSpot, p: float) -> Place | None:
        if spot in self.own or (location := self.locations[spot]) in self.been:
            return Place(*spot, p, False)
        return Place(*spot, p, True) if self.is_public[location] else None

    def zone(self, zone: Zone) -> Zone:
        return zone  # HGARN centres it on the first place that it lists.


class HgarnEngine:
    """Forecasts with one trained model, for up to `batch` users in each pass of the network."""

    name = "hgarn"

    def __init__(
        self,
        trained: Trained,
        settings: Settings,
        batch: int = BATCH,
        min_visitors: int = MIN_VISITORS,
    ) -> None:
        words = trained.vocabulary
        self.id, self._words = trained.id, words
        self._side_m, self._batch = settings.zone_m, batch
        self._is_public = [visitors >= min_visitors for visitors in words.visitors]
        self._scorer = Scorer(trained.model, torch.tensor(self._is_public))
        self.device = self._scorer.device
        self._spots = list(zip(words.locations, words.lats, words.lons, strict=True))
        self._location_at = dict(zip(self._spots, count()))
        self._users = dict(zip(words.users[1:], count(1)))
        self._locations = dict(zip(words.keys[1:], count(1)))
        self._activities = dict(zip(map(category_key, words.activities[1:]), count(1)))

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
        # A round takes one step of each user, so a user's visits keep their order.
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
        """Sort the visits into a queue for each user, which begins with any that they missed."""
        queues: list[_Queue] = []
        current: dict[str, _Queue] = {}
        rebuilds: list[tuple[Visit, _Queue]] = []
        for i, visit in enumerate(visits):
            user, number, since_ms = visit.user, visit.visit, to_epoch_ms(visit.since)
            memory = user_states.get(user)
            if memory and _is_resend(memory.answered, (since_ms, number)):
                continue
            follows = memory is not None and memory.model == self.id and memory.visits == number - 1
            answered = memory.answered if memory else []
            if memory is None or not follows:
                memory = user_states[user] = self._blank()
            if not follows or user not in current:
                current[user] = _Queue(self._users.get(user, UNKNOWN), memory, [])
                queues.append(current[user])
            if not follows and number > 1:
                rebuilds.append((visit, current[user]))
            memory.answered = [*answered, (since_ms, number)][-KNOWN_VISITS:]
            spot = visit.place, visit.lat, visit.lon
            current[user].steps.append(
                _Step(
                    place_key(*spot),
                    spot,
                    category_key(visit.category),
                    since_ms,
                    visit.utc_offset_min,
                    i if n_places(visit) else None,
                )
            )
        known = histories([visit.user for visit, _ in rebuilds]) if rebuilds else {}
        for visit, queue in rebuilds:
            if visit.user in known:
                self._rebuild(queue, known[visit.user], visit.visit)
        return queues

    def _blank(self) -> HgarnUserState:
        config = self._scorer.config
        window = np.zeros((config.window, 4), np.int32)
        window[:, PLACE] = NOTHING
        return HgarnUserState(self.id, np.zeros((4, config.hidden), np.float32), window)

    def _rebuild(self, queue: _Queue, history: History, number: int) -> None:
        """Put first in the queue the visits before `number`. The history may be well past it."""
        visits = history.visits.rows
        before = max(len(visits) - max(history.n_visits - number + 1, 0), 0)
        fields = ["key", "place", "category", "since_ms", "utc_offset_min"]
        queue.steps[:0] = [
            _Step(key, history.spots[row] if row >= 0 else None, category, since_ms, offset_min)
            for key, row, category, since_ms, offset_min in visits[fields][:before].tolist()
        ]
        later = visits[before:]
        keys = np.setdiff1d(history.places.rows["key"], later["key"][later["explored"]]).tolist()
        queue.memory.been.update(self._locations[key] for key in keys if key in self._locations)

    def _round(
        self,
        queues: list[_Queue],
        turn: int,
        visits: Sequence[Visit],
        n_places: Callable[[Visit], int],
    ) -> Iterator[tuple[int, Forecast]]:
        """Take step number `turn` of each queue in one pass, and yield the forecasts wanted."""
        scorer = self._scorer
        for queue in queues:
            self._remember(queue.memory, queue.steps[turn])
        users = scorer.send(torch.tensor([queue.user for queue in queues]))
        window = scorer.send(torch.from_numpy(np.stack([q.memory.window for q in queues]))).long()
        state = scorer.send(torch.from_numpy(np.stack([q.memory.state for q in queues], 1)))
        state = scorer.step(users, window[:, -1], state)

        asked = {j: i for j, q in enumerate(queues) if (i := q.steps[turn].answer_for) is not None}
        ranking: Sequence[torch.Tensor] = ()
        if asked:
            k = max(n_places(visits[i]) for i in asked.values())
            ranking = scorer.rank(state[:, list(asked)], window[list(asked)], k)
        state, *ranking = scorer.fetch(state, *ranking)
        for queue, after in zip(queues, state.numpy().swapaxes(0, 1), strict=True):
            queue.memory.state = after.copy()
        for (j, i), *answer in zip(
            asked.items(), *(part.tolist() for part in ranking), strict=True
        ):
            yield i, self._record(queues[j].memory, visits[i], *answer)

    def _remember(self, memory: HgarnUserState, step: _Step) -> None:
        window, location = memory.window, self._locations.get(step.key, UNKNOWN)
        window[:-1] = window[1:]
        if location:
            memory.been.add(location)
        if step.spot and step.key not in memory.spots:
            taken = set(window[:-1, PLACE].tolist())
            place = location or next(n for n in count(len(self._spots)) if n not in taken)
            memory.spots = {key: s for key, s in memory.spots.items() if s[0] in taken}
            memory.spots[step.key] = place, step.spot
        place = memory.spots[step.key][0] if step.key in memory.spots else location
        activity = self._activities.get(step.category) or self._words.activity_of[location]
        when = slot_and_weekday(step.since_ms, step.utc_offset_min, self._scorer.config)
        window[-1] = place, activity, *when

    def _record(
        self,
        memory: HgarnUserState,
        visit: Visit,
        ranked: list[int],
        chances: list[float],
        activity: int,
        activity_p: float,
    ) -> Forecast:
        """Turn the network's ranking of place numbers into a forecast."""
        own, shrink = dict(memory.spots.values()), grid.shrink_at(visit.lat)

        def options() -> Iterator[tuple[int, float]]:
            yield from ((place, p) for place, p in zip(ranked, chances, strict=True) if p >= 0)
            # Far from all that the model knows, only the user's own places are left.
            for place, _ in Counter(memory.window[::-1, PLACE].tolist()).most_common():
                if place in own:
                    yield place, 0

        places: dict[str, tuple[PlainSpot, float]] = {}
        zone = None
        for place, p in options():
            name, lat, lon = spot = own.get(place) or self._spots[place]
            is_new = place not in own and place not in memory.been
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
            activity=Activity(self._words.activities[activity], round_down(activity_p)),
        )
        audience = _UserInVocabulary(
            set(own.values()), memory.been, self._location_at, self._is_public
        )
        current = CurrentVisit.of(visit)
        return forecast_record(
            current, "arrived", visit.time, self.name, prediction, audience, len(ranked)
        )


def _is_resend(answered: list[tuple[int, int]], visit: tuple[int, int]) -> bool:
    """A number alone would not tell: it is used again after a leap in time is undone."""
    return visit in answered or (len(answered) == KNOWN_VISITS and visit < min(answered))
