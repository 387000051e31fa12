"""This module converts between pandas and Polars without PyArrow, which Polars would need."""

from typing import Any

import polars as pl


def from_pandas(frame: Any) -> pl.DataFrame:
    """Convert a pandas or GeoPandas frame to Polars.

    An index that has a name or holds times becomes a column, because MovingPandas keeps its times
    there. An unnamed one is called `time`. The index is dropped if a column already has its name.
    """
    if any(frame.index.names) or frame.index.dtype.kind == "M":
        names = [name or "time" for name in frame.index.names]
        frame = frame.reset_index(names=names, drop=not set(names).isdisjoint(frame.columns))
    return pl.DataFrame([_column(str(name), values) for name, values in frame.items()])


def to_pandas(rows: pl.DataFrame) -> Any:
    """Convert a Polars table to pandas, with its datetime columns in UTC."""
    import pandas as pd

    columns = {c.name: c.to_list() if c.dtype.is_nested() else c.to_numpy() for c in rows}
    frame = pd.DataFrame(columns)
    for name in rows.select(pl.selectors.datetime()).columns:
        frame[name] = frame[name].dt.tz_localize("UTC")
    return frame


def _column(name: str, values: Any) -> pl.Series:
    """Convert one pandas column. Geometries become WKB, in WGS 84 if their system is known."""
    if values.dtype.name == "geometry":
        points = values.to_crs(4326) if values.crs else values
        return pl.Series(name, points.to_wkb().tolist(), pl.Binary)
    if zone := getattr(values.dtype, "tz", None):
        utc = pl.Series(name, values.dt.tz_convert(None).to_numpy("M8[us]"))
        if key := getattr(zone, "key", None) or (str(zone) == "UTC" and "UTC"):
            return utc.dt.replace_time_zone("UTC").dt.convert_time_zone(key)
    elif values.dtype.kind == "M":
        return pl.Series(name, values.to_numpy("M8[us]"))
    elif (numbers := values.to_numpy()).dtype.kind in "iufb" and not values.hasnans:
        return pl.Series(name, numbers)
    elif values.dtype.kind == "f":
        return pl.Series(name, values.to_numpy(float, na_value=float("nan")))
    # Anything else becomes text, which also keeps a UTC offset that Polars has no time zone for.
    codes, distinct = values.factorize()
    texts = pl.Series(name, [*map(str, distinct), None], pl.String)
    return texts.gather(codes)
