"""This module checks whether a table with no recognised user column holds several users."""

import numpy as np
import polars as pl

from roamcast.models.geo.grid import M_PER_DEGREE
from roamcast.models.tracking.jumps import SPIKE_M, TOP_SPEED_M_PER_MS
from roamcast.traces import columns

JUMPS = 0.05  # A larger fraction of impossibly fast steps suggests more than one user.


class UserColumnCheck:
    """Looks for a user column among a file's unmatched columns, one table after another."""

    def __init__(self) -> None:
        self._values: dict[str, set[object]] = {}

    def likely_in(self, others: pl.DataFrame) -> list[str]:
        """Return the names of the columns that may identify users, judging by all tables so far.

        Such a column is named like an id, repeats its values, and has had at least two of them.
        """
        for column in filter(_repeats, others):
            if columns.is_like_an_id(column.name):
                seen = self._values.setdefault(column.name, set())
                seen.update(column.drop_nulls().unique().head(2))
        return [name for name, seen in self._values.items() if len(seen) > 1]


def column_that_parts_users(rows: pl.DataFrame, others: pl.DataFrame) -> str | None:
    """Return the name of a column in `others` that seems to separate users, or None.

    This applies only if the event table `rows` jumps about faster than one user could travel. The
    column must remove over nine tenths of the jumps, and average at least three rows per value.
    """
    if (jumps := _jumps(rows)) > max(JUMPS * len(rows), 2):
        for column in filter(_repeats, others):
            if 10 * _jumps(rows.with_columns(user=column)) < jumps and 3 * column.n_unique() <= len(
                rows
            ):
                return column.name
    return None


def _repeats(column: pl.Series) -> bool:
    """Return whether a column has a type that could be an id, and holds some value twice."""
    is_plain = not (column.dtype.is_nested() or column.dtype.is_float() or column.dtype.is_object())
    return is_plain and column.drop_nulls().n_unique() < column.count()


def _jumps(rows: pl.DataFrame) -> int:
    """Count the steps between a user's consecutive events that are too fast to be real."""
    east = pl.col("lon").diff() * (pl.col("lat") * np.pi / 180).cos()
    step_m = (pl.col("lat").diff() ** 2 + east**2).sqrt() * M_PER_DEGREE
    too_far = step_m > SPIKE_M + TOP_SPEED_M_PER_MS * pl.col("time").diff()
    of_one = pl.col("user") == pl.col("user").shift()
    return int(rows.sort("user", "time").select((too_far & of_one).sum()).item())
