"""This module turns the raw tables of a file into event tables.

Where a file is ambiguous, it raises an error that names the option to pass, rather than guess.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from typing import NamedTuple

import polars as pl

from roamcast.models.errors import RoamcastError
from roamcast.models.units import DAY_MS
from roamcast.traces import columns, positions, table, times, user_column
from roamcast.traces.formats.raw import CRS, DETAIL, REASON
from roamcast.traces.hints import OPTIONAL, REQUIRED, Hints
from roamcast.traces.rejections import RejectionLog
from roamcast.traces.sources import NotATrace

_ONLY_A_CLOCK = r"(?i)^\s*(\d\d?[:.]\d\d[\d:.,]*|\d{6})\s*([ap]m)?\s*(z|[+-][\d:]+)?\s*$"
# A column such as AM/PM or N/S is appended to the field that it qualifies.
_SUFFIXES = {"am_pm": "time", "north_south": "lat", "east_west": "lon"}
# These are the ways in which a text file may spell a missing value.
_NOTHING = "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "NaT", "None", "\\N", "#N/A"
# A table of stays may hold the journeys between them too, with a column that says which is which.
_KINDS = r"(?i)type|kind|class|segment|event|state|status"
_A_STAY = r"(?i)^(place.?)?(visit|stay(.?point)?|stop(ped)?|place|park(ed|ing)|stationary|still)$"
_A_JOURNEY = (
    r"(?i)^(activity(.?segment)?|trip(.?leg)?|travel(l?ing)?|journey|mov(e|ing|ement)|transport"
    r"|driv(e|ing)|walk(ing)?|cycling|running|flying|in.?\w*(vehicle|bus|train|tram|transit))$"
)
# A column is suggested for a missing field only if its values look like this.
_A_COORDINATE = r"^[NSEW+\u2212-]?\s*(\d+[.,°]\s?\d[^,;]*|\d{5,9})$"
_LOOKS = {
    "time": r"\d:\d\d|\d[./-]\w+[./-]\d|^\d{6}",
    "geometry": r"(?i)POINT\s*Z?M?\s*\(",
    "lat": _A_COORDINATE,
    "lon": _A_COORDINATE,
}


class Origin(NamedTuple):
    """Describes the file or data frame that an `Interpreter` reads."""

    name: object  # What error messages call the input.
    user: str  # The user to assign if the input has no user column.
    again: Callable[[], Iterator[pl.DataFrame]]  # A function that rereads the raw tables.
    is_checked: bool = True  # Whether the author chose the columns, which may be mislabelled.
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
        self._clock = times.TimeParser(hints.timezone, hints.date_order, hints.time_format)
        self._owners = user_column.UserColumnCheck()
        self._is_first, self.has_users = True, False
        self._kinds: str | None = None  # The column that tells stays from journeys.
        self._time_hint = times.HINT + times.FORMAT_HINT * origin.is_checked
        if hints.time_format:
            self._time_hint = f"--time-format is '{hints.time_format}'"

    def usable(self, raw: pl.DataFrame) -> pl.DataFrame:
        """Return the usable rows of a raw table as an event table, and log the unusable ones.

        Journeys, and rows that the file itself marks as invalid, are only counted. Raises
        `NotATrace` if a required column is missing, and `RoamcastError` if the file is ambiguous.
        """
        sound = raw.filter(raw[REASON].is_null()) if REASON in raw else raw
        if REASON in raw and not any(column.count() for column in _others(sound, {})):
            # No row was read, so their reasons say more than a complaint about columns would.
            nothing = self._fields(raw, {})
            raw = raw.with_columns(nothing)
            return self._account.screen(raw, nothing, table.normalise(nothing), self._time_hint)
        found = columns.match(raw.columns, self._chosen, self._name)
        if self._is_first:
            self.has_users = "user" in found
            if self._origin.is_checked:
                self._require(found, sound)
        raw = self._events_in(raw, found)
        is_doubtful = not (self.has_users or self._hints.user or "user" in self._chosen)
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
        if "geometry" in found and self._goes_by_geometry(found):
            is_shape = raw[found["geometry"]].is_not_null() & rows["lat"].is_null()
            why = pl.when(is_shape).then(pl.lit(f"its {found['geometry']} is not a point"))
            raw = raw.with_columns(pl.coalesce(f"^{DETAIL}$", why).alias(DETAIL))
        if self._is_first and self._origin.is_checked:
            is_sound = raw[REASON].is_null() if REASON in raw else True
            self._check_positions(rows.filter(is_sound), given.filter(is_sound), found, bool(crs))
            if is_doubtful and not self.has_users:
                self._refuse_one_user(
                    user_column.column_that_parts_users(rows, _others(raw, found))
                )
        self._is_first = False
        return self._account.screen(raw, given, rows, self._time_hint)

    def _events_in(self, raw: pl.DataFrame, found: dict[str, str]) -> pl.DataFrame:
        """Return a raw table without its journeys and the rows marked invalid, and count those."""
        if "until" in found and not self._kinds:
            named = (column for column in _others(raw, found) if re.search(_KINDS, column.name))
            self._kinds = next((column.name for column in named if _holds(column, _A_STAY)), None)
        for name, pattern, what in (
            (found.get("valid"), "(?i)^(false|0)$", "rows marked as not valid"),
            (self._kinds, _A_JOURNEY, f"rows whose {self._kinds} says that they are journeys"),
        ):
            if name and name in raw:
                is_other = raw[name].cast(pl.String).str.contains(pattern).fill_null(False)
                self._account.left_out[what] += int(is_other.sum())
                raw = raw.filter(~is_other)
        return raw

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
        for field in given.keys() & {"lat", "lon"}:
            if columns.tidy(given[field].name).endswith("e7"):
                given[field] = positions.from_e7(given[field])
        for suffix, field in _SUFFIXES.items():
            if suffix in given and field in given:
                given[field] = (
                    given[field].cast(pl.String) + " " + given[suffix].cast(pl.String).fill_null("")
                )
        if "date" in given:
            # With a format to go by, a clock may be spelt in any way that is too short for a date.
            clock = _ONLY_A_CLOCK + "|^.{1,7}$" * bool(self._hints.time_format)
            given["time"] = _on(given["date"], given.get("time"), clock)
            if "until" in given or "until_date" in given:
                given["until"] = _on(
                    given.get("until_date", given["date"]), given.get("until"), clock
                )
        if not self.has_users:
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
        except times.DayBeforeMonth as date:
            raise RoamcastError(
                f"{self._name}: its dates, such as {date}, have the day before the month: say "
                "how they are spelt, as in --time-format '%Y-%d-%m %H:%M:%S'"
            ) from None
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
                    f"{self._name}: its dates, such as {date}, do not show one order of day, "
                    "month and year: pass --date-order dmy, mdy or ymd, or if they mix two "
                    "orders, export them again in one"
                ) from None
            rows = table.normalise(given, self._clock)
        if self._clock.assumed_utc:
            self._account.note(
                "times without a zone were read as UTC: pass --timezone if they are local"
            )
        return rows

    def _require(self, found: dict[str, str], raw: pl.DataFrame) -> None:
        """Raise an error if a required column, or one that the caller named, is missing.

        A column that may hold the accuracy, but is not read, gets a note.
        """
        missing, others = columns.missing(found), _others(raw, found).head(100)
        absent = [name for field, name in self._chosen.items() if name and field not in found]
        if missing or absent:
            expected = [self._chosen.get(field) or field for field in REQUIRED]
            expected += [name for name in absent if name not in expected]
            advice = _advice(missing, others) if missing else "name one with --column FIELD=NAME"
            raise (NotATrace if missing else RoamcastError)(
                f"{self._name}: expected the columns {', '.join(expected)}, but found "
                f"{columns.listed(raw.columns)}; {advice}"
            )
        for name in () if "accuracy_m" in found | self._chosen else others.columns:
            if re.match(r"(?i)(?!.*(vert|alt|speed|bearing|heading|course)).*accura", name):
                self._account.note(
                    f"the column {name} was not read: pass --column accuracy_m={name} if it is "
                    "the accuracy of the position in metres"
                )

    def _find_users(self, raw: pl.DataFrame, found: dict[str, str]) -> None:
        """Look for a user column under an unknown name.

        A column named `id` is adopted if it is the only candidate in the first table. Any other
        candidate raises an error, so that several users are not merged into one.
        """
        likely = [found["user"]] if "user" in found else self._owners.likely_in(_others(raw, found))
        if self._is_first and list(map(columns.tidy, likely)) == ["id"]:
            self._chosen["user"] = found["user"] = likely[0]
            self.has_users = True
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
        if advice := positions.why_not_degrees(lat, lon):
            y, x = given.select("lat", "lon").filter(lat.is_not_null()).row(0)
            raise RoamcastError(
                f"{self._name}: coordinates such as {y}, {x} are not degrees: {advice}"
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


def _holds(column: pl.Series, pattern: str) -> bool:
    """Return whether any of a column's values, as text, matches a pattern."""
    is_plain = not (column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object, pl.Duration))
    return is_plain and bool(column.cast(pl.String).str.contains(pattern).any())


