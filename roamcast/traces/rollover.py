"""This module corrects the dates of a GPS receiver whose count of weeks has overflowed.

From some moment on, such a receiver dates every fix 1,024 weeks early. Sorting would put those
rows before all the others, so the tracker would never see the clock jump back.
"""

from collections.abc import Iterable

import polars as pl

from roamcast.models.tracking.clock import CLOCK_SKEW_MS, ROLLOVER_MS
from roamcast.models.units import DAY_MS
from roamcast.stream import clock

# A longer silence than this divides a user's rows into eras.
ERA_GAP_MS = ROLLOVER_MS // 2
# Once it is moved on, an era must begin at most this long before the next one's start, and at most
# this long after its end.
BEFORE_MS, AFTER_MS = 7 * DAY_MS, 90 * DAY_MS

_START, _END, _ROWS = pl.col("start_ms"), pl.col("end_ms"), pl.col("rows")
_MERGED = _START.min(), _END.max(), _ROWS.sum()


class Rollovers:
    """Finds the eras of a trace that are 1,024 weeks early. `rows` is how many rows they hold."""

    def __init__(self, tables: Iterable[pl.DataFrame], span_ms: int) -> None:
        """Search event tables in any order. They are not read if `span_ms` is too short for one."""
        self._eras = _early(_eras(tables)) if span_ms >= ROLLOVER_MS - AFTER_MS else pl.DataFrame()
        self.rows = int(self._eras["rows"].sum()) if len(self._eras) else 0

    @property
    def note(self) -> str:
        """Return the remark that tells the user of the correction."""
        rows = "1 row was" if self.rows == 1 else f"{self.rows:,} rows were"
        return f"{rows} moved on by 1,024 weeks, to correct a GPS week rollover"

    def corrected(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return an event table that was in time order, with its early rows moved on in place."""
        eras = rows.select("user", "time").join_asof(
            self._eras, left_on="time", right_on="start_ms", by="user", check_sortedness=False
        )
        is_early = (eras["time"] <= eras["end_ms"]).fill_null(False)
        return rows.with_columns(pl.col("^(time|until)$") + is_early.cast(pl.Int64) * ROLLOVER_MS)


def _eras(tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return each user's eras in time order, with the start, the end and the rows of each."""
    # No period is long enough to hold a gap between eras, so its first and last times are enough.
    # That keeps a few rows for each user in memory, however long the trace is.
    time, periods = pl.col("time"), pl.DataFrame()
    for rows in tables:
        more = rows.group_by("user", period=time // ERA_GAP_MS).agg(
            start_ms=time.min(), end_ms=time.max(), rows=pl.len().cast(pl.Int64)
        )
        periods = pl.concat([periods, more], how="diagonal").group_by("user", "period").agg(_MERGED)
    begins = (_START - _END.shift() > ERA_GAP_MS).fill_null(False)
    numbered = periods.sort("user", "period").with_columns(era=begins.cum_sum())
    return numbered.group_by("user", "era").agg(_MERGED).sort("start_ms")


def _early(eras: pl.DataFrame) -> pl.DataFrame:
    """Return the eras that would carry on from their user's next, were they 1,024 weeks later."""
    next_start, next_end = _START.shift(-1).over("user"), _END.shift(-1).over("user")
    return eras.filter(
        (_START + ROLLOVER_MS).is_between(next_start - BEFORE_MS, next_end + AFTER_MS),
        # Otherwise one row that is dated 1,024 weeks late would pull the sound ones after it.
        clock.now_ms() + CLOCK_SKEW_MS >= _END + ROLLOVER_MS,
    )
