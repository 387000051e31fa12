"""Counts of a user's moves between each pair of their places, which form a Markov chain."""

import numpy as np

from roamcast.models.jit import jit
from roamcast.models.tables import Array

# The user has moved `count` times from the place in row `origin` to the place in row `target`.
# `last` is the number of the visit that the latest of those moves led to.
TRANSITION = np.dtype([("origin", "u2"), ("target", "u2"), ("count", "u4"), ("last", "u4")])


@jit
def recount(chain: Array, origin: int, target: int, visit: int) -> bool:
    """Count one more move from `origin` to `target`, which led to the visit numbered `visit`.

    Return False, and change nothing, if the chain does not have that transition yet.
    """
    for transition in chain:
        if transition.origin == origin and transition.target == target:
            transition.count += 1
            transition.last = visit
            return True
    return False


def merged(chain: Array, row: int, into: int) -> Array:
    """Return a chain in which the moves from and to one place count for another."""
    totals: dict[tuple[int, int], tuple[int, int]] = {}
    for origin, target, count, last in chain.tolist():
        ends = (into if origin == row else origin), (into if target == row else target)
        earlier, latest = totals.get(ends, (0, 0))
        totals[ends] = earlier + count, max(latest, last)
    return np.array([(*ends, *total) for ends, total in totals.items()], TRANSITION)
