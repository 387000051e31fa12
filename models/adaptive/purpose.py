"""The logistic regression that gives `p_explore`.

It corrects the networks' odds of an exploration with two statistics of Amichi et al. (2021).
"""

import math

from roamcast.models.adaptive.network import sigmoid
from roamcast.models.history.history import History
from roamcast.models.history.purpose import Spread
from roamcast.models.jit import jit_inline
from roamcast.models.tables import Array

RATE = 0.001
# The regression's inputs, in the order of its weights. The names are stored with the weights.
INPUTS = (
    "constant",
    "networks",  # The networks' log-odds that the user explores.
    "explore_run",  # How unusually long they have explored.
    "return_run",  # How unusually long they have returned.
    "interval",  # How overdue their next exploration is.
    "odd_interval",  # How unusual that wait is, whether short or long.
)
type Rhythm = tuple[float, float, float, float]  # The last four inputs.


def rhythm_of(history: History, time_ms: int) -> Rhythm:
    """Return the inputs that come from a user's history, for a move at this time."""
    stmp, ieip = history.stmp, history.ieip
    run = _deviations(stmp.run, stmp.finished_runs)
    interval = _deviations(ieip.elapsed_s(time_ms), ieip.intervals_s)
    return run * stmp.exploring, run * (not stmp.exploring), interval, abs(interval)


def _deviations(value: float, spread: Spread) -> float:
    """Return how many deviations a value is from the mean, squashed to between -1 and 1."""
    return math.tanh((value - spread.mean) / (math.sqrt(spread.variance) + 1))


@jit_inline
def p_explore(weights: Array, log_odds: float, rhythm: Rhythm) -> float:
    """Return the probability that the user explores."""
    total = 0.0
    for i, value in enumerate((1.0, log_odds, *rhythm)):
        total += weights[i] * value
    return sigmoid(total)


@jit_inline
def train_step(weights: Array, log_odds: float, rhythm: Rhythm, explored: bool) -> None:
    """Take one step of gradient descent, which changes `weights` in place."""
    error = p_explore(weights, log_odds, rhythm) - explored
    for i, value in enumerate((1.0, log_odds, *rhythm)):
        weights[i] -= RATE * error * value
