"""This module records which input rows were not used, why, and where they are in their files."""

from collections import Counter
from collections.abc import Callable, Sequence

import polars as pl

from roamcast.traces import table
from roamcast.traces.formats.raw import CRS, DETAIL, LINE, REASON, TEXT
from roamcast.traces.table import ORIGIN

LINE_BITS = 40  # The low bits of a row's `ORIGIN` hold its line, and the rest its file's number.
SHOWN = 3  # How many examples are shown, of rejected rows or of skipped files.
# These are the columns of a table of rejected rows.
REJECTED = {"file": pl.String, "line": pl.Int64, "reason": pl.String}
REJECTED |= {"detail": pl.String, "row": pl.String}


def origins(file: int) -> pl.Expr:
    """Return an expression that packs a file's number and each row's line into `ORIGIN`."""
    return (pl.col(LINE).cast(pl.Int64) + (file << LINE_BITS)).alias(ORIGIN)


class RejectionLog:
    """Collects the rows that could not be read, and the events that the engine rejected.

    `unread` counts the unreadable rows by reason. `examples` describes a few rejections of either
    kind. `left_out` counts, by a description, the rows that are sound but are not events. The keys
    of `notes` are remarks for the user, such as assumptions made about a file.
    """

    def __init__(self, write: Callable[[pl.DataFrame], object] | None = None) -> None:
        """Call `write`, if given, with all rejected rows, in tables with the `REJECTED` columns."""
        self.unread: Counter[str] = Counter()
        self.left_out: Counter[str] = Counter()
        self.examples: list[str] = []
        self.notes: dict[str, None] = {}
        self._write = write
        self._files: list[tuple[str, str]] = []
        self._reasons_shown: set[str] = set()

    def note(self, text: str) -> None:
        """Add a remark for the user, unless the same one is already there."""
        self.notes[text] = None

    def left_out_notes(self) -> list[str]:
        """Return a remark for each kind of row that was left out."""
        return [f"left out {what}: {n:,}" for what, n in self.left_out.items() if n]

    def add_file(self, name: str, unit: str) -> int:
        """Register a file and return its number. `unit` is "line", "row" or "item"."""
        self._files.append((name.encode(errors="replace").decode(), unit))
        return len(self._files) - 1

    def screen(
        self, raw: pl.DataFrame, given: pl.DataFrame, rows: pl.DataFrame, time_hint: str
    ) -> pl.DataFrame:
        """Return the usable rows of the event table `rows`, with their `ORIGIN`, and log the rest.

        `raw` holds the same rows as they were read, and `given` holds their fields before parsing.
        Both serve to describe what is wrong, and `time_hint` follows a time that cannot be used.
        Blank rows are dropped without being logged.
        """
        faults, rows = table.faults(rows), rows.with_columns(raw[ORIGIN])
        bad = faults.is_not_null()
        if REASON in raw:
            bad |= raw[REASON].is_not_null()
        if not bad.any():
            return rows
        raw, given, field = raw.filter(bad), given.filter(bad), faults.filter(bad).cast(pl.String)
        values = (
            pl.when(field == name).then(pl.col(name).cast(pl.String)) for name in given.columns
        )
        value = given.select(pl.coalesce(values).fill_null("").str.head(60)).to_series()
        is_time = field.is_in(table.TIMES)
        hint = pl.when(is_time).then(pl.lit(f" ({time_hint})")).otherwise(pl.lit(""))
        detail = pl.when(value == "").then(pl.lit("it has no " + field))
        own = raw.select(pl.exclude(ORIGIN, CRS, LINE, REASON, DETAIL, TEXT).exclude(pl.Binary))
        found = raw.select(
            ORIGIN,
            reason=_or(
                raw,
                REASON,
                pl.when(is_time).then(pl.lit("bad_time")).otherwise(pl.lit("bad_field")),
            ),
            detail=_or(
                raw,
                DETAIL,
                detail.otherwise(pl.lit("cannot use " + field + " '" + value + "'") + hint),
            ),
            row=_or(raw, TEXT, pl.lit(own.to_struct().struct.json_encode())),
        )
        # Spreadsheets leave blank rows behind. Those are not events, so they are not reported.
        found = found.filter(
            ~pl.col("row").str.contains(r'^\{("([^"\\]|\\.)*":(null|"\s*"),?)+\}$')
        )
        self.unread.update(found["reason"])
        self._record(found)
        return rows.filter(~bad)

    def without_forgotten(
        self, rows: pl.DataFrame, users: list[str], forgotten_ms: list[int]
    ) -> pl.DataFrame:
        """Count and leave out the rows from before their user's erasure, which is 0 for never."""
        if not any(forgotten_ms):
            return rows
        old = rows["time"] <= rows["user"].replace_strict(users, forgotten_ms)
        self.unread.update({"forgotten": int(old.sum())} if old.any() else {})
        return rows.filter(~old)

    def add_rejected_events(self, rows: pl.DataFrame, rejected: Sequence[tuple[int, str]]) -> None:
        """Log the events that the engine rejected, given as pairs of row index and reason."""
        if rejected and (self._write or {why for _, why in rejected} - self._reasons_shown):
            indices, reasons = zip(*rejected, strict=True)
            events = rows[list(indices)]
            row = pl.Series(table.as_json(events)).cast(pl.String)
            detail = pl.lit(None, pl.String)
            self._record(events.select(ORIGIN, reason=pl.Series(reasons), detail=detail, row=row))

    def _record(self, found: pl.DataFrame) -> None:
        """Write rejected rows out, and keep the first few and each reason's first as examples."""
        is_early = (pl.row_index() < SHOWN) | pl.col("reason").is_first_distinct()
        for origin, reason, detail, _ in found.filter(is_early).rows():
            if (detail and len(self.examples) < SHOWN) or reason not in self._reasons_shown:
                file, line = divmod(origin, 1 << LINE_BITS)
                name, unit = self._files[file]
                why = "".join(filter(str.isprintable, detail or reason))
                self.examples.append(f"{name}, {unit} {line}: {why}")
                self._reasons_shown.add(reason)
        if self._write:
            files = pl.Series([name for name, _ in self._files])
            file, line = (
                files.gather(found[ORIGIN] // (1 << LINE_BITS)),
                found[ORIGIN] % (1 << LINE_BITS),
            )
            self._write(found.with_columns(file=file, line=line).select(*REJECTED))


def _or(raw: pl.DataFrame, name: str, otherwise: pl.Expr) -> pl.Expr:
    """Return the column `name`, falling back on `otherwise` where it is null or absent."""
    return pl.coalesce(name, otherwise) if name in raw else otherwise
