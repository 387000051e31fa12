"""What a model may know when it forecasts: one user's history, and the crowd's public places."""

from collections.abc import Iterable
from typing import NamedTuple

from roamcast.models.crowd.crowd import Crowd
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.settings import Settings
from roamcast.models.units import SECOND_MS


class Spot(NamedTuple):
    """A place, by its id and its position."""

    name: str
    lat: float
    lon: float


class PastVisit(NamedTuple):
    """One of a user's visits.

    `spot` is None if the history has since dropped the place, and `left_ms` if no departure was
    seen. `category` is a number that stands for the visit's category, or 0 if it has none.
    """

    spot: Spot | None
    since_ms: int
    left_ms: int | None
    utc_offset_min: int
    explored: bool
    category: int


class Context:
    """A read-only view of one user's history and of the crowd, valid only during one call.

    The user has made at least one visit. The view does not say who they are, so that a model
    keeps what it knows of them in `user_state`, where it is exported and erased with them. Each
    method returns new objects, and each dictionary has its highest count first.

    Attributes:
        user_state: The bytes that the model's `learn_one` last returned for this user, if any.
        user_state_version: The model's `state_version` when it returned them.
    """

    __slots__ = ("_crowd", "_history", "_settings", "user_state", "user_state_version")

    def __init__(
        self, history: History, crowd: Crowd, settings: Settings, version: int, user_state: bytes
    ) -> None:
        self._history, self._crowd, self._settings = history, crowd, settings
        self.user_state_version, self.user_state = version, user_state

    @property
    def here(self) -> Spot:
        """The place of the user's latest visit."""
        return Spot(*self._history.spots[self._history.here])

    @property
    def visit(self) -> PastVisit:
        """The user's latest visit, which has a `left_ms` once they have departed."""
        return self.visits(1)[0]

    @property
    def n_visits(self) -> int:
        """The number of visits that the user has ever made."""
        return self._history.n_visits

    @property
    def exploration_ratio(self) -> float:
        """The share of the user's visits that were to a place that was new to them."""
        return self._history.exploration_ratio

    @property
    def zone_m(self) -> int:
        """The side of a zone, as set by `--zone-m`."""
        return self._settings.zone_m

    @property
    def explore_threshold(self) -> float:
        """The exploration ratio up to which a user should be expected to return."""
        return self._settings.explore_threshold

    def visits(self, last: int | None = None) -> list[PastVisit]:
        """Return the visits that are remembered, or the `last` few of them, oldest first."""
        rows, spots = self._history.visits.rows, self._history.spots
        rows = rows[0 if last is None else max(len(rows) - last, 0) :]
        return [
            PastVisit(
                Spot(*spots[row]) if row >= 0 else None,
                since_ms,
                since_ms + stay_s * SECOND_MS if stay_s >= 0 else None,
                utc_offset_min,
                explored,
                category,
            )
            for _, since_ms, _, stay_s, category, row, utc_offset_min, explored, _ in rows.tolist()
        ]

    def places(self) -> dict[Spot, int]:
        """Return the user's own places, with the number of their visits to each."""
        visits = self._history.places.rows["visits"].tolist()
        return _by_count(zip(self._history.spots, visits, strict=True))

    def own_moves(self) -> dict[Spot, int]:
        """Return the places that the user has gone to next from here, with how often."""
        history = self._history
        moves = history.chain.rows[history.chain.rows["origin"] == history.here]
        return _by_count((history.spots[row], n) for row, n in moves[["target", "count"]].tolist())

    def crowd_moves(self) -> dict[Spot, int]:
        """Return the public places that anyone has gone to next from here, with how often."""
        crowd = self._crowd
        return _by_count(
            (self._as_the_user_has_it(row), returns + explorations)
            for row, returns, explorations in crowd.moves_from(self._history.key).tolist()
            if crowd.spots[row] in crowd.public_spots
        )

    def public_places(self, within_m: float) -> dict[Spot, int]:
        """Return the public places around here, with the number of users who have been to each."""
        _, lat, lon = self.here
        rows = self._crowd.public_rows_near(lat, lon, within_m)
        visitors = self._crowd.places.rows["visitors"][rows].tolist()
        return _by_count(zip(map(self._as_the_user_has_it, rows.tolist()), visitors, strict=True))

    def _as_the_user_has_it(self, crowd_row: int) -> PlainSpot:
        """Return a place of the crowd's, at the user's own position for it if they have been."""
        history, spot = self._history, self._crowd.spots[crowd_row]
        row = history.rows.get(spot[0])
        key = self._crowd.places.rows["key"][crowd_row]
        is_own = row is not None and history.places.rows["key"][row] == key
        return history.spots[row] if row is not None and is_own else spot


def packed_tables(context: Context) -> tuple[History, Crowd]:
    """Return the tables behind a view, for the built-in models, whose compiled loops read them.

    This is not part of the Python API: the tables change between releases.
    """
    return context._history, context._crowd


def _by_count(counts: Iterable[tuple[PlainSpot, int]]) -> dict[Spot, int]:
    # Ties go by name, since the order of the crowd's rows changes with a restart.
    return {Spot(*spot): n for spot, n in sorted(counts, key=lambda item: (-item[1], item[0]))}
