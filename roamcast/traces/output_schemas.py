"""Forecasts and visits as flat tables."""

from typing import Any

import polars as pl

from roamcast.traces.write import Layout

_WHEN = pl.Datetime("ms", "UTC")
_SPOT: dict[str, Any] = {"place": pl.String, "lat": pl.Float64, "lon": pl.Float64}
_WHO = {"id": pl.String, "user": pl.String, "visit": pl.Int64}
_AT: dict[str, Any] = {**_SPOT, "since": _WHEN, "move": pl.String}
_OBJECTS = ("at", "next", "zone", "leave", "activity")


def _flat_forecasts(rows: pl.LazyFrame) -> pl.LazyFrame:
    rows = rows.select(
        pl.exclude("places", *_OBJECTS[2:]),
        pl.col("places").list.first().alias("next"),
        *_OBJECTS[2:],
        "places",
    )
    return rows.unnest(_OBJECTS, separator="_")


def _answer(coordinate: str) -> pl.Expr:
    place, zone = pl.col(f"next_{coordinate}"), pl.col(f"zone_{coordinate}")
    return pl.coalesce(pl.when(pl.col("decision") == "explore").then(zone), place, zone)


FORECASTS = Layout(
    {
        **_WHO,
        "trigger": pl.String,
        "time": _WHEN,
        "model": pl.String,
        "profile": pl.String,
        "at": pl.Struct(_AT),
        "decision": pl.String,
        "p_explore": pl.Float64,
        "places": pl.List(pl.Struct({**_SPOT, "p": pl.Float64, "new": pl.Boolean})),
        "zone": pl.Struct(
            {"lat": pl.Float64, "lon": pl.Float64, "side_m": pl.Int64, "p": pl.Float64}
        ),
        "leave": pl.Struct(dict.fromkeys(("p10", "p50", "p90"), _WHEN)),
        "activity": pl.Struct({"category": pl.String, "p": pl.Float64}),
    },
    _flat_forecasts,
    (_answer("lat"), _answer("lon")),
)
VISITS = Layout(
    {
        **_WHO,
        "time": _WHEN,
        "profile": pl.String,
        **_AT,
        "utc_offset_min": pl.Int64,
        "category": pl.String,
    }
)
