"""The small tables that state is kept in, and the compiler for the loops that read them."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Record: TypeAlias = Any  # one row of a structured array
Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile on first use, and keep the machine code on disk for the next process."""
    return cast(Function, numba.njit(cache=True, error_model="numpy")(function))


def inlined(function: Function) -> Function:
    """Compile into each compiled caller: for helpers that cost less than a call would."""
    return cast(Function, numba.njit(cache=True, error_model="numpy", forceinline=True)(function))


class Table:
    """An array that grows at its end. `rows` is valid until the next `append`."""

    __slots__ = ("_buffer", "rows")

    def __init__(self, rows: Array) -> None:
        self._buffer = self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def append(self, row: Any) -> int:
        """Add a row and return its index."""
        n = len(self.rows)
        if n == len(self._buffer):
            self._buffer = np.zeros((n + n // 2 + 8, *self.rows.shape[1:]), self.rows.dtype)
            self._buffer[:n] = self.rows
        self._buffer[n] = row
        self.rows = self._buffer[: n + 1]
        return n


@compiled
def top(scores: Array, k: int) -> Array:
    """Indices of the `k` highest scores above -inf, best first; ties go to the earlier."""
    best = np.empty(k + 1, np.int64)
    n = 0
    bar = -np.inf
    for i in range(len(scores)):
        if scores[i] > bar:
            at = n
            while at and scores[best[at - 1]] < scores[i]:
                best[at] = best[at - 1]
                at -= 1
            best[at] = i
            n = min(n + 1, k)
            if n == k:
                bar = scores[best[k - 1]]
    return best[:n]
