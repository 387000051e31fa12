"""Where each user really was at any time, and what simple rules make of their earlier days."""

from typing import NamedTuple

import numpy as np
import polars as pl

from roamcast.models.tables import Array
from roamcast.models.tracking.stays import MAX_SILENCE_MS
from roamcast.models.units import DAY_MS

AWAY = -1  # This stands for the place of a user who is not in a stay.
MAX_DAYS = 365  # The rules look this far back.


class Whereabouts(NamedTuple):
    """Holds one user's visits as they finally stood. A place is an index into `names`."""

    names: list[str]
    places: Array
    since_ms: Array
    left_ms: Array
    announced_ms: Array

    @classmethod
    def of_each(cls, visits: pl.DataFrame) -> dict[str, Whereabouts]:
        """Return each user's whereabouts, from a table that `with_ends` returned."""
        found = {}
        for (user,), own in visits.sort("time").partition_by("user", as_dict=True).items():
            names, places = np.unique(own["place"].to_numpy(), return_inverse=True)
            times_ms = own.select("time", "left", "announced").to_numpy().T
            found[user] = cls(names.tolist(), places, *times_ms)
        return found

    def named(self, places: Array) -> pl.Series:
        """Return the ids of some places, with null for `AWAY`."""
        return pl.Series([*self.names, None], dtype=pl.String).gather(places)

    def at(self, times_ms: Array) -> Array:
        """Return the place at each time."""
        visit = self.since_ms.searchsorted(times_ms, "right") - 1
        return np.where((visit >= 0) & (times_ms < self.left_ms[visit]), self.places[visit], AWAY)

    def is_known_at(self, times_ms: Array | int) -> Array:
        """Tell for each time whether anything is known of the user then.

        Nothing is after their last visit, nor in a gap between visits that is too long for a stay.
        """
        visit = self.since_ms.searchsorted(times_ms, "right") - 1
        gap_ms = self.since_ms.take(visit + 1, mode="clip") - self.left_ms[visit]
        is_on_a_trip = (visit < len(self.places) - 1) & (gap_ms <= MAX_SILENCE_MS)
        return np.asarray((visit >= 0) & ((times_ms < self.left_ms[visit]) | is_on_a_trip))

    def usual_at(self, times_ms: Array) -> Array:
        """Return where the user most often was at each time of day, on the days before it."""
        days, rows = np.zeros((len(times_ms), len(self.names) + 1), np.int16), range(len(times_ms))
        for ago_ms in self._days_before(times_ms):
            days[rows, self.at(times_ms - ago_ms)] += 1
        return np.asarray(days[:, :AWAY].argmax(1))

    def arrives(self, place: str, after_ms: Array, until_ms: Array) -> Array:
        """Tell for each span of time whether the user arrived at a place in it.

        A visit that had begun before the span, but had yet to be announced, counts too.
        """
        is_there = self.places == (self.names.index(place) if place in self.names else AWAY)
        begun = self.since_ms[is_there].searchsorted(until_ms, "right")
        return np.asarray(
            begun > np.sort(self.announced_ms[is_there]).searchsorted(after_ms, "right")
        )

    def usually_arrives(self, place: str, after_ms: Array, until_ms: Array) -> Array:
        """Return the share of earlier days on which `arrives` held at the same time of day."""
        hits, days = np.zeros((2, len(after_ms)))
        for ago_ms in self._days_before(after_ms):
            hits += self.arrives(place, after_ms - ago_ms, until_ms - ago_ms)
            days += self.is_known_at(until_ms - ago_ms)
        return np.asarray((hits / days.clip(1)).clip(0, 1))

    def _days_before(self, times_ms: Array) -> range:
        days = min((times_ms.max() - self.since_ms[0]) // DAY_MS + 1, MAX_DAYS)
        return range(DAY_MS, days * DAY_MS + 1, DAY_MS)


def with_ends(visits: pl.DataFrame) -> pl.DataFrame:
    """Give every visit a time `left`: if none was seen, the next one's start, or else its own."""
    return visits.with_columns(pl.coalesce("left", pl.col("time").shift(-1).over("user"), "time"))
