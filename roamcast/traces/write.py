"""This module writes output files, in the format that their extension names.

A file appears under its name only once it is complete.
"""

import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Any, NamedTuple

import polars as pl
from polars.io.plugins import register_io_source

from roamcast.models.errors import RoamcastError

TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".geojson")
_TIME = "%Y-%m-%dT%H:%M:%S%.fZ"


class Layout(NamedTuple):
    """Describes how records in JSON lines become a flat table.

    `schema` gives the types of the records' fields, and `flat` reshapes them into the table's
    columns. `point` gives the latitude and longitude that stand for a row in GeoJSON.
    """

    schema: Mapping[str, Any]
    flat: Callable[[pl.LazyFrame], pl.LazyFrame] = lambda rows: rows
    point: tuple[pl.Expr, pl.Expr] = pl.col("lat"), pl.col("lon")

    def scan(self, lines: bytes | str | None) -> pl.LazyFrame:
        """Return a lazy table of JSON lines, given as bytes or a file name. None gives no rows."""
        schema = self.schema
        return self.flat(
            pl.scan_ndjson(lines, schema=schema) if lines else pl.LazyFrame(schema=schema)
        )


class Files:
    """Opens a command's output files, so that none overwrites an input or another output."""

    def __init__(self, inputs: Sequence[Path] = ()) -> None:
        self._taken = list(inputs)

    def spare(self, path: Path) -> None:
        """Protect `path` from being overwritten by a later output."""
        self._taken.append(path)

    @contextmanager
    def writing(self, path: Path) -> Iterator[IO[bytes]]:
        """Open a temporary file that replaces `path` if the block ends without an error.

        Pipes and devices are written directly. Raises `RoamcastError` if `path` is already an input
        or an output, or cannot be written.
        """
        target = path.resolve()
        direct = path.exists() and not path.is_file()
        if not direct and any(_are_one(target, other) for other in self._taken):
            raise RoamcastError(f"{path} is already an input or an output: choose another name")
        self.spare(path)
        draft = path if direct else target.with_name(f".{secrets.token_hex(4)}.partial")
        try:
            with draft.open("wb") as file:
                if not direct and target.exists():  # A private file must stay private.
                    draft.chmod(target.stat().st_mode)
                yield file
            if not direct:
                draft.replace(target)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RoamcastError(f"cannot write {path}: {error.strerror or error}") from None
        finally:
            if not direct:
                draft.unlink(missing_ok=True)

    @contextmanager
    def table(self, path: Path) -> Iterator[Callable[[pl.DataFrame | pl.LazyFrame], None]]:
        """Open `path`, and yield a function that writes one table to it.

        Raises `RoamcastError` unless the extension is one of `TABLES`.
        """
        if path.suffix.lower() not in TABLES:
            raise RoamcastError(f"{path}: the name must end in one of {', '.join(TABLES)}")
        with self.writing(path) as file:
            yield lambda rows: _write(rows.lazy(), file, path, Layout({}).point)

    @contextmanager
    def lines(self, path: Path, layout: Layout) -> Iterator[IO[bytes]]:
        """Open a file for JSON lines, and convert them if `path` names a table format.

        CSV, TSV, Parquet and GeoJSON are converted by `layout` when the block ends. Extensions of
        formats that cannot be written, such as `.xlsx`, raise `RoamcastError`.
        """
        if path.suffix.lower() in (".xlsx", ".gz", ".zip", ".gpx", ".kml", ".shp", ".gpkg"):
            raise RoamcastError(f"cannot write {path.suffix}: use one of {', '.join(TABLES)}")
        with self.writing(path) as file:
            if path.suffix.lower() not in (".csv", ".tsv", ".parquet", ".geojson"):
                yield file
                return
            with tempfile.NamedTemporaryFile(prefix="roamcast-") as lines:
                yield lines
                lines.flush()
                _write(layout.scan(lines.name if lines.tell() else None), file, path, layout.point)


def streamed(tables: Iterator[pl.DataFrame]) -> pl.LazyFrame:
    """Return tables of one schema as a lazy frame, to be written once, a table at a time."""
    first = next(tables, pl.DataFrame())
    # Polars queues a number of tables, whatever their size, so it is given small ones.
    slices = (rows for whole in chain([first], tables) for rows in whole.iter_slices())
    return register_io_source(lambda *_: slices, schema=first.schema)


def _are_one(path: Path, other: Path) -> bool:
    """Return whether two paths lead to the same file. `path` must already be resolved."""
    return path == other.resolve() or (path.exists() and other.exists() and path.samefile(other))


def _write(rows: pl.LazyFrame, file: IO[bytes], path: Path, point: tuple[pl.Expr, pl.Expr]) -> None:
    match path.suffix.lower():
        case ".parquet":
            rows.sink_parquet(file)
        case ".csv" | ".tsv" as suffix:
            separator = "," if suffix == ".csv" else "\t"
            _inert(_without_lists(rows)).sink_csv(file, separator=separator, datetime_format=_TIME)
        case ".geojson":
            _write_features(rows, file, path, *point)
        case _:
            rows.sink_ndjson(file)


def _write_features(
    rows: pl.LazyFrame, file: IO[bytes], path: Path, lat: pl.Expr, lon: pl.Expr
) -> None:
    """Write the rows as a GeoJSON collection of points, with their columns as properties."""
    if not set(lat.meta.root_names()) <= set(rows.collect_schema()):
        raise RoamcastError(f"{path}: these rows have no position: use a format such as .csv")
    point = pl.struct(type=pl.lit("Point"), coordinates=pl.concat_list(lon, lat))
    features = rows.select(
        type=pl.lit("Feature"),
        geometry=pl.when(lat.is_not_null()).then(point),
        properties=pl.struct(pl.all()),
    )
    file.write(b'{"type":"FeatureCollection","features":[')
    for n, some in enumerate(some for some in features.collect_batches() if len(some)):
        file.write((",\n" if n else "\n").encode())
        file.write(some.write_ndjson()[:-1].replace("\n", ",\n").encode())
    file.write(b"\n]}\n")


def _without_lists(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Replace each list of objects with its JSON text, since CSV has no lists."""
    lists = pl.selectors.list().list.eval(pl.element().struct.json_encode()).list.join(",")
    return rows.with_columns((pl.lit("[") + lists + "]").name.keep())


def _inert(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    return rows.with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1"))
