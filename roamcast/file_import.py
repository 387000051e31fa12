"""Learning old traces into the state file of a `serve` that is not running."""

import polars as pl

from roamcast.models.registry import host_for
from roamcast.models.settings import Settings
from roamcast.state.sqlite import SqliteStore
from roamcast.state.store import digest
from roamcast.stream.engine.announcer import BatchModel
from roamcast.stream.engine.embedded import EmbeddedEngine
from roamcast.traces.rejections import RejectionLog


class FileImport:
    """Does for a state file what `Backfill` does for Redis."""

    def __init__(
        self,
        settings: Settings,
        store: SqliteStore,
        hgarn: BatchModel | None = None,
        announces_enroute: bool = False,
    ) -> None:
        models = [host_for(settings)]
        self.engine = EmbeddedEngine(store, settings, models, hgarn, announces_enroute)
        self._forgotten_ms = store.forgotten_ms()

    def admit(self, rows: pl.DataFrame, rejections: RejectionLog) -> pl.DataFrame:
        """Return the rows that no erasure has cancelled."""
        users = rows["user"].unique().to_list()
        times_ms = [self._forgotten_ms.get(digest(user), 0) for user in users]
        return rejections.without_forgotten(rows, users, times_ms)

    def finish(self) -> None:
        """Store all that has not been stored yet."""
        self.engine.commit()
