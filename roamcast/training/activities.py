"""This module gives each visit an activity for HGARN, even if the visit has no category."""

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from roamcast.models.errors import RoamcastError
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS
from roamcast.training.graph import on_sphere

POINT_WITHIN_M = 150  # A visit may take the category of a point of interest this near.
SHORT_STOP_MS = 30 * MINUTE_MS  # A stay shorter than this is a "short stop".
# A stay is "working hours" if this much of it lies between 09:00 and 17:00 on a weekday.
WORK_MS = 3 * HOUR_MS
NIGHT_AT_MS = 3 * HOUR_MS  # A stay that includes this local time of day is "night".


def with_activities(visits: pl.DataFrame, points: pl.DataFrame | None) -> pl.DataFrame:
    """Add an `activity` column to the visits, and the `use` column on which it falls back.

    The activity is the visit's own category; else one that its place has had; else that of the
    nearest of the `points` of interest within 150 m; else the way in which its place is most often
    used. Raises RoamcastError if there are `points` but none is that near any visit.
    """
    sources = [pl.col("category"), pl.col("category").drop_nulls().first().over("key")]
    if points is not None:
        tree = KDTree(on_sphere(points))
        _, nearest = tree.query(on_sphere(visits), distance_upper_bound=POINT_WITHIN_M)
        found = points["category"].extend_constant(None, 1).gather(np.asarray(nearest))
        if found.null_count() == len(found):
            raise RoamcastError(
                f"no point of interest is within {POINT_WITHIN_M} m of a visit: "
                "check that their lat and lon are not swapped"
            )
        sources.append(pl.lit(found))
    usual = pl.col("use").mode().min().over("key")
    return visits.with_columns(use=_use()).with_columns(activity=pl.coalesce(*sources, usual))


def _use() -> pl.Expr:
    """Classify each visit by its hours as "night", "working hours", "short stop" or "other"."""
    # If no departure was seen, the start of the next visit is the only sign of when a visit ended.
    end_ms = pl.coalesce("left", pl.col("time").shift(-1).over("user"), "time")
    stay_ms = end_ms - pl.col("time")
    local_ms = pl.col("time") + pl.col("utc_offset_min") * MINUTE_MS
    since_ms = local_ms % DAY_MS
    at_work_ms = (since_ms + stay_ms).clip(upper_bound=17 * HOUR_MS) - since_ms.clip(9 * HOUR_MS)
    weekday = (local_ms // DAY_MS + 3) % 7
    return (
        pl.when((NIGHT_AT_MS - since_ms) % DAY_MS <= stay_ms)
        .then(pl.lit("night"))
        .when((at_work_ms >= WORK_MS) & (weekday < SATURDAY))
        .then(pl.lit("working hours"))
        .when(stay_ms < SHORT_STOP_MS)
        .then(pl.lit("short stop"))
        .otherwise(pl.lit("other"))
    )
