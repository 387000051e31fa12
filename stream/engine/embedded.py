"""The engine on SQLite, with no Kafka and no Redis: for `serve`, and for the Python API."""

from typing import TYPE_CHECKING, Any

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History
from roamcast.models.settings import Settings
from roamcast.state.hgarn import HgarnUserState
from roamcast.state.sqlite import SqliteStore
from roamcast.stream.admin import erasure, export
from roamcast.stream.engine.core import Output
from roamcast.stream.engine.stateful import CACHED_HISTORIES, StatefulEngine
from roamcast.stream.messages.events import Events

if TYPE_CHECKING:
    from roamcast.stream.hgarn.engine import HgarnEngine


class EmbeddedEngine:
    def __init__(
        self, store: SqliteStore, settings: Settings, hgarn: "HgarnEngine | None" = None
    ) -> None:
        store.check(settings.visit_rule)
        store.use_with(settings.options)
        self.store, self.settings, self.hgarn = store, settings, hgarn
        self.resume()

    def resume(self) -> None:
        """Drop what has not been committed."""
        crowd = Crowd()
        crowd.absorb(self.store.share())
        self._stateful = StatefulEngine(self.store, self.settings, crowd)
        self._latest: dict[str, bytes] = {}  # forecasts, since the last commit
        self._memories: dict[
            str, HgarnUserState
        ] = {}  # not stored: HGARN rebuilds them from histories

    def process(self, events: Events) -> Output:
        if self._stateful.is_full:
            self.commit()
        self._stateful.trackers.load(events.users)
        output = self._stateful.process(events)
        self._latest.update(output.forecasts)
        self._latest.update(dict.fromkeys(output.undone, b""))
        if self.hgarn and output.visits:
            if len(self._memories) > CACHED_HISTORIES:
                self._memories.clear()
            self.hgarn.add_to(output, self._memories, self._stateful.histories)
        return output

    def commit(self) -> None:
        self.store.commit(self._stateful.changes(), self._latest)
        self._latest = {}

    def history(self, user: str) -> History | None:
        return self._stateful.histories([user]).get(user)

    def forecast(self, user: str, at_ms: int = 0) -> bytes | None:
        """The user's latest; or where they would go if they moved at that time."""
        if not at_ms and (latest := self._published(user)):
            return latest
        history = self.history(user)
        return self._stateful.engine.answer(user, history, at_ms) if history else None

    def export(self, user: str) -> dict[str, Any] | None:
        self.commit()
        held = export.held_in(self.store, user)
        return export.of(user, held, self._published(user))

    def forget(self, user: str) -> bool:
        """Returns whether the user was known."""
        known = self.export(user) is not None
        if known:
            try:
                self.store.commit(erasure.without([user], self.store), {})
            finally:
                self.resume()
        self.store.scrub()
        return known

    def _published(self, user: str) -> bytes | None:
        return (self._latest if user in self._latest else self.store.forecasts([user])).get(user)