def _advice(missing: list[str], others: pl.DataFrame) -> str:
    """Return the options that would supply missing fields, or say that no column could."""
    fits = {field: [c.name for c in others if _holds(c, looks)] for field, looks in _LOOKS.items()}
    fits["geometry"] += [c.name for c in others if c.dtype == pl.Binary]
    if "lat" in missing and fits["geometry"]:
        missing = [*(field for field in missing if field == "time"), "geometry"]
    if lacking := [field for field in missing if not fits[field]]:
        return f"no column seems to hold the {' or '.join(lacking)}"
    if {"lat", "lon"} <= set(missing) and len(fits["lat"]) == 1:
        return "lat and lon need a column each"
    names = {field: fits[field][0] if len(fits[field]) == 1 else "NAME" for field in missing}
    return "pass " + " ".join(f"--column {shlex.quote(f'{f}={n}')}" for f, n in names.items())


def _on(date: pl.Series, time: pl.Series | None, clock: str) -> pl.Series:
    """Return the column of times, with the date put before each that matches `clock`."""
    if time is None:
        return date
    if isinstance(time.dtype, pl.Datetime):
        return time
    time = time.cast(pl.String)
    dated = date.cast(pl.String).str.replace(r"[ T]00:00(:00(\.0+)?)?$", "") + " " + time
    return dated.zip_with(time.str.contains(clock).fill_null(False), time)
