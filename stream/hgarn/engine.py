"""HGARN's engine: visits and memories in, forecasts and changed memories out. No I/O.

The worker, `replay` and `evaluate` all score through it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from roamcast.models.base import TOP_PLACES, Activity, Candidate, Prediction, Zone, published
from roamcast.models.crowd.crowd import MIN_VISITORS
from roamcast.models.geo import grid
from roamcast.models.hgarn.folder import Trained
from roamcast.models.hgarn.model import NOTHING, PLACE, UNKNOWN, slot_and_weekday
from roamcast.models.hgarn.scorer import Scorer
from roamcast.models.history.history import History, category_key
from roamcast.models.settings import Settings
from roamcast.state.hgarn import HgarnUserState, Spot
from roamcast.stream.engine.core import Output
from roamcast.stream.messages import encoding
from roamcast.stream.messages.encoding import NumberedArrival

BATCH = 256
KNOWN_VISITS = 16  # more than a leap in time can undo and replace
REACH_M = 100_000  # a place further than this is not offered to someone who has never been there

Histories: TypeAlias = Callable[[Sequence[str]], Mapping[str, History]]


class _Step(NamedTuple):
    key: int
    spot: Spot | None  # None if the history has dropped the place
    category: int
    since_ms: int
    utc_offset_min: int
    arrival: int | None = None  # which to answer, if any


class _Queue(NamedTuple):
    user: int
    memory: HgarnUserState
    steps: list[_Step]


class HgarnEngine:
    name = "hgarn"

    def __init__(
        self,
        trained: Trained,
        settings: Settings,
        batch: int = BATCH,
        min_visitors: int = MIN_VISITORS,
    ) -> None:
        self.id, self._words = trained.id, trained.vocabulary
        self._side_m, self._batch = settings.zone_m, batch
        words = trained.vocabulary
        self._scorer = Scorer(trained.model, torch.tensor(words.visitors) >= min_visitors)
        self.device = self._scorer.device
        self._spots = list(zip(words.locations, words.lats, words.lons, strict=True))
        self._users = dict(zip(words.users[1:], count(1)))
        self._locations = dict(zip(words.keys[1:], count(1)))
        self._activities = dict(zip(map(category_key, words.activities[1:]), count(1)))

    def forecast(
        self,
        arrivals: Sequence[NumberedArrival],
        memories: dict[str, HgarnUserState],
        histories: Histories,
        places: Callable[[NumberedArrival], int] = lambda arrival: TOP_PLACES,
    ) -> list[tuple[NumberedArrival, Prediction]]:
        """In the order given, less those that are resent or for which no `places` are wanted.

        `histories` is asked only about users whose memory is missing, stale or another model's.
        """
        queues = self._queues(arrivals, memories, histories, places)
        answers: dict[int, Prediction] = {}
        # A round takes one step of each user, so a user's visits keep their order.
        for turn in range(max((len(queue.steps) for queue in queues), default=0)):
            queues = [queue for queue in queues if turn < len(queue.steps)]
            for start in range(0, len(queues), self._batch):
                answers.update(
                    self._round(queues[start : start + self._batch], turn, arrivals, places)
                )
        return [(arrivals[i], answers[i]) for i in sorted(answers)]

    def add_to(
        self, output: Output, memories: dict[str, HgarnUserState], histories: Histories
    ) -> None:
        """Forecast for a batch's visits. These follow its other forecasts."""
        answers = self.forecast(output.visits, memories, histories)
        output.forecasts += [encoding.forecast(a.standing, self.name, p) for a, p in answers]
        output.summary.forecasts += len(answers)

    def _queues(
        self,
        arrivals: Sequence[NumberedArrival],
        memories: dict[str, HgarnUserState],
        histories: Histories,
        places: Callable[[NumberedArrival], int],
    ) -> list[_Queue]:
        queues: list[_Queue] = []
        current: dict[str, _Queue] = {}
        rebuilds: list[tuple[NumberedArrival, _Queue]] = []
        for i, arrival in enumerate(arrivals):
            user, number, visit = arrival.user, arrival.number, arrival.visit
            memory = memories.get(user)
            if memory and _is_resend(memory.answered, (visit.since_ms, number)):
                continue
            follows = memory is not None and memory.model == self.id and memory.visits == number - 1
            answered = memory.answered if memory else []
            if memory is None or not follows:
                memory = memories[user] = self._blank()
            if not follows or user not in current:
                current[user] = _Queue(self._users.get(user, UNKNOWN), memory, [])
                queues.append(current[user])
            if not follows and number > 1:
                rebuilds.append((arrival, current[user]))
            memory.answered = [*answered, (visit.since_ms, number)][-KNOWN_VISITS:]
            current[user].steps.append(
                _Step(
                    visit.key,
                    (visit.place, visit.lat, visit.lon),
                    category_key(visit.category),
                    visit.since_ms,
                    visit.utc_offset_min,
                    i if places(arrival) else None,
                )
            )
        known = histories([arrival.user for arrival, _ in rebuilds]) if rebuilds else {}
        for arrival, queue in rebuilds:
            if arrival.user in known:
                self._rebuild(queue, known[arrival.user], arrival.number)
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
        arrivals: Sequence[NumberedArrival],
        places: Callable[[NumberedArrival], int],
    ) -> Iterator[tuple[int, Prediction]]:
        scorer = self._scorer
        for queue in queues:
            self._remember(queue.memory, queue.steps[turn])
        users = scorer.send(torch.tensor([queue.user for queue in queues]))
        window = scorer.send(torch.from_numpy(np.stack([q.memory.window for q in queues]))).long()
        state = scorer.send(torch.from_numpy(np.stack([q.memory.state for q in queues], 1)))
        state = scorer.step(users, window[:, -1], state)

        asked = {j: i for j, q in enumerate(queues) if (i := q.steps[turn].arrival) is not None}
        ranking: Sequence[torch.Tensor] = ()
        if asked:
            k = max(places(arrivals[i]) for i in asked.values())
            ranking = scorer.rank(state[:, list(asked)], window[list(asked)], k)
        state, *ranking = scorer.fetch(state, *ranking)
        for queue, after in zip(queues, state.numpy().swapaxes(0, 1), strict=True):
            queue.memory.state = after.copy()
        for (j, i), *answer in zip(
            asked.items(), *(part.tolist() for part in ranking), strict=True
        ):
            yield i, self._prediction(queues[j].memory, arrivals[i], *answer)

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

    def _prediction(
        self,
        memory: HgarnUserState,
        arrival: NumberedArrival,
        ranked: list[int],
        chances: list[float],
        activity: int,
        activity_p: float,
    ) -> Prediction:
        own, n = dict(memory.spots.values()), len(self._spots)
        here = arrival.visit.lat, arrival.visit.lon
        shrink = grid.shrink_at(here[0])

        def options() -> Iterator[tuple[int, float]]:
            yield from ((place, p) for place, p in zip(ranked, chances, strict=True) if p >= 0)
            # Far from all that the model knows, only the user's own places are left.
            for place, _ in Counter(memory.window[::-1, PLACE].tolist()).most_common():
                if place in own:
                    yield place, 0

        places: dict[str, Candidate] = {}
        for place, p in options():
            name, lat, lon = own.get(place) or self._spots[place]
            new = place < n and place not in memory.been
            if name in places or (new and grid.distance_m(*here, lat, lon, shrink) > REACH_M):
                continue
            places[name] = {"place": name, "lat": lat, "lon": lon, "p": published(p), "new": new}
            if len(places) == len(ranked):
                break
        best = list(places.values())
        zone: Zone | None = None
        if best[0]["new"]:
            zone = {"lat": best[0]["lat"], "lon": best[0]["lon"], "side_m": self._side_m, "p": None}
        next_activity: Activity = {
            "category": self._words.activities[activity],
            "p": published(activity_p),
        }
        return Prediction(zone is not None, best, zone, activity=next_activity)


def _is_resend(answered: list[tuple[int, int]], visit: tuple[int, int]) -> bool:
    """A number alone would not tell: it is used again after a leap in time is undone."""
    return visit in answered or (len(answered) == KNOWN_VISITS and visit < min(answered))
