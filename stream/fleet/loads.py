"""The load of each area, as the sum of what users add to it."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from roamcast.models.errors import BadRequest
from roamcast.models.geo import grid
from roamcast.models.outlook.inference import CERTAIN
from roamcast.models.settings import Settings
from roamcast.models.tables import Array, Table
from roamcast.stream.fleet.contribution import (
    ARRIVING,
    EXPECTED,
    HORIZONS_MIN,
    N_COLUMNS,
    NOW,
    Area,
)
from roamcast.stream.fleet.paging import Pages
from roamcast.stream.fleet.personal import check_within
from roamcast.stream.messages.encoding import to_datetime
from roamcast.stream.messages.outlooks import AreaLoad, AreaPage

# A load is shared only if this many users are in its area, or are expected there.
SHARED_USERS = 5
_ENTRIES = N_COLUMNS  # One more column counts the contributions, so that an area leaves with them.

type _Description = tuple[str, str | None, float, float, int | None]  # `AreaLoad`'s first fields.


class Loads:
    """Sums users' loads by area. The sums are of whole numbers, and so exact in any order."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._sums = settings, Table(np.empty((0, N_COLUMNS + 1), np.int64))
        self._rows: dict[Area, int] = {}
        self._rows_by_id = Pages[int]()
        self._described: dict[int, _Description] = {}
        self._free_rows: list[int] = []

    def add(self, areas: Sequence[Area], loads: Array, sign: int = 1) -> None:
        """Add a row of loads to each area, or take them away again if `sign` is -1."""
        rows = [self._rows[area] if area in self._rows else self._open(area) for area in areas]
        np.add.at(self._sums.rows[:, :_ENTRIES], rows, sign * loads)
        np.add.at(self._sums.rows[:, _ENTRIES], rows, sign)
        for i in (self._sums.rows[rows, _ENTRIES] == 0).nonzero()[0].tolist():
            if self._rows.pop(areas[i], None) is not None:
                self._rows_by_id.remove(self._described.pop(rows[i])[0])
                self._free_rows.append(rows[i])

    def page(self, now_ms: int, within_min: int, after: str, limit: int | None) -> AreaPage:
        """Return the loads of up to `limit` areas whose ids follow `after`."""
        ids, following = self._rows_by_id.page(after, limit)
        rows = list(map(self._rows_by_id.__getitem__, ids))
        return AreaPage(to_datetime(now_ms), self._records(rows, now_ms, within_min), following)

    def busiest(self, now_ms: int, within_min: int, limit: int) -> list[AreaLoad]:
        """Return the loads of the areas that have or expect the most users."""
        users = self._sums.rows[:, :ARRIVING].max(1)
        rows = (-users).argsort(kind="stable")[:limit]
        return self._records(rows[users[rows] > 0].tolist(), now_ms, within_min)

    def shared(self, now_ms: int) -> list[AreaLoad]:
        """Return the loads at every horizon that are of enough users to be shared."""
        loads, sums = [], self._sums.rows
        for i, within_min in enumerate(HORIZONS_MIN):
            is_busy = np.maximum(sums[:, NOW], sums[:, EXPECTED + i]) >= SHARED_USERS * CERTAIN
            loads += self._records(is_busy.nonzero()[0].tolist(), now_ms, within_min)
        loads = [a if (a.now or 0) >= SHARED_USERS else replace(a, now=None) for a in loads]
        return sorted(loads, key=lambda load: (load.area, load.within_min))

    def _open(self, area: Area) -> int:
        """Give an area a row of sums."""
        row = self._free_rows.pop() if self._free_rows else self._sums.append(0)
        self._rows[area], self._described[row] = row, describe(area, self._settings)
        return self._rows_by_id.put(self._described[row][0], row)

    def _records(self, rows: list[int], now_ms: int, within_min: int) -> list[AreaLoad]:
        check_within(within_min)
        if within_min not in HORIZONS_MIN:
            raise BadRequest(f"`within_min` must be one of {', '.join(map(str, HORIZONS_MIN))}")
        i, time, suffix = (
            HORIZONS_MIN.index(within_min),
            to_datetime(now_ms),
            f"/{now_ms}/{within_min}",
        )
        sums = self._sums.rows[rows][:, [NOW, EXPECTED + i, ARRIVING + i]] / CERTAIN
        return [
            AreaLoad(where[0] + suffix, *where, time, within_min, int(now), expected, arrivals)
            for where, (now, expected, arrivals) in zip(
                map(self._described.__getitem__, rows), sums.tolist(), strict=True
            )
        ]


def describe(area: Area, settings: Settings) -> _Description:
    """Return an area's id, label, centre and side. The two kinds of id cannot be the same."""
    if isinstance(area, int):
        name = grid.name_of(area).replace(grid.CELL_PREFIX, f"zone-{settings.zone_m}-")
        return name, None, *grid.centre_of(area, settings.zone_m), settings.zone_m
    assert settings.places
    place = settings.places.by_name[area]
    return f"place-{area}", area, place.lat, place.lon, None
