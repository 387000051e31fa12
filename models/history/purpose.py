"""Two predictors of a move's purpose, that is, of whether it will explore or return.

They and the user profiles come from sections 4.1 and 5.3 of L. Amichi, A. C. Viana, M. Crovella
and A. A. F. Loureiro, "From movement purpose to perceptive spatial mobility prediction",
ACM SIGSPATIAL 2021.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from river import stats

from roamcast.models.units import SECOND_MS

# The highest exploration ratios of a routiner and a regular.
ROUTINER_RATIO, REGULAR_RATIO = 0.2, 0.4


Profile = Literal["routiner", "regular", "scouter"]


class Spread(NamedTuple):
    """Holds the count, the mean and the population variance of some values."""

    n: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, value: float) -> Spread:
        """Return the spread of these values and one more."""
        running, deviation = stats.Var(ddof=0), math.sqrt(self.variance)
        # river cannot be given a state, but two weighted values have the same mean and variance.
        if self.n:
            running.update(self.mean - deviation, self.n / 2)
            running.update(self.mean + deviation, self.n / 2)
        running.update(value)
        return Spread(running.n, running.mean.get(), running.get())

    def is_typical(self, value: float) -> bool:
        """Tell whether a value lies within one standard deviation of the mean, ends included."""
        # Whole numbers often fall exactly on an end, where running sums are a rounding error off.
        return abs(value - self.mean) <= math.sqrt(self.variance) * (1 + 1e-12) + 1e-12


_NO_VALUES = Spread()


@dataclass(slots=True)
class Stmp:
    """The Successive Types of Movements Predictor, Algorithm 1 of Amichi et al. (2021).

    A run is a series of moves of one kind, either explorations or returns. The predictor expects
    the current run to go on while its length is typical of earlier runs of that kind.
    """

    exploring: bool = True  # Whether the current run is one of explorations.
    run: int = 0  # The length of the current run.
    explore_runs: Spread = _NO_VALUES
    return_runs: Spread = _NO_VALUES

    @property
    def finished_runs(self) -> Spread:
        """The mean and variance of the lengths of earlier runs of the current kind."""
        return self.explore_runs if self.exploring else self.return_runs

    def copy(self) -> Stmp:
        """Return an independent copy."""
        return Stmp(self.exploring, self.run, self.explore_runs, self.return_runs)

    def learn(self, explored: bool) -> None:
        """Extend the current run by one move, or finish it and begin one of the other kind."""
        if self.run and explored != self.exploring:
            if explored:
                self.return_runs = self.return_runs.including(self.run)
            else:
                self.explore_runs = self.explore_runs.including(self.run)
            self.run = 0
        self.exploring = explored
        self.run += 1

    def will_explore(self) -> bool:
        """Tell whether the next move should explore. A first run of its kind always goes on."""
        runs = self.finished_runs
        goes_on = not runs.n or runs.is_typical(self.run)
        return self.exploring == goes_on


@dataclass(slots=True)
class Ieip:
    """The Inter Exploration Interval Predictor, Algorithm 2 of Amichi et al. (2021).

    It expects an exploration when the time since the last one is typical of earlier intervals.
    """

    explored_ms: int = 0  # When the latest exploration began, or 0 before the first.
    intervals_s: Spread = _NO_VALUES

    def copy(self) -> Ieip:
        """Return an independent copy."""
        return Ieip(self.explored_ms, self.intervals_s)

    def learn(self, explored: bool, time_ms: int) -> None:
        """Record the interval since the last exploration, if the move at `time_ms` is another."""
        if explored:
            if self.explored_ms:
                self.intervals_s = self.intervals_s.including(self.elapsed_s(time_ms))
            self.explored_ms = time_ms

    def will_explore(self, time_ms: int) -> bool:
        """Tell whether a move at `time_ms` should explore. With no interval yet, it should not."""
        return bool(self.intervals_s.n) and self.intervals_s.is_typical(self.elapsed_s(time_ms))

    def elapsed_s(self, time_ms: int) -> float:
        """Return the seconds from the latest exploration to `time_ms`."""
        return (time_ms - self.explored_ms) / SECOND_MS


def profile(exploration_ratio: float) -> Profile:
    """Return the name that Amichi et al. (2021) give to a user who explores this often."""
    if exploration_ratio <= ROUTINER_RATIO:
        return "routiner"
    return "regular" if exploration_ratio <= REGULAR_RATIO else "scouter"
