"""Growing arrays and a hash index, which hold state in a form that compiled code can read."""

from typing import Any, Self

import numpy as np

from roamcast.models.jit import jit, jit_inline

type Array = np.ndarray[Any, Any]
type Row = Any  # One row of a structured array.
_ONE = np.uint64(1)


def distinct(values: Array) -> Array:
    """Return the distinct values in ascending order.

    `np.unique` does the same, but it hashes and is several times as slow on whole numbers.
    """
    values = np.sort(values)
    return np.concatenate((values[:1], values[1:][values[1:] != values[:-1]]))


class Table:
    """An array that grows at its end. Its view `rows` is valid only until it next grows."""

    __slots__ = ("_buffer", "rows")

    def __init__(self, rows: Array) -> None:
        self._buffer = self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def copy(self) -> Self:
        """Return a copy with room for one more row. Bytes are copied far quicker than fields."""
        table = type(self)(
            np.frombuffer(
                bytearray(self.rows.tobytes() + bytes(self.rows.itemsize)), self.rows.dtype
            )
        )
        table.rows = table.rows[:-1]
        return table

    def append(self, row: Any) -> int:
        """Add a row and return its index."""
        n = len(self.rows)
        if n == len(self._buffer):
            self.extend(1)
        self._buffer[n] = row
        self.rows = self._buffer[: n + 1]
        return n

    def extend(self, by: int) -> None:
        """Add `by` rows of zeros at the end."""
        n = len(self.rows) + by
        if n > len(self._buffer):
            self._buffer = np.zeros((n + n // 2 + 7, *self.rows.shape[1:]), self.rows.dtype)
            self._buffer[: n - by] = self.rows
        self.rows = self._buffer[:n]


class Index:
    """A hash table from integer keys to row numbers, which compiled code reads with `find`.

    A look-up is ten times as fast as one in Numba's own dictionary.
    """

    __slots__ = ("_size", "slots")

    def __init__(self) -> None:
        # Each slot holds a key and its row, or -1 if it is empty.
        self.slots = np.full((64, 2), -1)
        self._size = 0

    def add(self, key: int, row: int) -> None:
        """Record the row of a key, and enlarge the table if it is half full."""
        self._size += 1
        if 2 * self._size > len(self.slots):
            self.slots = _doubled(self.slots)
        _put(self.slots, key, row)


@jit_inline
def bucket(key: int, size: int) -> int:
    """Hash a key to a number below `size`, which must be a power of two."""
    return (key * 0x2545F4914F6CDD1D >> 32) & (size - 1)


@jit_inline
def _slot_of(slots: Array, key: int) -> int:
    """Return the slot that holds a key, or else the empty slot where it would go."""
    slot = bucket(key, len(slots))
    while slots[slot, 1] >= 0 and slots[slot, 0] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@jit_inline
def find(slots: Array, key: int) -> int:
    """Return the row that the `slots` of an `Index` hold for a key, or -1 if there is none."""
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


@jit_inline
def argmax(values: Array) -> int:
    """Return the index of the first highest value. NumPy's takes far longer to compile."""
    best = 0
    for i in range(1, len(values)):
        best = i if values[i] > values[best] else best
    return best


@jit_inline
def total(values: Array) -> float:
    """Return the sum of some values. NumPy's takes far longer to compile."""
    found = 0.0
    for i in range(len(values)):
        found += values[i]
    return found


@jit
def top(scores: Array, k: int) -> Array:
    """Return the indices of the `k` highest scores, best first.

    A score of minus infinity is left out. Of two equal scores, the earlier comes first.
    """
    best, best_scores = np.empty(k + 1, np.int64), np.empty(k + 1)
    n = 0
    bar = -np.inf
    for i in range(len(scores)):
        score = scores[i]
        if score > bar:
            at = np.uint64(n)  # An unsigned index needs no check for counting from the end.
            while at and best_scores[at - _ONE] < score:
                best[at], best_scores[at] = best[at - _ONE], best_scores[at - _ONE]
                at -= _ONE
            best[at], best_scores[at] = i, score
            n = min(n + 1, k)
            if n == k:
                bar = best_scores[k - 1]
    return best[:n]
