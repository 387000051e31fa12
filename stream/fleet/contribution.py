"""What one user adds to the sums over all users."""

from typing import NamedTuple

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.outlook.hazards import EDGES_MIN, EXPLORING
from roamcast.models.outlook.inference import CERTAIN, QUANTILES
from roamcast.models.outlook.model import Prospects
from roamcast.models.outlook.presence import ANYWHERE_ELSE
from roamcast.models.outlook.timeline import ELSEWHERE, MOVING
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.units import SECOND_MS
from roamcast.stream.fleet.personal import Subject, state_of
from roamcast.stream.messages.encoding import decode_enroute, to_datetime, to_epoch_ms
from roamcast.stream.messages.outlooks import UserSummary
from roamcast.stream.messages.schema import MoveKind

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
    labelled: dict[str, bytes]  # The rows of those places that have a label, by that label.
    areas: list[Area]  # An area may be listed more than once.
    loads: Array  # A row of the load's columns for each of `areas`, in units of 1 / `CERTAIN`.


class _Heading(NamedTuple):
    """Says where a user's latest forecast expects them to go."""

    decision: MoveKind | None
    place: str | None
    eta_s: list[int] | None
    zone: tuple[float, float]  # A position in the zone where they would explore.
    p_zone: float  # The chance that an exploration ends in that zone.


def contribution_of(subject: Subject, settings: Settings, now_ms: int) -> Contribution:
    """Work out what a user adds to the fleet now."""
    (user, history, model), renewed_ms = subject, subject.renewed_ms(now_ms)
    found = model.prospects(history, renewed_ms, HORIZONS_MIN)
    spots = [history.spots[row] for row in found.rows.tolist()]
    heading, (place, lat, lon) = _heading(history, found, renewed_ms), history.spots[history.here]
    label_of, approaches = settings.labeller(history.labels), _approaches(spots, found, renewed_ms)
    labelled = history.labels.places.items()
    where = place, label_of(place), lat, lon, to_datetime(history.since_ms)
    next_move = heading.decision, heading.place, heading.place and label_of(heading.place), None
    return Contribution(
        UserSummary(user, state_of(found), *where, None, *next_move),
        renewed_ms,
        subject.leaving_s(found, renewed_ms),
        heading.eta_s,
        approaches,
        {
            label: approaches[at]
            for label, at in labelled
            if at in approaches and label not in history.rows
        },
        *_loads(spots, found, heading, settings),
    )


def areas_of(spot: PlainSpot, settings: Settings) -> list[Area]:
    """Return the areas that a place counts in: its zone, and itself if it is a named place."""
    place, lat, lon = spot
    zone = grid.cell_of(lat, lon, settings.zone_m)
    return [zone, place] if settings.is_named(place) else [zone]


def _heading(history: History, found: Prospects, renewed_ms: int) -> _Heading:
    if found.state == MOVING and history.enroute:
        way = decode_enroute(history.enroute)
        top, zone = way.places[0], ((way.zone.lat, way.zone.lon), way.zone.p or 0.0)
        if way.p_explore > top.p:
            return _Heading("explore", None, None, *zone)
        times_ms = map(to_epoch_ms, (top.eta.p10, top.eta.p50, top.eta.p90))
        eta_s = [max(time_ms - renewed_ms, 0) // SECOND_MS for time_ms in times_ms]
        return _Heading("return", top.place, eta_s, *zone)
    zone = history.spots[history.here][1:], 0.0 if found.state == ELSEWHERE else EXPLORED_NEARBY
    if not history.expected:
        return _Heading(None, None, None, *zone)
    explore, place = history.expected
    return (
        _Heading("explore", None, None, *zone)
        if explore
        else _Heading("return", place, None, *zone)
    )


def _approaches(spots: list[PlainSpot], found: Prospects, renewed_ms: int) -> dict[str, bytes]:
    (names, lats, lons), n = zip(*spots, strict=True), len(spots)
    rows = np.empty(n, APPROACH)
    rows["renewed_ms"], rows["lat"], rows["lon"] = renewed_ms, lats, lons
    rows["quantiles_s"], rows["happened"] = found.quantiles_s[:n], found.happened[:n]
    rows["is_there"] = found.rows == found.state
    return dict(zip(names, rows.view(PACKED_APPROACH).tolist(), strict=True))


def _loads(
    spots: list[PlainSpot], found: Prospects, heading: _Heading, settings: Settings
) -> tuple[list[Area], Array]:
    """Return the areas of some places and of an exploration, with a row of loads for each."""
    n = len(spots)
    loads = np.zeros((n + 1, N_COLUMNS), np.int64)
    loads[:n, NOW] = CERTAIN * (found.rows == found.state)
    loads[:n, EXPECTED:ARRIVING] = found.chances[:, :n].T
    loads[:n, ARRIVING:] = found.happened[:n, _HORIZON_EDGES]
    loads[n, EXPECTED:ARRIVING] = heading.p_zone * found.chances[:, ANYWHERE_ELSE]
    loads[n, ARRIVING:] = heading.p_zone * found.happened[EXPLORING, _HORIZON_EDGES]
    spots = [*spots, ("", *heading.zone)]
    pairs = [(area, row) for row, spot in enumerate(spots) for area in areas_of(spot, settings)]
    return [area for area, _ in pairs], loads[[row for _, row in pairs]]
