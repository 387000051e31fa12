"""The engine for Python programs and notebooks."""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from datetime import date
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

import polars as pl

from roamcast import frames
from roamcast.models.errors import RoamcastError
from roamcast.models.settings import ModelName, Settings, VisitRule
from roamcast.state.sqlite import SqliteStore
from roamcast.stream import clock
from roamcast.stream.engine.core import Output
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.engine.summary import Summary
from roamcast.stream.messages import encoding
from roamcast.stream.messages.decoding import EventLike, decode_objects
from roamcast.stream.messages.events import Events, parse_time
from roamcast.stream.messages.schema import Forecast, decode_forecast
from roamcast.traces import output_schemas, table
from roamcast.traces.hints import DateOrder, Hints
from roamcast.traces.read import read_frame

if TYPE_CHECKING:
    from roamcast.models.geo.places import NamedPlaces

Frame = TypeVar("Frame")  # of pandas or of Polars
File: TypeAlias = str | PathLike[str]


class Forecaster:
    """Learns from location events, and forecasts each user's next move.

    The arguments are the command line's options of the same names. `places` is a GeoJSON file,
    and `hgarn` a model folder. `summary` counts what went in and came out, and what was rejected.
    """

    def __init__(
        self,
        model: ModelName = Settings.model,
        *,
        visits: VisitRule = Settings.visits,
        radius_m: float = Settings.radius_m,
        dwell_s: float = Settings.dwell_s,
        zone_m: int = Settings.zone_m,
        explore_threshold: float = Settings.explore_threshold,
        places: File | None = None,
        hgarn: File | None = None,
    ) -> None:
        settings = Settings(model, visits, radius_m, dwell_s, zone_m, explore_threshold)
        self._settings = replace(settings, places=_places(places))
        self._hgarn = None
        if hgarn:
            from roamcast.training.loading import load_engine

            self._hgarn = load_engine(Path(hgarn), settings)
        self.summary = Summary()
        self._take_up(SqliteStore.in_memory(settings.visit_rule))

    def learn_one(self, event: EventLike) -> list[Forecast]:
        """Returns the forecasts that the event causes. Most fixes cause none."""
        output = self._process(decode_objects([event]).events)
        return [decode_forecast(json) for _, json in output.forecasts]

    def learn_many(
        self,
        frame: Frame,
        *,
        columns: Mapping[str, str] | None = None,
        user: str | None = None,
        timezone: str | None = None,
        date_order: DateOrder | None = None,
        crs: str | None = None,
    ) -> Frame:
        """Learn rows in any order, which are read as a file's would be. Returns their forecasts."""
        is_polars = isinstance(frame, pl.DataFrame)
        if not is_polars and not hasattr(frame, "reset_index"):
            raise TypeError(f"expected a pandas or Polars DataFrame, not {type(frame).__name__}")
        given = frame if isinstance(frame, pl.DataFrame) else frames.from_pandas(frame)
        rows, unread = read_frame(given, Hints(columns or {}, user, timezone, date_order, crs))
        for reason, n in unread.items():
            self.summary.reject_unread(reason, n)
        now_ms = clock.now_ms()
        outputs = (self._process(table.to_events(batch, now_ms)) for batch in table.batches(rows))
        lines = b"".join(encoding.lines(output.forecasts) for output in outputs)
        forecasts = output_schemas.FORECASTS.scan(lines).collect()
        return cast(Frame, forecasts if is_polars else frames.to_pandas(forecasts))

    def predict_one(self, user: str, at: date | str | float | None = None) -> Forecast | None:
        """The user's latest forecast; or with `at`, where they would go if they moved then.

        It changes nothing, and is None until the user has made a visit.
        """
        at_ms = 0 if at is None else parse_time(at.isoformat() if isinstance(at, date) else at)[0]
        if at_ms < 0:
            raise RoamcastError(f"cannot read the time {at!r}")
        json = self._embedded.forecast(str(user), at_ms)
        return decode_forecast(json) if json else None

    def export(self, user: str) -> dict[str, Any] | None:
        """All that is held about a user."""
        return self._embedded.export(str(user))

    def forget(self, user: str) -> bool:
        """Erase a user. Returns whether they were known."""
        return self._embedded.forget(str(user))

    def save(self, path: File) -> None:
        """Write all that has been learned to an SQLite file, which `roamcast serve` opens too."""
        self._embedded.commit()
        try:
            self._embedded.store.save(Path(path))
        except sqlite3.Error as error:
            raise RoamcastError(f"cannot write {path}: {error}") from None

    @classmethod
    def load(cls, path: File, **options: Any) -> Self:
        """From `save`, or from `roamcast serve`, with its settings unless `options` has others.

        `places` and `hgarn` are files of their own, and have to be given again.
        """
        with closing(SqliteStore.open(Path(path))) as stored:
            store = stored.copy_in_memory()
        loaded = cls(**store.options() | options)
        loaded._take_up(store)
        return loaded

    def __repr__(self) -> str:
        return f"Forecaster({self._settings.model!r})"

    def _take_up(self, store: SqliteStore) -> None:
        self._embedded = EmbeddedEngine(store, self._settings, self._hgarn)

    def _process(self, events: Events) -> Output:
        output = self._embedded.process(events)
        self.summary.add(output.summary)
        return output


def _places(path: File | None) -> "NamedPlaces | None":
    if path is None:
        return None

    from roamcast.traces.places import read_places

    return read_places(Path(path))
