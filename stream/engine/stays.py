"""A user's stays as they are finally known, from their history or from all that was announced."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from roamcast.models.history.history import History
from roamcast.models.settings import Labeller, Settings
from roamcast.models.units import SECOND_MS
from roamcast.stream.engine.records import Departure, visit_id
from roamcast.stream.messages.encoding import to_datetime, to_epoch_ms
from roamcast.stream.messages.schema import Correction, OwnPlace, Stay, Visit


def remembered(user: str, history: History, settings: Settings) -> list[Stay]:
    """Return the visits that a history remembers, oldest first."""
    stays, label_of = [], settings.labeller(history.labels)
    for _, since_ms, unknown_s, stay_s, _, row, _, explored, late in history.visits.rows.tolist():
        place, lat, lon = history.spots[row] if row >= 0 else (None, None, None)
        until = to_datetime(since_ms + stay_s * SECOND_MS) if stay_s >= 0 else None
        announced = None if late else to_datetime(since_ms + unknown_s * SECOND_MS)
        where = place, place and label_of(place), lat, lon
        when = to_datetime(since_ms), until
        stays.append(Stay(user, *where, *when, "explore" if explored else "return", announced))
    return stays


def own_places(history: History, settings: Settings) -> list[OwnPlace]:
    """Return the places that a history remembers, the most visited first."""
    label_of, visits = settings.labeller(history.labels), history.places.rows["visits"].tolist()
    places = (
        OwnPlace(place, label_of(place), lat, lon, n)
        for (place, lat, lon), n in zip(history.spots, visits, strict=True)
    )
    return sorted(places, key=lambda place: -place.visits)


class Ledger:
    """Follows the engine's news, and so knows every stay, however many a history has dropped.

    Attributes:
        visits: The record that announced each visit, by its id, unless it has been retracted.
        stays: Each stay, by the id of its visit. A merger of places does not change that key.
    """

    def __init__(self) -> None:
        self.visits: dict[str, Visit] = {}
        self.stays: dict[str, Stay] = {}
        self._keys_at: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        self._keys_by_merged_id: dict[str, str] = {}

    def follow(self, news: Iterable[Visit | Departure | Correction]) -> None:
        """Take in arrivals, departures and corrections, in the order in which they happened."""
        for record in news:
            if isinstance(record, Visit):
                self.visits[record.id] = record
                self._enter(record.id, record).announced = record.time
                continue
            key = self._keys_by_merged_id.get(record.visit_id, record.visit_id)
            if isinstance(record, Departure):
                if stay := self.stays.get(key):
                    stay.until = to_datetime(record.left_ms)
            elif record.was:
                self._merge(record.user, record.was, record.place)
            elif record.kind == "retracted":
                self.stays.pop(key, None)
                self.visits.pop(key, None)
            else:
                was = self.stays.pop(key, None)
                now = visit_id(record.user, to_epoch_ms(record.since), record.place)
                stay = self._enter(self._keys_by_merged_id.get(now, now), record)
                stay.until, stay.announced = record.until, was.announced if was else None

    def final(self, labeller_of: Callable[[str], Labeller]) -> list[Stay]:
        """Return the stays in the order of their starts, each at its place's latest position.

        `labeller_of` gives the labels that a user's places have in the end.
        """
        stays = sorted(self.stays.values(), key=lambda stay: stay.since)
        positions = {(stay.user, stay.place): (stay.lat, stay.lon) for stay in stays}
        labellers = {user: labeller_of(user) for user in {stay.user for stay in stays}}
        for stay in stays:
            stay.lat, stay.lon = positions[stay.user, stay.place]
            stay.label = stay.place and labellers[stay.user](stay.place)
        return stays

    def _enter(self, key: str, r: Visit | Correction) -> Stay:
        self._keys_at[r.user, r.place].append(key)
        self.stays[key] = Stay(r.user, r.place, None, r.lat, r.lon, r.since, None, r.move, None)
        return self.stays[key]

    def _merge(self, user: str, old: str, new: str) -> None:
        keys = self._keys_at[user, new]
        keys += self._keys_at.pop((user, old), ())
        stays = {key: self.stays[key] for key in keys if key in self.stays}
        for n, (key, stay) in enumerate(sorted(stays.items(), key=lambda item: item[1].since)):
            stay.place, stay.move = new, "return" if n else stay.move
            self._keys_by_merged_id[visit_id(user, to_epoch_ms(stay.since), new)] = key
