"""How often a user has moved from each of their places to each other."""

import numpy as np

from roamcast.models.jit import jit
from roamcast.models.tables import Array

# `last` is the number of the latest visit that made the transition.
TRANSITION = np.dtype([("origin", "u2"), ("target", "u2"), ("count", "u4"), ("last", "u4")])


@jit
def recount(chain: Array, origin: int, target: int, visit: int) -> bool:
    """Count a transition again, if the chain has it."""
    for transition in chain:
        if transition.origin == origin and transition.target == target:
            transition.count += 1
            transition.last = visit
            return True
    return False
