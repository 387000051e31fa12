"""Tables for research, which all follow from a table of stays: trips, places and users."""

import polars as pl

from roamcast.models.geo import grid
from roamcast.models.history.purpose import profile

_WHERE = "place", "label", "lat", "lon"


def trips(stays: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each move from one of a user's stays to their next, in order of arrival."""
    moves = stays.select(
        "user",
        *(pl.col(name).shift().over("user").alias(f"from_{name}") for name in _WHERE),
        *(pl.col(name).alias(f"to_{name}") for name in _WHERE),
        left=pl.col("until").shift().over("user"),
        arrived="since",
        move="move",
    ).filter(~pl.col("user").is_first_distinct())
    ends = (pl.col(name) for name in ("from_lat", "from_lon", "to_lat", "to_lon"))
    return moves.with_columns(
        duration_s=(pl.col("arrived") - pl.col("left")).dt.total_seconds(),
        distance_m=_distance_m(*ends).round(),
    )


def places(stays: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each place of each user, with their most visited first."""
    length_s = (pl.col("until") - pl.col("since")).dt.total_seconds()
    return (
        stays.drop_nulls("place")
        .group_by("user", "place", maintain_order=True)
        .agg(
            pl.col("label", "lat", "lon").last(),
            visits=pl.len().cast(pl.Int64),
            stayed_s=pl.when(length_s.count() > 0).then(length_s.sum()),
            first=pl.col("since").first(),
            last=pl.col("since").last(),
        )
        .sort("user", "visits", descending=[False, True], maintain_order=True)
    )


def users(stays: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each user, with the usual measures of their mobility."""
    lat, lon = pl.col("lat").radians(), pl.col("lon").radians()
    # The centre of mass is found in space, so that it is right across the antimeridian too.
    x, y, z = (lat.cos() * lon.cos()).mean(), (lat.cos() * lon.sin()).mean(), lat.sin().mean()
    centre = pl.arctan2(z, (x**2 + y**2).sqrt()).degrees(), pl.arctan2(y, x).degrees()
    from_centre_m = _distance_m(pl.col("lat"), pl.col("lon"), *centre)
    measures = stays.group_by("user").agg(
        visits=pl.len().cast(pl.Int64),
        places=pl.col("place").drop_nulls().n_unique().cast(pl.Int64),
        exploration_ratio=(pl.col("move") == "explore").mean(),
        radius_of_gyration_m=(from_centre_m**2).mean().sqrt().round(),
        entropy_bits=pl.col("place").drop_nulls().unique_counts().entropy(2).abs().round(4),
        first=pl.col("since").first(),
        last=pl.col("since").last(),
    )
    profiles = pl.Series("profile", map(profile, measures["exploration_ratio"]), pl.String)
    return measures.insert_column(4, profiles).sort("user")


def _distance_m(lat: pl.Expr, lon: pl.Expr, to_lat: pl.Expr, to_lon: pl.Expr) -> pl.Expr:
    """Return the distance along a great circle, by the haversine formula."""
    north, east = ((to_lat - lat).radians() / 2).sin(), ((to_lon - lon).radians() / 2).sin()
    haversine = north**2 + lat.radians().cos() * to_lat.radians().cos() * east**2
    return 2 * haversine.clip(upper_bound=1).sqrt().arcsin().degrees() * grid.M_PER_DEGREE
