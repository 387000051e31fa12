"""What is done at a place, for visits that do not say."""

import numpy as np
import polars as pl
from scipy.spatial import KDTree

from roamcast.models.errors import RoamcastError
from roamcast.models.geo.localtime import SATURDAY
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS
from roamcast.training.graph import on_sphere

POINT_WITHIN_M = 150
SHORT_STOP_MS = 30 * MINUTE_MS
WORK_MS = 3 * HOUR_MS  # of a stay, between 9 and 17 h on a weekday
NIGHT_AT_MS = 3 * HOUR_MS


def with_activities(visits: pl.DataFrame, points: pl.DataFrame | None) -> pl.DataFrame:
    """A visit's own category; else its place's, the nearest point's, or how its place is used."""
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
    # With no departure, the next visit is all there is to go by.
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
