"""Will the next move explore or return? Sections 4.1 and 5.3 of the paper.

L. Amichi, A. C. Viana, M. Crovella and A. A. F. Loureiro, "From movement purpose to perceptive
spatial mobility prediction", ACM SIGSPATIAL 2021.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from river import stats

from roamcast.models.units import SECOND_MS

ROUTINER_RATIO, REGULAR_RATIO = 0.2, 0.4


Profile: TypeAlias = Literal["routiner", "regular", "scouter"]
Moments: TypeAlias = tuple[float, float, float]  # The count, the mean and the variance.


def moments_of(variance: stats.Var) -> Moments:
    """Return the three numbers that a running variance consists of."""
    return variance.n, variance.mean.get(), variance.get()


def variance_from(moments: Moments) -> stats.Var:
    """Return a running variance that carries on from these moments."""
    return stats.Var._from_state(*moments, ddof=0)  # river has no public way, hence its pin.


def _copied(variance: stats.Var) -> stats.Var:
    return variance_from(moments_of(variance))


def _new_variance() -> stats.Var:
    return stats.Var(ddof=0)


def is_typical(value: float, variance: stats.Var) -> bool:
    """Whether a value lies within one deviation of the mean, ends included."""
    # Whole numbers often fall exactly on an end, where running sums are a rounding error off.
    return abs(value - variance.mean.get()) <= math.sqrt(variance.get()) * (1 + 1e-12) + 1e-12


@dataclass(slots=True)
class Stmp:
    """Successive Types of Movements Predictor (Algorithm 1): a run of typical length goes on."""

    exploring: bool = True
    run: int = 0
    explore_runs: stats.Var = field(default_factory=_new_variance)
    return_runs: stats.Var = field(default_factory=_new_variance)

    @property
    def finished_runs(self) -> stats.Var:
        """The lengths of earlier runs of the current kind."""
        return self.explore_runs if self.exploring else self.return_runs

    def copy(self) -> "Stmp":
        """Return an independent copy."""
        return Stmp(self.exploring, self.run, _copied(self.explore_runs), _copied(self.return_runs))

    def learn(self, explored: bool) -> None:
        if self.run and explored != self.exploring:
            self.finished_runs.update(self.run)
            self.run = 0
        self.exploring = explored
        self.run += 1

    def will_explore(self) -> bool:
        runs = self.finished_runs
        goes_on = not runs.n or is_typical(self.run, runs)
        return self.exploring == goes_on


@dataclass(slots=True)
class Ieip:
    """Inter Exploration Interval Predictor (Algorithm 2): explorations keep their pace."""

    explored_ms: int = 0
    intervals_s: stats.Var = field(default_factory=_new_variance)

    def copy(self) -> "Ieip":
        """Return an independent copy."""
        return Ieip(self.explored_ms, _copied(self.intervals_s))

    def learn(self, explored: bool, time_ms: int) -> None:
        if explored:
            if self.explored_ms:
                self.intervals_s.update(self.elapsed_s(time_ms))
            self.explored_ms = time_ms

    def will_explore(self, time_ms: int) -> bool:
        return bool(self.intervals_s.n) and is_typical(self.elapsed_s(time_ms), self.intervals_s)

    def elapsed_s(self, time_ms: int) -> float:
        return (time_ms - self.explored_ms) / SECOND_MS


def profile(exploration_ratio: float) -> Profile:
    """The paper's name for someone who explores this often."""
    if exploration_ratio <= ROUTINER_RATIO:
        return "routiner"
    return "regular" if exploration_ratio <= REGULAR_RATIO else "scouter"
