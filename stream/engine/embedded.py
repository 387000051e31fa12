"""The engine on SQLite, with no Kafka and no Redis, for `serve` and the Python API."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import orjson

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.host import ModelHost
from roamcast.models.outlook.model import OutlookModel
from roamcast.models.privacy import UserInCrowd, is_within_reach
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.state.removal import removal_of
from roamcast.state.sqlite import SqliteStore
from roamcast.state.store import digest, is_cancelled
from roamcast.state.tracker_cache import idle_users
from roamcast.state.users import Users
from roamcast.stream.admin import erasure, export
from roamcast.stream.engine.announcer import BatchModel, ForecastSink
from roamcast.stream.engine.core import Engine
from roamcast.stream.engine.enroute import enroute_host
from roamcast.stream.engine.output import Output
from roamcast.stream.engine.records import relabelled
from roamcast.stream.engine.stateful import StatefulEngine
from roamcast.stream.fleet.personal import Subject, outlook_host
from roamcast.stream.messages.decoding import Decoded
from roamcast.stream.messages.encoding import decode_forecast, encode
from roamcast.stream.messages.events import Events
from roamcast.stream.messages.schema import Forecast, Stay


class EmbeddedEngine:
    """Runs the engine on an SQLite store, which also keeps each user's latest forecast."""

    def __init__(
        self,
        store: SqliteStore,
        settings: Settings,
        models: Sequence[ModelHost],
        hgarn: BatchModel | None = None,
        announces_enroute: bool = True,
    ) -> None:
        """Open a store for one model, or for none if it is only to export or to forget users.

        Without `announces_enroute`, the forecasts on the way are left out of each batch's output.
        """
        store.check(settings.visit_rule)
        if models:
            store.use_with(settings)
        self.store, self.settings, self.hgarn, self._models = store, settings, hgarn, models
        self.announces_enroute = announces_enroute
        # What this writes to the store is committed together with what has been learned.
        self.with_each_commit: Callable[[], object] = lambda: None
        self.resume()

    def resume(self) -> None:
        """Drop what has not been committed, and read the crowd and the model's state again."""
        if self._models:  # An export leaves a file of an earlier release as it is.
            self.store.upgrade()
        crowd = Crowd()
        crowd.absorb(self.store.share())
        engine = Engine(
            self.settings,
            crowd,
            self._models,
            enroute=enroute_host(self.settings) if self._models else None,
            announces_enroute=self.announces_enroute,
            outlook=outlook_host(self.settings) if self._models else None,
            batch_model=self.hgarn,
        )
        self._stateful, self._has_read_everyone = StatefulEngine(self.store, engine), False
        self._latest: dict[str, bytes] = {}  # The forecasts that have not been committed yet.
        self._forgotten_ms = self.store.forgotten_ms()
        self._last_forgetting_ms = max(self._forgotten_ms.values(), default=0)

    @property
    def users(self) -> Users:
        """The users who are in memory, among whom are all that have a timer running."""
        return self._stateful.users

    def process(
        self,
        events: Events,
        sink: ForecastSink | None = None,
        *,
        is_trace: bool = False,
        lines: list[bytes] | None = None,
    ) -> Output:
        """Learn from a batch. What it changes is not stored until `commit`.

        The forecasts are in the output, unless they go to a `sink` or as JSON into `lines`.
        """
        if self._stateful.is_full:
            self.commit()
        forecasts: list[Forecast] = []

        def keep(forecast: Forecast) -> None:
            json = encode(forecast)
            if forecast.model == self._models[0].name:
                self._latest[forecast.user] = json
            if lines is None:
                (sink or forecasts.append)(forecast)
            else:
                lines.append(json)

        output = self._stateful.process(events, keep, is_trace=is_trace)
        output.forecasts = forecasts
        self._latest.update(dict.fromkeys(output.stale, b""))
        return output

    def commit(self) -> None:
        """Store all that has been learned since the last commit."""
        with self.store.transaction():
            self.with_each_commit()
            self.store.commit(self._stateful.changes(), self._latest)
        self._latest = {}

    def everyone(self) -> list[str]:
        """Commit, and return the ids of all users in order."""
        self.commit()
        return sorted(idle_users(self.store))

    def history(self, user: str) -> History | None:
        """Return a user's history with their presumed stay and late events, if they have one."""
        return self._stateful.history(user)

    def stays(self, user: str) -> list[Stay]:
        """Return the visits that a user's history remembers, oldest first."""
        history = self._stored_history(user)
        return self._stateful.engine.stays(user, history) if history else []

    def name_place(self, user: str, place: str, name: str | None) -> str:
        """Give one of a user's places a name, or with None take it away, and return its id."""
        place = self._stateful.name_place(user, place, name)
        if (latest := self._published(user)) and (history := self.history(user)):
            label_of = self.settings.labeller(history.labels)
            self._latest[user] = encode(relabelled(decode_forecast(latest), label_of))
        return place

    def forecast(self, user: str, at_ms: int = 0) -> bytes | None:
        """Return the user's latest forecast as JSON, or None if they have made no visit.

        With `at_ms`, forecast where they would go if they moved at that time.
        """
        if not at_ms and (latest := self._published(user)):
            return latest
        history = self._stored_history(user)
        forecast = self._stateful.engine.answer(user, history, at_ms) if history else None
        return encode(forecast) if forecast else None

    def enroute(self, user: str) -> bytes | None:
        """Return the user's latest forecast on the way as JSON, or None if no trip is under way."""
        history = self._stored_history(user)
        return history.latest_enroute if history else None

    def subjects(self, users: Sequence[str]) -> list[Subject]:
        """Return those of some users who have made a visit, ready to be asked for outlooks."""
        return self._stateful.engine.subjects(self._stateful.peek(users))

    def latest_event_ms(self) -> int:
        """Return the time of anyone's latest event, or 0 if there is none."""
        if not self._has_read_everyone:
            self._stateful.trackers.load(self.everyone())
            self._has_read_everyone = True
        return int(self.users.trackers.rows["time_ms"].max(initial=0))

    @property
    def outlook_steps(self) -> float:
        """How many steps the weights of outlooks have learned."""
        host = self._stateful.engine.outlook
        return cast(OutlookModel, host.model).steps if host else 0.0

    def export(self, user: str) -> dict[str, Any] | None:
        """Commit, and return all that is stored about a user, or None if nothing is."""
        self.commit()
        held = export.held_in(self.store, user)
        if held and (unsent := self.store.backlog.of(user)):
            held["unsent"] = [{"topic": m.topic, "message": m.body.decode()} for m in unsent]
        if held and (noted := self.store.backlog.memory(user)):
            held["relay"] = orjson.loads(noted)
        return export.of(user, held, self._published(user))

    def is_forgotten(self, decoded: Decoded) -> Array:
        """Return for each event whether it is from before an erasure of its user."""
        events, known = decoded.events, self._forgotten_ms
        return is_cancelled(
            events.users,
            erasure.dated_ms(events.columns),
            self._last_forgetting_ms,
            lambda digests: [known.get(each, 0) for each in digests],
        )

    def forget(self, user: str, now_ms: int) -> bool:
        """Erase a user, note when, and return whether they were known."""
        known = self.export(user) is not None
        time_ms = erasure.erasure_time_ms(now_ms, erasure.latest_event_ms(self.store, user))
        self.store.upgrade()
        self.store.note_forgotten(user, time_ms)
        self._forgotten_ms[digest(user)] = time_ms
        self._last_forgetting_ms = max(self._last_forgetting_ms, time_ms)
        if known:
            self.store.commit(removal := removal_of([user], self.store))
            self._stateful.follow_removal(removal)
        self.store.scrub()
        return known

    def _stored_history(self, user: str) -> History | None:
        return self._stateful.histories([user]).get(user)

    def _published(self, user: str) -> bytes | None:
        """Return the user's latest forecast, unless the privacy rule no longer allows it."""
        json = (self._latest if user in self._latest else self.store.forecasts([user])).get(user)
        if not json:
            return None
        f, crowd = decode_forecast(json), self._stateful.engine.crowd
        own = [(f.at.lat, f.at.lon), *((p.lat, p.lon) for p in f.places if not p.new)]
        if any(p.new and (p.place, p.lat, p.lon) not in crowd.public_spots for p in f.places):
            return None
        # Most zones are near a place that the forecast lists, which saves reading the history.
        if f.zone and not any(is_within_reach(f.zone, *position) for position in own):
            history = self.history(user)
            if not history or UserInCrowd(history, crowd).zone(f.zone) != f.zone:
                return None
        return json
