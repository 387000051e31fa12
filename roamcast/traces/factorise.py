"""This module encodes a column as its distinct values and an integer code for each row."""

import numpy as np
import polars as pl

from roamcast.models.jit import jit
from roamcast.models.tables import Array


def factorise(column: pl.Series) -> tuple[pl.Series, Array]:
    """Return a column's distinct values, and each row's index among them.

    Values are compared by their 64-bit hashes. That is three times as fast as Polars' categorical
    type, which would cost more than finding the stays. Among 10,000 distinct values, the chance
    that two share a hash is 3 in a trillion.
    """
    codes, firsts = np.empty((2, len(column)), np.int64)
    table = np.zeros(2 << len(column).bit_length(), np.int32)
    n = _number_distinct(column.hash().to_numpy(), table, codes, firsts)
    return column.gather(firsts[:n]), codes


@jit
def _number_distinct(hashes: Array, table: Array, codes: Array, firsts: Array) -> int:
    """Fill in each row's code and each code's first row, and return the number of codes.

    `table` is an empty hash table. Each slot receives a code plus one, so that 0 means unused.
    """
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
