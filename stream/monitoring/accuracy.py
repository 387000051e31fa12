"""Live accuracy, worked out from forecasts alone: each one says where the user's last move led."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from river import drift, metrics, stats, utils

from roamcast.stream.messages.schema import Forecast
from roamcast.stream.monitoring.trip_accuracy import TripScore

WINDOW_MOVES = 1000
FALLEN_TO = 0.8  # Accuracy has fallen when it is below this share of its mean since the start.
MAX_AWAITED = 200_000  # How many forecasts are remembered until their outcome is known.


class Verdict(NamedTuple):
    """One move beside the last forecast before it.

    The forecast said `decision`, with `expected` as its top place. The move was of the kind `move`,
    and ended at `place` at the time `since`.
    """

    user: str
    model: str
    since: datetime
    decision: str
    expected: str | None
    move: str
    place: str


# A forecast's visit, decision and top place, and the verdict on its visit if that is presumed.
type _Awaited = tuple[int, str, str | None, Verdict | None]
_NONE: _Awaited = -1, "", None, None


class Score:
    """One model's accuracy over the latest moves, of its top `place` and of its `decision`."""

    def __init__(self) -> None:
        self.moves = 0
        self.place: Any = utils.Rolling(metrics.Accuracy, window_size=WINDOW_MOVES)
        self.decision: Any = utils.Rolling(metrics.Accuracy, window_size=WINDOW_MOVES)
        self._detector = drift.ADWIN()
        self._usual = stats.Mean()
        self._has_fallen = False

    @property
    def is_falling(self) -> bool:
        """Whether the top place's accuracy has dropped by more than it does on any weekend."""
        return self._has_fallen and bool(self.place.get() < FALLEN_TO * self._usual.get())

    def update(self, verdict: Verdict) -> None:
        """Count one more move."""
        self.moves += 1
        hit, before = verdict.expected == verdict.place, self._detector.estimation
        self.place.update(True, hit)
        self.decision.update(verdict.move, verdict.decision)
        self._usual.update(hit)
        self._detector.update(hit)
        if self._detector.drift_detected and not self.is_falling:
            self._has_fallen = self._detector.estimation < before


class Scores:
    """Keeps a `Score` for each model whose forecasts it is shown, and one for those `enroute`."""

    def __init__(self) -> None:
        self.enroute = TripScore()
        self.models: defaultdict[str, Score] = defaultdict(Score)
        self._awaited: OrderedDict[int, _Awaited] = OrderedDict()
        self._names: set[str] = set()  # The models of those forecasts.

    def update(self, forecasts: Iterable[Forecast]) -> list[Verdict]:
        """Score each move that the forecasts reveal against the model's last forecast before it.

        The move to a presumed visit is scored only once a later forecast shows that it stood.
        """
        verdicts: list[Verdict] = []
        for f in forecasts:
            visit, decision, top, doubted = self._awaited.pop(key := hash((f.user, f.model)), _NONE)
            if doubted and f.visit == visit:  # It is that visit again, or the one in its stead.
                visit, decision, top = visit - 1, doubted.decision, doubted.expected
            elif doubted and f.visit > visit:
                verdicts.append(doubted)
            doubted = None
            if f.visit == visit + 1:
                verdict = Verdict(f.user, f.model, f.at.since, decision, top, f.at.move, f.at.place)
                if f.at.presumed:
                    doubted = verdict
                else:
                    verdicts.append(verdict)
            self._names.add(f.model)
            top = f.places[0].place if f.places else None
            self._awaited[key] = f.visit, f.decision, top, doubted
            if len(self._awaited) > MAX_AWAITED:
                self._awaited.popitem(last=False)
        for verdict in verdicts:
            self.models[verdict.model].update(verdict)
            self.enroute.end(verdict.user, verdict.place, verdict.since)
        return verdicts

    def forget(self, user: str) -> None:
        """Drop the user's forecasts that await their outcome."""
        self.enroute.forget(user)
        for model in self._names:
            self._awaited.pop(hash((user, model)), None)
