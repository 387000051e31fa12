"""The distinct values of a column, and which of them each row has."""

import numpy as np
import polars as pl

from roamcast.models.jit import jit
from roamcast.models.tables import Array


def factorise(column: pl.Series) -> tuple[pl.Series, Array]:
    """The distinct values, and each row's index among them.

    Going by 64-bit hashes is three times as fast as Polars' own categories, which would cost more
    than finding the stays. Among 10,000 names, the odds of a clash are 3 in a trillion.
    """
    codes, firsts = np.empty((2, len(column)), np.int64)
    table = np.zeros(2 << len(column).bit_length(), np.int32)
    n = _number_distinct(column.hash().to_numpy(), table, codes, firsts)
    return column.gather(firsts[:n]), codes


@jit
def _number_distinct(hashes: Array, table: Array, codes: Array, firsts: Array) -> int:
    """Fill in each row's code and each code's first row. `table` holds codes, plus one."""
    n = 0
    for i, value in enumerate(hashes):
        at = np.int64(value) & (len(table) - 1)
        while table[at] and hashes[firsts[table[at] - 1]] != value:
            at = (at + 1) & (len(table) - 1)
        if not table[at]:
            firsts[n] = i
            n += 1
            table[at] = n
        codes[i] = table[at] - 1
    return n
