"""Whether forecasts came true, told from the forecasts alone: each says where the last move led."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from river import drift, metrics, stats, utils

WINDOW = 1000  # moves
FALLEN_TO = 0.8  # of the accuracy since the start
REMEMBERED = 200_000  # forecasts that await their outcome


class Verdict(NamedTuple):
    user: str
    model: str
    since: str  # when the move ended
    decision: str
    expected: str | None  # the top place
    move: str
    place: str


class Score:
    def __init__(self) -> None:
        self.moves = 0
        self.place: Any = utils.Rolling(metrics.Accuracy, window_size=WINDOW)
        self.decision: Any = utils.Rolling(metrics.Accuracy, window_size=WINDOW)
        self._detector = drift.ADWIN()
        self._usual = stats.Mean()
        self._has_fallen = False

    @property
    def is_falling(self) -> bool:
        """Whether the top place's accuracy has dropped, by more than it does on any weekend."""
        return self._has_fallen and bool(self.place.get() < FALLEN_TO * self._usual.get())

    def update(self, verdict: Verdict) -> None:
        self.moves += 1
        hit, before = verdict.expected == verdict.place, self._detector.estimation
        self.place.update(True, hit)
        self.decision.update(verdict.move, verdict.decision)
        self._usual.update(hit)
        self._detector.update(hit)
        if self._detector.drift_detected and not self.is_falling:
            self._has_fallen = self._detector.estimation < before


class _At(msgspec.Struct, gc=False):
    place: str
    since: str = ""
    move: str = ""


class _Forecast(msgspec.Struct, gc=False):
    user: str
    visit: int
    model: str
    at: _At
    decision: str
    places: list[_At]


_decode = msgspec.json.Decoder(_Forecast).decode


class Scores:
    def __init__(self) -> None:
        self.models: defaultdict[str, Score] = defaultdict(Score)
        self._awaited: OrderedDict[int, tuple[int, str, str | None]] = OrderedDict()

    def see(self, forecasts: Iterable[bytes]) -> list[Verdict]:
        """Each move is scored against the same model's last forecast before it."""
        verdicts = []
        for f in map(_decode, forecasts):
            visit, decision, top = self._awaited.pop(key := hash((f.user, f.model)), (-1, "", None))
            if f.visit == visit + 1:
                verdict = Verdict(f.user, f.model, f.at.since, decision, top, f.at.move, f.at.place)
                self.models[f.model].update(verdict)
                verdicts.append(verdict)
            self._awaited[key] = f.visit, f.decision, f.places[0].place if f.places else None
            if len(self._awaited) > REMEMBERED:
                self._awaited.popitem(last=False)
        return verdicts

    def forget(self, user: str) -> None:
        for model in self.models:
            self._awaited.pop(hash((user, model)), None)
