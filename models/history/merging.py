"""Finding the places of one user that are the same spot, and so are to become one place."""

from collections.abc import Iterator

from roamcast.models.geo import grid
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.history.locate import EDGE_M
from roamcast.models.jit import jit
from roamcast.models.settings import Settings
from roamcast.models.tables import Array

# Two places are one spot once they are within this share of a stay's radius of each other.
SAME_SPOT = 2 / 3

type Merger = tuple[str, PlainSpot]  # The id of a place, and the place that it becomes part of.


def newly_named(history: History, settings: Settings) -> Iterator[Merger]:
    """Yield the places that have had stays, and lie in a named place that has another id.

    Such places are left from before `--places` had that area, or gave it that name.
    """
    if not (named := settings.places):
        return
    errors_m = history.places.rows["error_m"].tolist()
    visits = history.visits.rows
    with_stays = set(visits["place"][visits["stay_s"] >= 0].tolist())
    for row, ((place, lat, lon), error_m) in enumerate(zip(history.spots, errors_m, strict=True)):
        # A place of check-ins alone keeps its own id wherever it lies.
        has_stays = error_m or row in with_stays or place.startswith(grid.CELL_PREFIX)
        if has_stays and place not in named.by_name:
            beyond_m = error_m - 2 * EDGE_M  # A first stay is given the same allowance.
            near = named.near(lat, lon, beyond_m) if beyond_m > 0 else []
            if area := named.at(lat, lon) or next(iter(near), None):
                yield place, (area.name, area.lat, area.lon)


def drawn_together(history: History, settings: Settings) -> Iterator[Merger]:
    """Yield the grid cells whose position has turned out to be that of the current one.

    The more visited place remains, so the other waits until the user is there.
    """
    here, given = history.spots[history.here], history.labels.given
    for row in _lesser_near(history.places.rows, history.here, SAME_SPOT * settings.radius_m):
        place = history.names[row]
        are_told_apart = place in given and here[0] in given
        if place.startswith(grid.CELL_PREFIX) and not are_told_apart:
            yield place, here


@jit
def _lesser_near(places: Array, here: int, radius_m: float) -> list[int]:
    """Return the other rows that are within a distance of one, and have no more visits than it."""
    own = places[here]
    shrink = grid.shrink_at(own.lat)
    return [
        row
        for row, place in enumerate(places)
        if row != here
        and place.visits <= own.visits
        and grid.distance_m(place.lat, place.lon, own.lat, own.lon, shrink) < radius_m
    ]
