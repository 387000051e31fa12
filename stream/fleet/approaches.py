"""The users who may come to one place, and what their chances add up to."""

import math

import numpy as np

from roamcast.models.errors import BadRequest
from roamcast.models.outlook.inference import CERTAIN
from roamcast.models.tables import Array, Table
from roamcast.stream.fleet.contribution import APPROACH, PACKED_APPROACH

_Z_90 = 1.2816  # The 90th percentile of the standard normal distribution.


class Approaches:
    """Holds an `APPROACH` row for each of a place's `users`, in one table that is quick to sum."""

    __slots__ = "_index", "_table", "users"

    def __init__(self) -> None:
        self.users: list[str] = []
        self._index: dict[str, int] = {}
        self._table = Table(np.empty(0, PACKED_APPROACH))

    @property
    def rows(self) -> Array:
        """The row of each of `users`."""
        return self._table.rows.view(APPROACH)

    def put(self, user: str, approach: bytes) -> None:
        """Add or replace a user's row."""
        if user in self._index:
            self._table.rows[self._index[user]] = approach
        else:
            self._index[user] = self._table.append(approach)
            self.users.append(user)

    def remove(self, user: str) -> None:
        """Remove a user's row, by moving the last one to its place."""
        at, table, last = self._index[user], self._table, self.users[-1]
        table.rows[at], self.users[at], self._index[last] = table.rows[-1], last, at
        table.rows = table.rows[:-1]
        del self.users[-1], self._index[user]


def ranked(
    chances: Array, users: list[str], after: str, limit: int | None
) -> list[tuple[int, str, int]]:
    """Return up to `limit` users who have a chance, as its negative, their id and their index."""
    digits, slash, last_user = after.partition("/")
    if after and not (slash and digits.isdecimal() and len(digits) < 6):
        raise BadRequest("`after` must be the `next` of the page before")
    highest = int(digits) if after else CERTAIN + 1
    # Those below the chance of `after` fill a page by themselves, so no lower one needs sorting.
    lower = chances[chances < highest]
    lowest = max(int(np.partition(lower, -limit)[-limit]) if limit and limit < len(lower) else 0, 1)
    at = ((chances >= lowest) & (chances <= highest)).nonzero()[0]
    ranks = zip(
        (-chances[at]).tolist(), map(users.__getitem__, at.tolist()), at.tolist(), strict=True
    )
    return sorted(rank for rank in ranks if rank[:2] > (-highest, last_user))[:limit]


def count_of(chances: Array) -> tuple[float, int, int]:
    """Return the mean and the 10th and 90th percentiles of how many independent events happen.

    The percentiles are those of the normal distribution, with Cornish and Fisher's term for skew.
    """
    mean, p = int(chances.sum()) / CERTAIN, chances / CERTAIN
    variances = p * (1 - p)
    variance, third_moment = float(variances.sum()), float((variances * (1 - 2 * p)).sum())
    middle = mean + third_moment / max(variance, 1e-9) * (_Z_90**2 - 1) / 6 - 0.5
    low, high = (math.ceil(middle + z * math.sqrt(variance)) for z in (-_Z_90, _Z_90))
    return mean, max(low, 0), min(max(high, 0), len(p))
