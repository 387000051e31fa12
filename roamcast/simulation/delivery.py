"""This module puts events, simulated or real, in the order in which a sender would deliver them."""

from collections.abc import Iterable, Iterator
from typing import get_args

import numpy as np
import polars as pl

from roamcast.models.units import DAY_MS, HOUR_MS
from roamcast.simulation.names import Disorder
from roamcast.traces import table
from roamcast.traces.external_sort import Trace

DISORDERS: tuple[Disorder, ...] = get_args(Disorder)
# A phone is offline between these hours of the day, when there are stays to lose.
MORNING_MS, EVENING_MS = 7 * HOUR_MS, 22 * HOUR_MS
UPLOAD_MS = 3 * HOUR_MS  # The time of day at which the second sender uploads.

# Real traces seldom give their time zone, so the time of day is the sun's at a user's first event.
_SUN_AHEAD_MS = (pl.col("lon").first().over("user") / 360 * DAY_MS).cast(pl.Int64)
_LOCAL_MS = pl.col("time") + _SUN_AHEAD_MS


def delivered(rows: pl.DataFrame, disorder: Disorder, seed: int = 0) -> pl.DataFrame:
    """Return the rows of an event table, unchanged, in their order of delivery.

    With `offline-2h` and `offline-8h` each user is offline for that long each day, and the backlog
    follows their next live event. `newest-first` and `shuffled` are `offline-8h` with the backlog
    in that order. With `two-senders` every other event of a user waits for the night. Whatever is
    still waiting at the end of the table comes last.
    """
    rows = table.in_time_order(rows)
    if disorder == "two-senders":
        return rows[_two_senders(rows)]
    rng, order = np.random.default_rng(seed), np.arange(len(rows))
    held = _offline(rows, (2 if disorder == "offline-2h" else 8) * HOUR_MS, rng)
    live = pl.when(~held).then(pl.int_range(pl.len()))
    follows = rows.select("user", live=live).select(pl.col("live").backward_fill().over("user"))
    if disorder == "newest-first":
        order = -order
    elif disorder == "shuffled":
        order = rng.permutation(order)
    return rows[np.lexsort((order, held.to_numpy(), follows["live"].fill_null(len(rows))))]


def in_delivery_order(
    people: Iterable[pl.DataFrame], disorder: Disorder | None, seed: int
) -> tuple[int, Iterator[pl.DataFrame]]:
    """Merge each person's event table in bounded memory, and return the count and the tables.

    Without a `disorder` they come in time order. With one, an event that was held back follows the
    latest that its sender had delivered before it.
    """
    if disorder is None:
        return len(trace := Trace(people)), iter(trace)
    trace = Trace(
        delivered(rows, disorder, seed + n).with_columns(pl.col("time").cum_max(), dated="time")
        for n, rows in enumerate(people)
    )
    return len(trace), (rows.with_columns(time="dated").drop("dated") for rows in trace)


def _offline(rows: pl.DataFrame, length_ms: int, rng: np.random.Generator) -> pl.Series:
    """Return whether each row falls in the spell that its user spends offline on its day."""
    spell, time_of_day_ms = rows.select(
        spell=pl.struct("user", day=_LOCAL_MS // DAY_MS).rank("dense") - 1,
        time_of_day_ms=_LOCAL_MS % DAY_MS,
    )
    starts_ms = rng.integers(MORNING_MS, EVENING_MS - length_ms, spell.n_unique())
    into_ms = time_of_day_ms.to_numpy() - starts_ms[spell.to_numpy()]
    return pl.Series((into_ms >= 0) & (into_ms < length_ms))


def _two_senders(rows: pl.DataFrame) -> pl.Series:
    """Return the indices of the rows in order of delivery, if every other one waits for night."""
    waits = pl.int_range(pl.len()).over("user") % 2
    sent_ms = pl.col("time") + waits * ((UPLOAD_MS - _LOCAL_MS) % DAY_MS)
    return rows.select(pl.arg_sort_by(sent_ms, waits, pl.int_range(pl.len()))).to_series()
