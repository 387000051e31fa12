"""This module reads Parquet files, including GeoParquet files of points."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

import orjson
import polars as pl

from roamcast.stream.messages.device_formats import at
from roamcast.traces.columns import tidy
from roamcast.traces.formats.raw import CRS, numbered
from roamcast.traces.hints import Hints
from roamcast.traces.sources import Source, copied

CELLS = 1 << 21  # About this many values, rows times columns, are read at a time.


def read(source: Source, hints: Hints) -> Iterator[pl.DataFrame]:
    """Yield a Parquet file's rows as raw tables, adding a column for each `NAME=VALUE` folder."""
    with ExitStack() as stack:
        path = source.on_disk or copied(source.open(), stack)
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        row, names = 1, scan.collect_schema().names()
        # A partitioned table keeps some columns in the names of its folders.
        pairs = (folder.partition("=") for folder in source.path.parent.parts)
        constants = {name: unquote(value) for name, is_pair, value in pairs if is_pair}
        if not {"lat", "latitude"} & set(map(tidy, names)) and (crs := _crs_of(path)):
            constants[CRS] = crs
        more = [pl.lit(value).alias(name) for name, value in constants.items() if name not in names]
        for rows in scan.collect_batches(chunk_size=CELLS // max(len(names), 1)):
            yield numbered(rows.select(pl.all().ext.storage()).with_columns(more), row)
            row += len(rows)


def _crs_of(path: Path) -> str | None:
    """Return the coordinate system that GeoParquet metadata declares, or None if it is WGS 84.

    A file that declares no system also gives None.
    """
    with suppress(KeyError, orjson.JSONDecodeError):
        geo = orjson.loads(pl.read_parquet_metadata(path)["geo"])
        crs = at(geo, "columns", str(at(geo, "primary_column")), "crs")
        if crs and at(crs, "id", "code") not in (4326, "CRS84"):
            return crs if type(crs) is str else orjson.dumps(crs).decode()
    return None
