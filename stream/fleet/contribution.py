"""What one user adds to the sums over all users."""

from typing import NamedTuple

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.outlook.hazards import EDGES_MIN, EXPLORING
from roamcast.models.outlook.inference import CERTAIN, QUANTILES
from roamcast.models.outlook.presence import ANYWHERE_ELSE
from roamcast.models.outlook.timeline import ELSEWHERE, MOVING
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.units import SECOND_MS
from roamcast.stream.fleet.personal import Subject, leaving_s, state_of
from roamcast.stream.messages.encoding import decode_enroute, to_datetime, to_epoch_ms
from roamcast.stream.messages.outlooks import UserSummary

HORIZONS_MIN = 15, 30, 60  # The times ahead for which areas' loads are kept.
# The columns of an area's load. Its expected users and its arrivals have one for each horizon.
NOW, EXPECTED, ARRIVING, N_COLUMNS = 0, 1, 1 + len(HORIZONS_MIN), 1 + 2 * len(HORIZONS_MIN)
# About this share of explorations end in the zone that they begin in.
EXPLORED_NEARBY = 0.2
# One user's prospects of reaching one place.
APPROACH = np.dtype(
    [
        ("renewed_ms", "i8"),  # The time from which `quantiles_s` and `happened` count.
        ("lat", "f8"),
        ("lon", "f8"),
        ("quantiles_s", "i4", len(QUANTILES)),
        ("is_there", "?"),
        ("happened", "u2", len(EDGES_MIN)),
    ]
)
PACKED_APPROACH = np.dtype(f"V{APPROACH.itemsize}")  # Such a row as bytes, which copy quicker.
_HORIZON_EDGES = EDGES_MIN.searchsorted(HORIZONS_MIN)

type Area = int | str  # The cell of a zone, or the name of a named place.


class Contribution(NamedTuple):
    """Holds one user's part of the fleet's lists and sums."""

    summary: UserSummary  # Its `leave` and `eta` are left out, since they depend on the time.
    renewed_ms: int
    leave_s: list[int] | None  # Quantiles in seconds from `renewed_ms`.
    eta_s: list[int] | None
    approaches: dict[str, bytes]  # An `APPROACH` row for each of the user's likeliest places.
    areas: list[Area]  # An area may be listed more than once.
    loads: Array  # A row of the load's columns for each of `areas`, in units of 1 / `CERTAIN`.


def contribution_of(subject: Subject, settings: Settings, now_ms: int) -> Contribution:
    """Work out what a user adds to the fleet now."""
    (user, history, model), renewed_ms = subject, subject.renewed_ms(now_ms)
    found = model.prospects(history, renewed_ms, HORIZONS_MIN)
    spots, n = [history.spots[row] for row in found.rows.tolist()], len(found.rows)
    names, lats, lons = zip(*spots, strict=True)
    approaches = np.empty(n, APPROACH)
    approaches["renewed_ms"], approaches["lat"], approaches["lon"] = renewed_ms, lats, lons
    approaches["quantiles_s"], approaches["happened"] = found.quantiles_s[:n], found.happened[:n]
    approaches["is_there"] = is_there = found.rows == found.state

    place, lat, lon = history.spots[history.here]
    explore, next_place = history.expected or (None, "")
    zone, eta_s = (lat, lon, EXPLORED_NEARBY * (found.state != ELSEWHERE)), None
    if found.state == MOVING and history.enroute:
        way = decode_enroute(history.enroute)
        top, zone = way.places[0], (way.zone.lat, way.zone.lon, way.zone.p or 0.0)
        explore, next_place = way.p_explore > top.p, top.place
        times_ms = map(to_epoch_ms, (top.eta.p10, top.eta.p50, top.eta.p90))
        eta_s = [max(time_ms - renewed_ms, 0) // SECOND_MS for time_ms in times_ms]

    loads = np.zeros((n + 1, N_COLUMNS), np.int64)
    loads[:n, NOW], loads[:n, EXPECTED:ARRIVING] = CERTAIN * is_there, found.chances[:, :n].T
    loads[:, ARRIVING:] = found.happened[: EXPLORING + 1, _HORIZON_EDGES]
    loads[n, EXPECTED:ARRIVING] = found.chances[:, ANYWHERE_ELSE]
    loads[n] = loads[n] * zone[2]
    positions = zip((*lats, zone[0]), (*lons, zone[1]), strict=True)
    areas: list[Area] = [grid.cell_of(*position, settings.zone_m) for position in positions]
    if named := [i for i, name in enumerate(names) if settings.label_of(name)]:
        areas, loads = areas + [names[i] for i in named], np.concatenate([loads, loads[named]])

    where = place, settings.label_of(place), lat, lon, to_datetime(history.since_ms)
    decision = None if explore is None else "explore" if explore else "return"
    return Contribution(
        UserSummary(user, state_of(found), *where, None, decision, next_place or None, None),  # type: ignore[arg-type]
        renewed_ms,
        leaving_s(history, found),
        eta_s,
        dict(zip(names, approaches.view(PACKED_APPROACH).tolist(), strict=True)),
        areas,
        loads,
    )
