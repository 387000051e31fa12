"""A first-order Markov chain over a user's places.

This is the MC Location-Predictor of Amichi et al. (2021).
"""

import numpy as np

from roamcast.models.base import round_down
from roamcast.models.jit import jit
from roamcast.models.tables import Array, top

# With this multiplier, a count and a visit number fit side by side in a float.
_COUNT_UNIT = 2.0**26


@jit
def by_count_then_recency(count: int, last: int) -> float:
    """Return a score that orders by `count`, and breaks ties by the visit number `last`."""
    return count * _COUNT_UNIT + last


@jit
def rank(places: Array, chain: Array, here: int, k: int) -> tuple[Array, Array]:
    """Return the rows of the `k` likeliest next places, and their probabilities.

    The places that have followed `here` come first. The user's other places follow in order of
    their visits, with a probability of 0 unless the chain has no move from `here`. Ties go to the
    most recent.
    """
    scores = np.empty(len(places))
    counts = np.zeros(len(places))
    for i in range(len(places)):
        scores[i] = by_count_then_recency(places[i].visits, places[i].last)
    scores[here] = -np.inf
    total = 0
    for transition in chain:
        if transition.origin == here:
            score = by_count_then_recency(transition.count, transition.last)
            scores[transition.target] = _COUNT_UNIT**2 + score
            counts[transition.target] = transition.count
            total += transition.count
    if not total:
        for i in range(len(places)):
            if i != here:
                counts[i] = places[i].visits
                total += places[i].visits
    best = top(scores, k)
    p = np.empty(len(best))
    for i in range(len(best)):
        p[i] = round_down(counts[best[i]] / total)
    return best, p
