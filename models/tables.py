"""The small tables that state is kept in."""

from typing import Any, TypeAlias

import numpy as np

from roamcast.models.jit import jit, jit_inline

Array: TypeAlias = np.ndarray[Any, Any]
Row: TypeAlias = Any  # one row of a structured array


def distinct(values: Array) -> Array:
    """As `np.unique`, which hashes and is several times as slow on whole numbers."""
    values = np.sort(values)
    return np.concatenate((values[:1], values[1:][values[1:] != values[:-1]]))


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
        self.extend(1)
        self._buffer[n] = row
        return n

    def extend(self, by: int) -> None:
        """Add rows of zeros."""
        n = len(self.rows) + by
        if n > len(self._buffer):
            self._buffer = np.zeros((n + n // 2 + 7, *self.rows.shape[1:]), self.rows.dtype)
            self._buffer[: n - by] = self.rows
        self.rows = self._buffer[:n]


class Index:
    """Rows by key, for compiled loops, which `find` them ten times as fast as in Numba's dict."""

    __slots__ = ("_size", "slots")

    def __init__(self) -> None:
        self.slots = np.full((64, 2), -1)  # a key, and its row
        self._size = 0

    def add(self, key: int, row: int) -> None:
        self._size += 1
        if 2 * self._size > len(self.slots):
            self.slots = _doubled(self.slots)
        _put(self.slots, key, row)


@jit_inline
def bucket(key: int, size: int) -> int:
    """A bucket for a key, among a power of two."""
    return (key * 0x2545F4914F6CDD1D >> 32) & (size - 1)


@jit_inline
def _slot_of(slots: Array, key: int) -> int:
    slot = bucket(key, len(slots))
    while slots[slot, 1] >= 0 and slots[slot, 0] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@jit_inline
def find(slots: Array, key: int) -> int:
    """The row that an `Index` has for a key, or -1."""
    return slots[_slot_of(slots, key), 1]  # type: ignore[no-any-return]


@jit
def _put(slots: Array, key: int, row: int) -> None:
    slot = _slot_of(slots, key)
    slots[slot, 0], slots[slot, 1] = key, row


@jit
def _doubled(slots: Array) -> Array:
    larger = np.full((2 * len(slots), 2), -1)
    for key, row in slots:
        if row >= 0:
            _put(larger, key, row)
    return larger


@jit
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
