"""This module turns the raw tables of a file into event tables.

Where a file is ambiguous, it raises an error that names the option to pass, rather than guess.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.models.units import DAY_MS
from roamcast.traces import columns, positions, table, times, user_column
from roamcast.traces.formats.raw import CRS, REASON
from roamcast.traces.hints import OPTIONAL, REQUIRED, Hints
from roamcast.traces.rejections import RejectionLog
from roamcast.traces.sources import NotATrace

_ONLY_A_CLOCK = r"(?i)^\s*(\d\d?[:.]\d\d[\d:.,]*|\d{6})\s*([ap]m)?\s*(z|[+-][\d:]+)?\s*$"
# A column such as AM/PM or N/S is appended to the field that it qualifies.
_SUFFIXES = {"am_pm": "time", "north_south": "lat", "east_west": "lon"}
# These are the ways in which a text file may spell a missing value.
_NOTHING = "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "NaT", "None", "\\N", "#N/A"


class Origin(NamedTuple):
    """Describes the file or data frame that an `Interpreter` reads."""

    name: object  # What error messages call the input.
    user: str  # The user to assign if the input has no user column.
    again: Callable[[], Iterator[pl.DataFrame]]  # A function that rereads the raw tables.
    is_checked: bool = True  # Whether to look for signs of mislabelled columns.
    has_nulls: bool = True  # False if missing values are spelt as text, such as NA in a CSV.


class Interpreter:
    """Turns the raw tables of one file into event tables.

    The first table settles whether the file has a user column, and only that table is checked for
    missing columns and implausible coordinates. Unusable rows and notes go to the log `rejections`.
    """

    def __init__(self, origin: Origin, hints: Hints, rejections: RejectionLog) -> None:
        self._origin, self._name, self._hints, self._account = (
            origin,
            origin.name,
            hints,
            rejections,
        )
        self._chosen = dict(hints.columns)
        self._clock = times.TimeParser(hints.timezone, hints.date_order)
        self._owners = user_column.UserColumnCheck()
        self._is_first, self._has_users = True, False

    def usable(self, raw: pl.DataFrame) -> pl.DataFrame:
        """Return the usable rows of a raw table as an event table, and log the unusable ones.

        Rows that the file itself marks as invalid are dropped without being logged. Raises
        `NotATrace` if a required column is missing, and `RoamcastError` if the file is ambiguous.
        """
        if REASON in raw and len(raw) and not raw[REASON].has_nulls():
            # No row was read, so their reasons say more than a complaint about columns would.
            nothing = self._fields(raw, {})
            return self._account.screen(
                raw.with_columns(nothing), nothing, table.normalise(nothing)
            )
        found = columns.match(raw.columns, self._chosen, self._name)
        if self._is_first:
            self._require(found, raw.columns)
            self._has_users = "user" in found
        if "valid" in found:
            is_false = pl.col(found["valid"]).cast(pl.String).str.contains("(?i)^(false|0)$")
            raw = raw.filter(~is_false.fill_null(False))
        is_doubtful = not (self._has_users or self._hints.user or "user" in self._chosen)
        if is_doubtful:
            self._find_users(raw, found)
        given = self._fields(raw, found)
        rows = self._normalise(given)
        if "date" in found and "until" in rows and "until_date" not in found:
            overnight = (pl.col("time") - pl.col("until")).is_between(1, DAY_MS - 1)
            rows = rows.with_columns(pl.col("until") + DAY_MS * overnight)
        if crs := self._hints.crs or (CRS in raw and raw[CRS].first()):
            lat, lon = positions.from_crs(str(crs), rows["lat"], rows["lon"])
            rows = rows.with_columns(lat=lat.fill_nan(None), lon=lon.fill_nan(None))
        if self._is_first and self._origin.is_checked:
            self._check_positions(rows, given, found, is_settled=bool(crs))
            if is_doubtful and not self._has_users:
                self._refuse_one_user(
                    user_column.column_that_parts_users(rows, _others(raw, found))
                )
        self._is_first = False
        return self._account.screen(raw, given, rows)

    def _fields(self, raw: pl.DataFrame, found: dict[str, str]) -> pl.DataFrame:
        """Return the columns that hold event fields, named after those fields but not yet parsed.

        Parts that the file keeps apart, such as a date and a time of day, are joined.
        """
        given = {field: raw[name] for field, name in found.items()}
        geometry = given.pop("geometry", None)
        if geometry is not None and self._goes_by_geometry(found):
            given["lat"], given["lon"] = positions.of_points(geometry)
        if nested := [column for column in given.values() if column.dtype.is_nested()]:
            raise RoamcastError(f"{self._name}: column {nested[0].name} holds {nested[0].dtype}")
        for field in () if self._origin.has_nulls else given.keys() & OPTIONAL:
            given[field] = given[field].set(given[field].is_in(_NOTHING), None)
        for suffix, field in _SUFFIXES.items():
            if suffix in given and field in given:
                given[field] = (
                    given[field].cast(pl.String) + " " + given[suffix].cast(pl.String).fill_null("")
                )
        if "date" in given:
            given["time"] = _on(given["date"], given.get("time"))
            if "until" in given or "until_date" in given:
                given["until"] = _on(given.get("until_date", given["date"]), given.get("until"))
        if not self._has_users:
            given["user"] = pl.repeat(self._hints.user or self._origin.user, len(raw), eager=True)
        absent = pl.repeat(None, len(raw), dtype=pl.String, eager=True)
        wanted = [*REQUIRED, *(field for field in given if field in OPTIONAL)]
        return pl.DataFrame({field: given.get(field, absent) for field in wanted})

    def _goes_by_geometry(self, found: dict[str, str]) -> bool:
        """Return whether to take positions from the geometry column.

        A geometry column wins over columns named only `x` and `y`, which could hold anything.
        """
        is_vague = columns.tidy(found.get("lat", "y")) == "y" and "lat" not in self._chosen
        return "geometry" in self._chosen or is_vague or "lon" not in found

    def _normalise(self, given: pl.DataFrame) -> pl.DataFrame:
        """Parse the fields. If a date is ambiguous, search the whole file for the date order."""
        try:
            rows = table.normalise(given, self._clock)
        except times.Undecided as date:
            matched = (
                (raw, columns.match(raw.columns, self._chosen, "")) for raw in self._origin.again()
            )
            self._clock.order = times.order_in(
                column
                for each in matched
                for column in self._fields(*each).select("^(time|until)$")
            )
            if self._clock.order is None:
                raise RoamcastError(
                    f"{self._name}: its dates, such as {date}, do not show whether the day or the "
                    "month comes first: pass --date-order dmy, mdy or ymd"
                ) from None
            rows = table.normalise(given, self._clock)
        if self._clock.assumed_utc:
            self._account.note(
                "times without a zone were read as UTC: pass --timezone if they are local"
            )
        return rows

    def _require(self, found: dict[str, str], names: Sequence[str]) -> None:
        """Raise an error if a required column, or one that the caller named, is missing."""
        has = {*found, *(("lat", "lon") if "geometry" in found else ())}
        has |= {"time"} if "date" in found else set()
        missing = [field for field in REQUIRED[1:] if field not in has]
        absent = [name for field, name in self._chosen.items() if name and field not in found]
        if missing or absent:
            expected = [self._chosen.get(field) or field for field in REQUIRED]
            expected += [name for name in absent if name not in expected]
            advice = f"name one with --column {next(iter(missing), 'FIELD')}=NAME"
            raise (NotATrace if missing else RoamcastError)(
                f"{self._name}: expected the columns {', '.join(expected)}, but found "
                f"{columns.listed(names)}; {advice}"
            )

    def _find_users(self, raw: pl.DataFrame, found: dict[str, str]) -> None:
        """Look for a user column under an unknown name.

        A column named `id` is adopted if it is the only candidate in the first table. Any other
        candidate raises an error, so that several users are not merged into one.
        """
        likely = [found["user"]] if "user" in found else self._owners.likely_in(_others(raw, found))
        if self._is_first and list(map(columns.tidy, likely)) == ["id"]:
            self._chosen["user"] = found["user"] = likely[0]
            self._has_users = True
            self._account.note(f"the column {likely[0]} was taken to name the user")
        else:
            self._refuse_one_user(next(iter(likely), None))
            self._account.note("a file with no user column is one user, named after it: see --user")

    def _refuse_one_user(self, column: str | None) -> None:
        """Raise an error if `column` is given, as it may hold the users of the file."""
        if column:
            raise RoamcastError(
                f"{self._name} has no user column, but {column} may be one: pass "
                f"--column user={column}, or --user NAME if it is all one user's"
            )

    def _check_positions(
        self, rows: pl.DataFrame, given: pl.DataFrame, found: dict[str, str], is_settled: bool
    ) -> None:
        """Raise an error if the coordinates are not degrees, or if they look swapped.

        Swapping is not checked if `is_settled`, or if the caller named a position column.
        """
        lat, lon = rows["lat"], rows["lon"]
        if positions.are_not_degrees(lat, lon):
            y, x = given.select("lat", "lon").filter(lat.is_not_null()).row(0)
            raise RoamcastError(
                f"{self._name}: coordinates such as {y}, {x} are not degrees: if they are metres, "
                "name their system with --crs EPSG:NUMBER"
            )
        is_settled |= bool({"lat", "lon", "geometry"} & self._hints.columns.keys())
        if not is_settled and (why := positions.why_swapped(lat, lon)):
            y, x = found.get("lat"), found.get("lon")
            ways = f"--column lat={x} --column lon={y} to swap them, or --column lat={y}"
            if "geometry" in found and self._goes_by_geometry(found):
                ways = f"--column geometry={found['geometry']}"
            raise RoamcastError(
                f"{self._name}: latitude and longitude look swapped, as {why}: "
                f"pass {ways} to keep them"
            )


def _others(raw: pl.DataFrame, found: dict[str, str]) -> pl.DataFrame:
    """Return the file's own columns that were not matched to a field."""
    taken = set(found.values())
    return pl.DataFrame([c for c in raw if c.name not in taken and not c.name.startswith("#")])


def _on(date: pl.Series, time: pl.Series | None) -> pl.Series:
    """Return the column of times, with the date put before each that is only a time of day."""
    if time is None:
        return date
    if isinstance(time.dtype, pl.Datetime):
        return time
    time = time.cast(pl.String)
    dated = date.cast(pl.String).str.replace(r"[ T]00:00(:00(\.0+)?)?$", "") + " " + time
    return dated.zip_with(time.str.contains(_ONLY_A_CLOCK).fill_null(False), time)
