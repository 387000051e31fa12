"""A user's stays as they are finally known, from their history or from all that was announced."""

from collections.abc import Iterable

from roamcast.models.history.history import History
from roamcast.models.settings import Settings
from roamcast.models.units import SECOND_MS
from roamcast.stream.engine.records import Departure, visit_id
from roamcast.stream.messages.encoding import to_datetime, to_epoch_ms
from roamcast.stream.messages.schema import Correction, Stay, Visit


def remembered(user: str, history: History, settings: Settings) -> list[Stay]:
    """Return the visits that a history remembers, oldest first."""
    stays = []
    for _, since_ms, unknown_s, stay_s, _, row, _, explored, late in history.visits.rows.tolist():
        place, lat, lon = history.spots[row] if row >= 0 else (None, None, None)
        until = to_datetime(since_ms + stay_s * SECOND_MS) if stay_s >= 0 else None
        announced = None if late else to_datetime(since_ms + unknown_s * SECOND_MS)
        where = place, settings.label_of(place), lat, lon
        when = to_datetime(since_ms), until
        stays.append(Stay(user, *where, *when, "explore" if explored else "return", announced))
    return stays


class Ledger:
    """Follows the engine's news, and so knows every stay, however many a history has dropped.

    Attributes:
        visits: The record that announced each visit, by its id, unless it has been retracted.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.visits: dict[str, Visit] = {}
        self.stays: dict[str, Stay] = {}

    def follow(self, news: Iterable[Visit | Departure | Correction]) -> None:
        """Take in arrivals, departures and corrections, in the order in which they happened."""
        for record in news:
            if isinstance(record, Departure):
                if stay := self.stays.get(record.visit_id):
                    stay.until = to_datetime(record.left_ms)
            elif isinstance(record, Visit):
                self.visits[record.id] = record
                self.stays[record.id] = self._stay(record)
                self.stays[record.id].announced = record.time
            elif record.kind == "retracted":
                self.stays.pop(record.visit_id, None)
                self.visits.pop(record.visit_id, None)
            else:
                stay, was = self._stay(record), self.stays.pop(record.visit_id, None)
                stay.until, stay.announced = record.until, was.announced if was else None
                self.stays[visit_id(stay.user, to_epoch_ms(stay.since), record.place)] = stay

    def final(self) -> list[Stay]:
        """Return the stays in the order of their starts, each at its place's latest position."""
        stays = sorted(self.stays.values(), key=lambda stay: stay.since)
        positions = {(stay.user, stay.place): (stay.lat, stay.lon) for stay in stays}
        for stay in stays:
            stay.lat, stay.lon = positions[stay.user, stay.place]
        return stays

    def _stay(self, r: Visit | Correction) -> Stay:
        label = self._settings.label_of(r.place)
        return Stay(r.user, r.place, label, r.lat, r.lon, r.since, None, r.move, None)
