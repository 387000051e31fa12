"""This module defines the columns of the records that are written as flat tables."""

from typing import Any

import polars as pl
from msgspec import inspect

from roamcast.stream.messages.outlooks import AreaLoad
from roamcast.stream.messages.schema import Correction, Enroute, Forecast, Stay, Visit
from roamcast.traces.write import Layout

_SCALARS = {
    inspect.BoolType: pl.Boolean,
    inspect.IntType: pl.Int64,
    inspect.FloatType: pl.Float64,
    inspect.StrType: pl.String,
    inspect.LiteralType: pl.String,
    inspect.DateTimeType: pl.Datetime("ms", "UTC"),
}


def _dtype(field: inspect.Type) -> Any:
    """Return the Polars type of a record, or of one of its fields."""
    match field:
        case inspect.StructType(fields=fields):
            return pl.Struct({each.encode_name: _dtype(each.type) for each in fields})
        case inspect.ListType(item_type=item):
            return pl.List(_dtype(item))
        case inspect.UnionType(types=(present, inspect.NoneType())):
            return _dtype(present)
    return _SCALARS[type(field)]


def _schema(record: type) -> dict[str, Any]:
    return dict(_dtype(inspect.type_info(record)).to_schema())


def _flat_forecasts(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Give each field of a nested object a column, with the top place as the object `next`."""
    names = [name.replace("places", "next") for name in rows.collect_schema()]
    rows = rows.with_columns(next=pl.col("places").list.first()).select(*names, "places")
    while pl.Struct in rows.collect_schema().dtypes():
        rows = rows.unnest(pl.selectors.struct(), separator="_")
    return rows


def _answer(coordinate: str) -> pl.Expr:
    """Return a coordinate of the point that stands for a forecast on a map."""
    place, zone = pl.col(f"next_{coordinate}"), pl.col(f"zone_{coordinate}")
    return pl.coalesce(pl.when(pl.col("decision") == "explore").then(zone), place, zone)


def _with_trackintel_columns(stays: pl.LazyFrame) -> pl.LazyFrame:
    """Repeat some columns of stays under the names by which the library trackintel reads them."""
    # It needs an end for every stay, and pandas needs all times to have the same number of digits.
    last_known = pl.coalesce("until", "announced", "since")
    return stays.with_columns(
        user_id="user",
        started_at=pl.col("since").dt.truncate("1s"),
        finished_at=last_known.dt.truncate("1s"),
        geom=pl.format("POINT ({} {})", "lon", "lat"),
    )


FORECASTS = Layout(_schema(Forecast), _flat_forecasts, (_answer("lat"), _answer("lon")))
ENROUTE = Layout(_schema(Enroute), _flat_forecasts)
VISITS = Layout(_schema(Visit))
STAYS = Layout(_schema(Stay), _with_trackintel_columns)
AREAS = Layout(_schema(AreaLoad))
CORRECTIONS = Layout(_schema(Correction))
