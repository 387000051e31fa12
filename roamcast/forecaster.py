"""`Forecaster`: the engine for Python programs and notebooks."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from datetime import date
from itertools import batched, chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import apsw
import polars as pl

from roamcast import frames, tables
from roamcast.models.base import Model
from roamcast.models.errors import ModelError, RoamcastError
from roamcast.models.registry import host_for
from roamcast.models.settings import Settings, VisitRule, inherited_options
from roamcast.state.sqlite import SqliteStore
from roamcast.state.store import SCAN
from roamcast.stream import clock
from roamcast.stream.engine import timers
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.stream.engine.output import Output
from roamcast.stream.engine.summary import Summary
from roamcast.stream.fleet.fleet import Fleet
from roamcast.stream.fleet.personal import HOURS, WITHIN_MIN
from roamcast.stream.messages.decoding import EventLike, decode_objects
from roamcast.stream.messages.encoding import (
    decode_enroute,
    decode_forecast,
    encode_lines,
    to_datetime,
)
from roamcast.stream.messages.events import Events, parse_time
from roamcast.stream.messages.outlooks import Arrivals, Outlook, TimeToPlace
from roamcast.stream.messages.schema import Enroute, Forecast
from roamcast.traces import output_schemas, table
from roamcast.traces.hints import DateOrder, Hints
from roamcast.traces.read import read_frame
from roamcast.training.loading import load_engine

if TYPE_CHECKING:
    from roamcast.models.geo.places import NamedPlaces

type File = str | PathLike[str]
type Time = date | str | float  # A datetime, ISO 8601, or epoch seconds or milliseconds.


class Forecaster:
    """Learns from location events, and forecasts each user's next move. It needs no server.

    Here a van checks in at a depot and at a shop in turn:

    >>> from roamcast import Forecaster
    >>> forecaster = Forecaster("markov")
    >>> for hour, place in enumerate(["depot", "shop", "depot"]):
    ...     time = f"2024-05-01T{hour:02}:00Z"
    ...     event = {"user": "van-7", "time": time, "lat": 45.76, "lon": 4.84, "place": place}
    ...     forecasts = forecaster.learn_one(event)
    >>> forecast = forecaster.predict_one("van-7")
    >>> forecast.decision, forecast.places[0].place
    ('return', 'shop')
    >>> forecaster.summary.visits
    3

    Args:
        model: The name of a built-in model, `"package.module:Class"`, or an instance of a `Model`.
        visits: How visits are found: `"stays"` (time spent in one spot) or `"cells"` (each change
            of 200 m grid cell).
        radius_m: How far the fixes of a stay may lie from its centre.
        dwell_s: How long a user must remain in one spot for that to be a stay.
        zone_m: The side of the square that is forecast for an exploration.
        explore_threshold: Users who explore no more often than this are always expected to return.
        places: A GeoJSON file of named areas, which are used ahead of grid cells.
        hgarn: The folder of a trained HGARN, which then forecasts beside the model.

    Attributes:
        summary: Running counts of the events, visits and forecasts since this object was made or
            loaded, and of rejections by reason.
    """

    _fleet: tuple[int, Fleet] | None  # The fleet that was last asked for, after its time.
    _advanced_ms = 0  # The latest time that `advance_to` was given.

    def __init__(
        self,
        model: str | Model = Settings.model,
        *,
        visits: VisitRule = Settings.visits,
        radius_m: float = Settings.radius_m,
        dwell_s: float = Settings.dwell_s,
        zone_m: int = Settings.zone_m,
        explore_threshold: float = Settings.explore_threshold,
        places: File | None = None,
        hgarn: File | None = None,
    ) -> None:
        if isinstance(model, Model):
            name, instance = f"{type(model).__module__}:{type(model).__qualname__}", model
        elif isinstance(model, str):
            name, instance = model, None
        else:
            raise ModelError(f"model must be a name or an instance of a Model, not {model!r}")
        settings = Settings(name, visits, radius_m, dwell_s, zone_m, explore_threshold)
        self._settings = replace(settings, places=_places(places))
        self._model = host_for(settings, instance)
        self._hgarn = load_engine(Path(hgarn) if hgarn else None, settings)
        self.summary = Summary()
        self._open(SqliteStore.in_memory(settings.visit_rule))

    def learn_one(self, event: EventLike) -> list[Forecast]:
        """Learn one event, and return the forecasts that it causes. Most fixes cause none.

        Raises `RoamcastError` if the event is malformed. An event that is only rejected, such as
        a duplicate, is counted in `summary`. If the model fails, the event is learned all the
        same, and `ModelError` is raised.

        >>> fix = {"user": "van-7", "lat": 45.76, "lon": 4.84}
        >>> forecaster = Forecaster("markov")
        >>> forecaster.learn_one(fix | {"time": "2024-05-01T08:00Z"})
        []
        >>> [forecast.trigger for forecast in forecaster.learn_one(fix | {"time": 1714551000})]
        ['arrived']
        """
        return self._forecasts_from(decode_objects([event]).events)

    def advance_to(self, time: Time) -> list[Forecast]:
        """Say that nobody has sent anything else before a time, and return the forecasts now due.

        A user who has been silent for long enough is presumed to have arrived. A `Forecaster`
        reads no clock for that, so a live program calls this now and then. Late events that are
        held are learned too.

        >>> forecaster = Forecaster("markov")
        >>> forecaster.learn_one({"user": "van-7", "time": "2024-05-01T08Z", "lat": 45, "lon": 4})
        []
        >>> [forecast] = forecaster.advance_to("2024-05-01T08:30Z")
        >>> forecast.trigger, forecast.at.presumed
        ('arrived', True)
        """
        self._advanced_ms = max(self._advanced_ms, _time_ms(time))
        return self._forecasts_from(timers.told(self._embedded.users, _time_ms(time)))

    def learn_many[Frame](
        self,
        frame: Frame,
        *,
        columns: Mapping[str, str] | None = None,
        user: str | None = None,
        timezone: str | None = None,
        date_order: DateOrder | None = None,
        time_format: str | None = None,
        crs: str | None = None,
    ) -> Frame:
        """Learn the rows of a pandas or Polars frame, and return their forecasts in a like frame.

        Rows may come in any order, and are read as a file's would be. If the model fails, every
        row is learned all the same, and `ModelError` is raised.

        >>> import polars as pl
        >>> times = ["2024-05-01T08:00Z", "2024-05-01T09:00Z", "2024-05-01T10:00Z"]
        >>> rows = pl.DataFrame({"time": times, "lat": 45.76, "lon": 4.84, "place": list("aba")})
        >>> Forecaster("markov").learn_many(rows, user="van-7")["next_place"].to_list()
        [None, 'a', 'b']

        Args:
            frame: The events, one in each row.
            columns: Says which column holds a field, such as `{"lat": "Y"}`, where that is unclear.
            user: The user to assign to a frame that has no user column.
            timezone: The zone of times that have none, instead of UTC.
            date_order: How to read dates such as 03/04/2024.
            time_format: How times are spelt, in strptime's codes, such as `"%d%m%y %H%M%S"`.
            crs: The coordinate system of positions that are in metres, such as `"EPSG:2154"`.
        """
        is_polars = isinstance(frame, pl.DataFrame)
        if not is_polars and not hasattr(frame, "reset_index"):
            raise TypeError(f"expected a pandas or Polars DataFrame, not {type(frame).__name__}")
        given = frame if isinstance(frame, pl.DataFrame) else frames.from_pandas(frame)
        hints = Hints(columns or {}, user, timezone, date_order, crs, time_format)
        rows, unread = read_frame(given, hints)
        for reason, n in unread.items():
            self.summary.reject_unread(reason, n)
        lines: list[bytes] = []
        now_ms, error = clock.now_ms(), None
        for batch in table.batches(rows):
            output = self._process(table.to_events(batch, now_ms), lines, is_trace=True)
            error = error or output.model_error
        if error:
            raise error
        forecasts = output_schemas.FORECASTS.scan(b"\n".join(lines)).collect()
        return cast(Frame, forecasts if is_polars else frames.to_pandas(forecasts))

    def predict_one(self, user: str, at: Time | None = None) -> Forecast | None:
        """Return the user's latest forecast, or None if they have made no visit. Nothing changes.

        With `at`, forecast instead where they would go if they moved at that time.
        """
        json = self._embedded.forecast(str(user), 0 if at is None else _time_ms(at))
        return decode_forecast(json) if json else None

    def enroute(self, user: str) -> Enroute | None:
        """Return where and when a user's trip will end, or None if they are not on the way.

        Here a van drives from its depot to a shop, and starts back:

        >>> forecaster = Forecaster("markov")
        >>> lons = [4.80] * 20 + [4.81, 4.82, 4.83, 4.84] + [4.85] * 20 + [4.84, 4.83, 4.82]
        >>> for minute, lon in enumerate(lons):
        ...     fix = {"user": "van-7", "time": 1714543200 + 60 * minute, "lat": 45.76, "lon": lon}
        ...     forecasts = forecaster.learn_one(fix)
        >>> likeliest = forecaster.enroute("van-7").places[0]
        >>> likeliest.lon, likeliest.eta.p50 > forecaster.enroute("van-7").time
        (4.8, True)
        """
        json = self._embedded.enroute(str(user))
        return decode_enroute(json) if json else None

    def outlook(self, user: str, hours: int = HOURS, now: Time | None = None) -> Outlook | None:
        """Return where a user will be at each half hour, or None if they have made no visit.

        `now` is by default the time of anyone's latest event, or that given to `advance_to`. It
        cannot be before that event, and fires no timer.

        >>> forecaster = Forecaster("markov")
        >>> for day in range(1, 15):
        ...     for place, since, until in ("depot", "06", "08"), ("yard", "09", "23"):
        ...         times = [f"2024-05-{day:02}T{hour}:00Z" for hour in (since, until)]
        ...         stay = {"user": "van-7", "lat": 45.76, "lon": 4.84, "place": place}
        ...         forecasts = forecaster.learn_one(stay | {"time": times[0], "until": times[1]})
        >>> noon = forecaster.outlook("van-7", now="2024-05-15T05:45Z").slots[12]
        >>> noon.time.hour, noon.places[0].place
        (12, 'yard')
        """
        now_ms, subjects = self._now_ms(now), self._embedded.subjects([str(user)])
        return subjects[0].outlook(self._settings, now_ms, hours) if subjects else None

    def eta(
        self, user: str, place: str, within_min: int = WITHIN_MIN, now: Time | None = None
    ) -> TimeToPlace | None:
        """Return when a user will next arrive at a place, and the chance that it is in time.

        `place` is the id or the label of one of their places, such as `"home"`. Otherwise the
        answer is None. `now` is as for `outlook`.
        """
        now_ms, subjects = self._now_ms(now), self._embedded.subjects([str(user)])
        return (
            subjects[0].time_to(self._settings, now_ms, str(place), within_min)
            if subjects
            else None
        )

    def arrivals(
        self, place: str, within_min: int = WITHIN_MIN, now: Time | None = None
    ) -> Arrivals | None:
        """Return who will arrive at a place in time, or None if nobody has it or has named it.

        A label stands for each user's own place with that label. `now` is as for `outlook`.
        """
        fleet = self._fleet_at(now_ms := self._now_ms(now))
        return fleet.arrivals(str(place), now_ms, within_min)

    def areas(self, within_min: int = WITHIN_MIN, now: Time | None = None) -> pl.DataFrame:
        """Return a Polars frame of each area's load, now and in 15, 30 or 60 minutes.

        `now` is as for `outlook`.
        """
        fleet = self._fleet_at(now_ms := self._now_ms(now))
        lines = encode_lines(fleet.loads.page(now_ms, within_min, "", None).areas)
        return output_schemas.AREAS.scan(lines).collect()

    def stays(self, user: str | None = None) -> pl.DataFrame:
        """Return a Polars frame of one user's stays as they are now known, or of everyone's.

        It has the columns of `replay --stays-out`, and each user's latest 512 stays at least.
        """
        users = self._embedded.everyone() if user is None else [str(user)]
        lines = b"".join(encode_lines(self._embedded.stays(each)) for each in users)
        return output_schemas.STAYS.scan(lines).sort("since", maintain_order=True).collect()

    def trips(self, user: str | None = None) -> pl.DataFrame:
        """Return a Polars frame of the trips between the `stays` of one user, or of everyone."""
        return tables.trips(self.stays(user))

    def places(self, user: str | None = None) -> pl.DataFrame:
        """Return a Polars frame of the places in the `stays` of one user, or of everyone."""
        return tables.places(self.stays(user))

    def users(self) -> pl.DataFrame:
        """Return a Polars frame with measures of each user's mobility, from their `stays`."""
        return tables.users(self.stays())

    def name_place(self, user: str, place: str, name: str | None) -> None:
        """Give the user's place that has an id or a label a name, or with None take that away.

        The name becomes the place's label, and its id and history stay. Raises `RoamcastError` if
        the user has no such place, or the name is not allowed.

        >>> forecaster = Forecaster("markov")
        >>> stay = {"user": "van-7", "time": 1714543200, "until": 1714546800, "lat": 45, "lon": 4}
        >>> arrived, departed = forecaster.learn_one(stay)
        >>> forecaster.name_place("van-7", arrived.at.place, "Yard")
        >>> forecaster.places()["label"].to_list()
        ['Yard']
        """
        self._fleet = None
        self._embedded.name_place(str(user), str(place), name if name is None else str(name))

    def export(self, user: str) -> dict[str, Any] | None:
        """Return all that is held about a user as plain data, or None if nothing is."""
        return self._embedded.export(str(user))

    def forget(self, user: str) -> bool:
        """Erase a user, and return whether they were known.

        >>> forecaster = Forecaster("markov")
        >>> forecaster.learn_one({"user": "van-7", "time": 1714543200, "lat": 45.76, "lon": 4.84})
        []
        >>> forecaster.forget("van-7"), forecaster.export("van-7")
        (True, None)
        """
        self._fleet = None
        return self._embedded.forget(str(user), clock.now_ms())

    def save(self, path: File) -> None:
        """Write all that has been learned to an SQLite file, which `roamcast serve` opens too."""
        self._model.has_learned = True  # An instance may have been trained before it came here.
        self._embedded.commit()
        try:
            self._embedded.store.save(Path(path))
        except apsw.Error as error:
            raise RoamcastError(f"cannot write {path}: {error}") from None

    @classmethod
    def load(cls, path: File, **options: Any) -> Self:
        """Open a file that `save` or `roamcast serve` wrote. The file itself is left as it is.

        The settings are those in the file, except where `options` has others. `places`, `hgarn`
        and a model of your own are not in the file, and have to be given again.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     Forecaster("markov").save(f"{folder}/state.db")
        ...     Forecaster.load(f"{folder}/state.db")
        Forecaster('markov')
        """
        with closing(SqliteStore.open(Path(path))) as stored:
            store = stored.copy_in_memory()
        loaded = cls(**inherited_options(store.options(), options, path) | options)
        loaded._open(store)
        return loaded

    def __repr__(self) -> str:
        return f"Forecaster({self._settings.model!r})"

    def _open(self, store: SqliteStore) -> None:
        self._fleet = None
        self._embedded = EmbeddedEngine(
            store, self._settings, [self._model], self._hgarn, announces_enroute=False
        )

    def _now_ms(self, now: Time | None) -> int:
        """Return the time that a question with a horizon is for."""
        latest_ms = self._embedded.latest_event_ms()
        if now is None:
            return max(latest_ms, self._advanced_ms)
        if _time_ms(now) < latest_ms:
            raise RoamcastError(f"`now` is before the latest event, at {to_datetime(latest_ms)}")
        return _time_ms(now)

    def _fleet_at(self, now_ms: int) -> Fleet:
        """Return the fleet at a time. It is kept until something is learned or forgotten."""
        if self._fleet is None or self._fleet[0] != now_ms:
            users = batched(self._embedded.everyone(), SCAN, strict=False)
            subjects = chain.from_iterable(map(self._embedded.subjects, users))
            self._fleet = now_ms, Fleet.of(subjects, self._settings, now_ms)
        return self._fleet[1]

    def _forecasts_from(self, events: Events) -> list[Forecast]:
        output = self._process(events)
        if output.model_error:
            raise output.model_error
        return output.forecasts

    def _process(
        self, events: Events, lines: list[bytes] | None = None, *, is_trace: bool = False
    ) -> Output:
        self._fleet = None
        output = self._embedded.process(events, is_trace=is_trace, lines=lines)
        self.summary.add(output.summary)
        return output


def _time_ms(time: Time) -> int:
    time_ms, _ = parse_time(time.isoformat() if isinstance(time, date) else time)
    if time_ms < 0:
        raise RoamcastError(f"cannot read the time {time!r}")
    return time_ms


def _places(path: File | None) -> NamedPlaces | None:
    if path is None:
        return None

    from roamcast.traces.places import read_places

    return read_places(Path(path))
