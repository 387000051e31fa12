"""A user's history: their places, recent visits and transitions, each in a bounded table."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace

from roamcast.models.geo import grid, localtime
from roamcast.models.history import roles
from roamcast.models.history.arrival import Arrival, Step, category_key, place_key
from roamcast.models.history.dropped import DroppedPlaces
from roamcast.models.history.labels import NO_LABELS, Labels
from roamcast.models.history.late import LateEvents
from roamcast.models.history.purpose import Ieip, Stmp
from roamcast.models.history.route import ROUTE_POINT, Route
from roamcast.models.history.transitions import TRANSITION, merged, recount
from roamcast.models.jit import jit
from roamcast.models.tables import Array, Table
from roamcast.models.tracking.stays import MAX_SILENCE_MS
from roamcast.models.units import DAY_MS, SECOND_MS

KEPT_VISITS = 512  # The number of latest visits that a history always keeps.
SPARE_VISITS = 32  # Old visits are dropped this many at a time, so that the table is seldom copied.
MAX_PLACES = 384
MAX_NAME_BYTES = 10_000  # Places are also dropped once their ids together take more than this.
# To keep a history under 64 kB, both limits and the route's fall as it remembers more dropped
# places. They would reach 0 at this many, which is well over what it can remember.
NO_ROOM_DROPPED = 37_000
MAX_TRANSITIONS = 768
KEPT_OUTCOMES = 10
KEPT_SHARE = 0.75  # The share of its rows that a full table of places or transitions keeps.
# A stay is given up once no fix has been noted for this long. One a day is, while any come.
GIVEN_UP_MS = MAX_SILENCE_MS + DAY_MS

# A place's id, latitude and longitude. A named tuple would take several times as long to make.
type PlainSpot = tuple[str, float, float]
type ModelState = tuple[int, bytes]  # A model's `state_version`, and the bytes it wrote.
# Whether a forecast expected an exploration, and the id of its likeliest place.
type Expectation = tuple[bool, str]
# When a visit began, and whether the forecast before it had the right place and the right decision.
type Outcome = tuple[int, bool, bool]

OWN_PLACE = np.dtype(
    [
        ("key", "i8"),  # The `place_key`, which identifies the place across users.
        ("lat", "f8"),  # The position of the place. That of a grid cell improves with its stays.
        ("lon", "f8"),
        ("category", "i4"),  # The `category_key` of the first visit.
        ("visits", "u4"),  # How many visits the user has made to the place.
        ("last", "u4"),  # The number of the latest of them. A user's visits are numbered from 1.
        ("error_m", "u2"),  # How far off the position may be.
        ("role", "u1"),  # Whether the user lives there, as one of the numbers in `roles`.
    ]
)
VISIT = np.dtype(
    [
        ("key", "i8"),  # The `place_key`, which remains after the place has been dropped.
        ("since_ms", "i8"),  # When the visit began.
        ("unknown_s", "i4"),  # How long the visit had lasted when it became certain.
        ("stay_s", "i4"),  # How long it lasted in all, or -1 until a departure is seen.
        ("category", "i4"),  # The `category_key` of the visit.
        ("place", "i2"),  # The row of its place, or -1 once that has been dropped.
        ("utc_offset_min", "i2"),  # The offset of local time when the visit began.
        ("explored", "?"),  # Whether the place was new to the user.
        ("found_late", "?"),  # Whether late events showed the visit, and it was never announced.
    ]
)


@dataclass(slots=True)
class History:
    """Holds all that is remembered of one user's visits, in a bounded size."""

    names: list[str] = field(default_factory=list)  # The id of the place in each row.
    places: Table = field(default_factory=lambda: Table(np.empty(0, OWN_PLACE)))
    chain: Table = field(default_factory=lambda: Table(np.empty(0, TRANSITION)))
    visits: Table = field(default_factory=lambda: Table(np.empty(0, VISIT)))
    dropped: DroppedPlaces = field(default_factory=DroppedPlaces)  # What `places` had no room for.
    n_visits: int = 0  # The number of visits ever made, including those that have been dropped.
    n_explorations: int = 0
    stmp: Stmp = field(default_factory=Stmp)
    ieip: Ieip = field(default_factory=Ieip)
    expected: Expectation | None = None
    # A presumed stay. It joins the tables once it is certain, so that nothing has to be unlearned.
    presumed: Step | None = None
    expected_if_presumed: Expectation | None = None
    departed_ms: int = 0  # When the end of the current visit was announced, or 0 if it was not.
    is_resumed: bool = False  # Whether the current visit went on after its end was announced.
    late: LateEvents = field(default_factory=LateEvents)
    revision: int = 0  # How many times late events or a merger have changed the visits.
    route: Route = field(default_factory=lambda: Route(np.empty(0, ROUTE_POINT)))
    enroute: bytes = b""  # The JSON of the forecast at the latest waypoint, while its trip lasts.
    # The state that each model keeps for this user, by the model's name.
    model_states: dict[str, ModelState] = field(default_factory=dict)
    seen_ms: int = 0  # The time of a fix during a stay, of which about one a day is noted.
    labels: Labels = NO_LABELS
    areas_checksum: int = 0  # That of the named places which the user's places were compared with.
    outcomes: tuple[Outcome, ...] = ()  # Those of the latest moves that had a forecast.

    # These fields are derived from the tables, and are kept because they are quicker to read.
    rows: dict[str, int] = field(init=False)  # The row of each place, by its id.
    spots: list[PlainSpot] = field(init=False)  # The id and position of the place in each row.
    here: int = field(init=False, default=-1)  # The row of the current visit's place.
    key: int = field(init=False, default=0)  # The key of that place.
    since_ms: int = field(init=False, default=0)  # When the current visit began.
    known_ms: int = field(init=False, default=0)  # When the current visit became certain.
    left_ms: int = field(init=False, default=0)  # When it ended, or 0 if that has not been seen.
    utc_offset_min: int = field(init=False, default=0)  # Its offset of local time.
    _name_bytes: int = field(init=False)
    # How often the current visit has resumed from far away. It only warns, and so is not stored.
    jumps_back: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self._index_names()
        self._read_latest_visit()

    @property
    def is_staying(self) -> bool:
        """Whether the current visit is a stay that was found in fixes, and has not ended."""
        return not self.left_ms and self.known_ms > self.since_ms

    @property
    def trip_start_ms(self) -> int:
        """When the user was seen to leave their latest visit, or checked in there, or else 0."""
        if self.left_ms:
            return self.left_ms if self.departed_ms else 0
        return 0 if self.is_staying else self.since_ms

    @property
    def is_on_the_way(self) -> bool:
        """Whether a trip from the latest visit has had a waypoint."""
        return 0 < self.trip_start_ms <= self.route.latest()[0]

    @property
    def heard_ms(self) -> int:
        """The latest time at which the user is known to have reported, to within a day."""
        return max(self.known_ms, self.seen_ms, self.route.latest()[0])

    @property
    def latest_enroute(self) -> bytes | None:
        """The JSON of the latest forecast on the way, or None if no trip is under way."""
        return None if self.presumed else self.enroute or None

    @property
    def exploration_ratio(self) -> float:
        """The share of the user's visits that were explorations. There must have been a visit."""
        return self.n_explorations / self.n_visits

    @property
    def is_full_of_places(self) -> bool:
        """Whether the table of places is full."""
        room = self._room
        return len(self.names) >= room * MAX_PLACES or self._name_bytes > room * MAX_NAME_BYTES

    @property
    def is_full_of_visits(self) -> bool:
        """Whether the table of visits is full."""
        return len(self.visits.rows) == KEPT_VISITS + SPARE_VISITS

    @property
    def _room(self) -> float:
        """The share of their limits that the places and the route may use."""
        return 1 - len(self.dropped.entries) / NO_ROOM_DROPPED

    def copy(self) -> History:
        """Return a copy that shares nothing that either of the two would change."""
        new = copy.copy(self)
        new.names, new.rows, new.spots = self.names.copy(), self.rows.copy(), self.spots.copy()
        new.places, new.chain, new.visits = (
            self.places.copy(),
            self.chain.copy(),
            self.visits.copy(),
        )
        new.stmp, new.ieip, new.late = self.stmp.copy(), self.ieip.copy(), self.late.copy()
        new.route, new.model_states = self.route.copy(), self.model_states.copy()
        return new

    def with_presumed(self) -> History:
        """Return a copy in which the presumed stay has begun."""
        new, step = self.copy(), self.presumed
        if step and (arrival := self.recognise(step)):
            new.arrive(arrival, step.error_m)
        new.presumed, new.expected = None, self.expected_if_presumed
        return new

    def has_place_near(self, lat: float, lon: float, radius_m: float) -> bool:
        """Tell whether one of the user's places lies within a distance of a point."""
        _, here_lat, here_lon = self.spots[self.here]
        if (abs(lat - here_lat) + abs(lon - here_lon)) * grid.M_PER_DEGREE < radius_m:
            return True  # The current place is the usual one, and saves a scan of the others.
        return _has_near(self.places.rows, lat, lon, radius_m)

    def row_of(self, place: str) -> int:
        """Return the row of the place that has an id or a label, or -1 if none has."""
        rows = self.rows
        return rows[place] if place in rows else rows.get(self.labels.places.get(place, ""), -1)

    def judge_labels(self) -> None:
        """Decide afresh which places are the user's home and work."""
        self.labels = self.labels.judged(self.names, self.visits.rows)

    def drop_stray_names(self) -> None:
        """Drop the names of places that have turned out never to have been visited."""
        presumed = [self.presumed.place or ""] if self.presumed else []
        self.labels = self.labels.only_of({*self.rows, *presumed})

    def recognise(self, step: Step) -> Arrival | None:
        """Return the visit that a located step begins, or None if it repeats the current one.

        The history does not change.
        """
        name = step.place or ""
        if is_known := name in self.rows:
            _, lat, lon = self.spots[self.rows[name]]
        else:
            lat, lon = round(step.lat, 6), round(step.lon, 6)
        key = place_key(name, lat, lon)
        if step.since_ms == self.since_ms:
            visits = self.visits.rows
            if key in visits["key"][visits["since_ms"] == step.since_ms]:
                return None
        offset_min = step.utc_offset_min
        if offset_min is None:
            offset_min = localtime.utc_offset_min(lat, lon, step.since_ms)
        explored = not is_known and name not in self.dropped
        return Arrival(
            name, lat, lon, step.category, step.since_ms, step.time_ms, offset_min, explored, key
        )

    def drop_places(self) -> None:
        """Drop the least used places, and remember only that the user has been to them."""
        is_named = np.array([name in self.labels.shown for name in self.names])
        keep = self._worth_keeping(self.places, "visits", is_named)
        self.dropped = self.dropped.including(self.names[row] for row in np.flatnonzero(~keep))
        self._keep_places(keep)
        self.route.trim(self._room)

    def drop_visits(self) -> None:
        """Drop the oldest `SPARE_VISITS` visits."""
        self.visits = Table(self.visits.rows[SPARE_VISITS:].copy())

    def arrive(self, visit: Arrival, error_m: float = 0.0) -> None:
        """Record the beginning of a visit, and drop old rows from any table that is full.

        `error_m` is how far off the position may be, if the place is a new one.
        """
        name, lat, lon, _, since_ms, time_ms, utc_offset_min, explored, key = astuple(visit)
        category = category_key(visit.category)
        while name not in self.rows and self.is_full_of_places:
            self.drop_places()
        if self.is_full_of_visits:
            self.drop_visits()
        row = self.rows.get(name)
        if row is None:
            row = self._add_place(name, (key, lat, lon, category, 0, 0, int(error_m), 0))
        self.n_visits += 1
        self.n_explorations += explored
        if _count_visit(self.places.rows, self.chain.rows, self.here, row, self.n_visits):
            if len(self.chain.rows) == MAX_TRANSITIONS:
                self.chain = Table(self.chain.rows[self._worth_keeping(self.chain, "count")])
            self.chain.append((self.here, row, 1, self.n_visits))
        unknown_s = _seconds(time_ms - since_ms)
        visit_row = key, since_ms, unknown_s, -1, category, row, utc_offset_min, explored, False
        self.visits.append(visit_row)
        self.stmp.learn(explored)
        self.ieip.learn(explored, since_ms)
        self.here, self.key, self.since_ms = row, key, since_ms
        self.known_ms, self.left_ms, self.jumps_back = since_ms + unknown_s * SECOND_MS, 0, 0
        self.departed_ms, self.is_resumed, self.utc_offset_min = 0, False, utc_offset_min

    def depart(self, left_ms: int) -> None:
        """Record when the current visit ended, rounded down to whole seconds from its start."""
        stay_s = self.visits.rows["stay_s"][-1] = _seconds(left_ms - self.since_ms)
        self.left_ms = self.since_ms + stay_s * SECOND_MS

    def add_waypoint(
        self, time_ms: int, lat: float, lon: float, ends_round_trip: bool = False
    ) -> None:
        """Record a waypoint of the trip under way, which outdates the forecast at the last one."""
        self.route.trim(self._room)
        self.route.add(time_ms, lat, lon, ends_round_trip)
        self.enroute = b""

    def end_trip(self, time_ms: int) -> None:
        """Drop the trip's forecast, and its waypoints from a time on."""
        self.route.forget_from(time_ms)
        self.enroute = b""

    def resume(self) -> None:
        """Take back the end of the current visit."""
        self.visits.rows["stay_s"][-1], self.left_ms = -1, 0
        self.is_resumed, self.departed_ms = self.is_resumed or bool(self.departed_ms), 0

    def annotate_latest(self, category: int, found_late: bool) -> None:
        """Give the current visit what an `Arrival` cannot say, when it is entered afterwards."""
        visit, place = self.visits.rows[-1], self.places.rows[self.here]
        visit["category"], visit["found_late"] = category, found_late
        if place["visits"] == 1:
            place["category"] = category

    def note_announced(self, time_ms: int) -> None:
        """Record when the current visit was announced, if late events had shown it before."""
        visit = self.visits.rows[-1]
        visit["unknown_s"], visit["found_late"] = _seconds(time_ms - self.since_ms), False
        self._read_latest_visit()

    def move_place(self, row: int, lat: float, lon: float, error_m: float) -> None:
        """Give a place a better position."""
        place = self.places.rows[row]
        place["lat"], place["lon"], place["error_m"] = lat, lon, int(error_m)
        self.spots[row] = self.names[row], lat, lon

    def merge_place(self, old: str, into: PlainSpot) -> None:
        """Make a place part of another, which may be new, as if all its visits had been there."""
        row, (new, lat, lon) = self.rows[old], into
        if new in self.rows:
            self.n_explorations -= 1
        else:
            _, _, _, category, _, _, error_m, _ = self.places.rows.item(row)
            self._add_place(new, (place_key(*into), lat, lon, category, 0, 0, error_m, 0))
        places, visits, target = self.places.rows, self.visits.rows, self.rows[new]
        gone, kept = places[row], places[target]
        kept["visits"] += gone["visits"]
        kept["last"] = max(kept["last"], gone["last"])
        if (role := max(kept["role"], gone["role"])) >= roles.LODGER:
            kept["role"] = role
        at = np.flatnonzero((visits["place"] == row) | (visits["place"] == target))
        visits["place"][at], visits["key"][at] = target, kept["key"]
        # Only the first visit was an exploration, and that may no longer be remembered.
        visits["explored"][at[int(len(at) >= kept["visits"]) :]] = False
        self.chain = Table(merged(self.chain.rows, row, target))
        self._keep_places(np.arange(len(places)) != row)
        self._read_visits()
        self.labels, self.revision = self.labels.merged(old, new), self.revision + 1
        self.expected, self.expected_if_presumed = (
            (each[0], new) if each and each[1] == old else each
            for each in (self.expected, self.expected_if_presumed)
        )
        if self.presumed and self.presumed.place == old:
            self.presumed = replace(self.presumed, place=new)
        self.enroute = b""

    def keep_visits(self, n_rows: int) -> None:
        """Take back all but the first rows of `visits`, and the places that only they went to.

        The statistics of Amichi et al. are then counted afresh, from the visits that are left.
        """
        visits, places, chain = self.visits.rows, self.places.rows, self.chain.rows
        self.n_visits -= len(visits) - n_rows
        self.n_explorations -= int(visits["explored"][n_rows:].sum())
        _uncount_visits(places, chain, visits, n_rows, self.n_visits)
        self.visits, self.chain = Table(visits[:n_rows].copy()), Table(chain[chain["count"] > 0])
        # A place that had been dropped and was then returned to is still one of the user's.
        found = visits["place"][n_rows:][visits["explored"][n_rows:]]
        self._keep_places((places["visits"] > 0) | ~np.isin(np.arange(len(places)), found))
        self._read_visits()

    def _read_visits(self) -> None:
        """Set all that follows from the visits, after earlier ones have changed."""
        self._read_latest_visit()
        self.stmp, self.ieip = Stmp(), Ieip()
        for explored, since_ms in self.visits.rows[["explored", "since_ms"]].tolist():
            self.stmp.learn(explored)
            self.ieip.learn(explored, since_ms)

    def _read_latest_visit(self) -> None:
        """Set the fields that describe the current visit."""
        latest = self.visits.rows.item(-1) if self.n_visits else (0, 0, 0, -1, 0, -1, 0)
        self.key, self.since_ms, unknown_s, stay_s, _, self.here, self.utc_offset_min, *_ = latest
        self.known_ms = self.since_ms + unknown_s * SECOND_MS
        self.left_ms = self.since_ms + stay_s * SECOND_MS if stay_s >= 0 else 0

    def _add_place(self, name: str, place: tuple[Any, ...]) -> int:
        self.rows[name] = len(self.names)
        self.names.append(name)
        self.spots.append((name, place[1], place[2]))
        self._name_bytes += len(name.encode())
        return self.places.append(place)

    def _worth_keeping(self, table: Table, count: str, is_favoured: Array | int = 0) -> Array:
        """Return a mask of the rows that are used most often or most lately.

        `count` names the column that counts a row's uses. The row used last is always kept, and
        those in the mask `is_favoured` come next.
        """
        age = self.n_visits - table.rows["last"].astype(float)
        with np.errstate(divide="ignore"):
            order = np.argsort(-(table.rows[count] / age + 2.0**32 * is_favoured), kind="stable")
        keep = np.zeros(len(table), bool)
        keep[order[: int(len(table) * KEPT_SHARE)]] = True
        return keep

    def _keep_places(self, keep: Array) -> None:
        """Remove the places that a mask leaves out, and renumber the rest everywhere."""
        # The extra last entry keeps a row of -1, a place that was dropped before, at -1.
        moved_to = np.append(np.where(keep, np.cumsum(keep) - 1, -1), -1)
        chain = self.chain.rows
        chain = chain[keep[chain["origin"]] & keep[chain["target"]]]
        chain["origin"], chain["target"] = moved_to[chain["origin"]], moved_to[chain["target"]]
        self.visits.rows["place"] = moved_to[self.visits.rows["place"]]
        self.names = [name for name, kept in zip(self.names, keep, strict=True) if kept]
        self.places, self.chain = Table(self.places.rows[keep]), Table(chain)
        self.here = int(moved_to[self.here])
        self._index_names()

    def _index_names(self) -> None:
        """Rebuild the fields that are derived from `names` and `places`."""
        self.rows = dict(zip(self.names, range(len(self.names)), strict=True))
        lats, lons = self.places.rows["lat"].tolist(), self.places.rows["lon"].tolist()
        self.spots = list(zip(self.names, lats, lons, strict=True))
        self._name_bytes = len("".join(self.names).encode())


def _seconds(duration_ms: int) -> int:
    return min(max(duration_ms // SECOND_MS, 0), 2**31 - 1)


@jit
def _count_visit(places: Array, chain: Array, origin: int, row: int, visit: int) -> bool:
    """Count a visit and the move to it, and return whether the chain lacks that transition."""
    places[row].visits += 1
    places[row].last = visit
    return origin >= 0 and not recount(chain, origin, row, visit)


@jit
def _uncount_visits(places: Array, chain: Array, visits: Array, kept: int, n_visits: int) -> None:
    """Undo `_count_visit` for all but the first `kept` visits, of which the last is `n_visits`."""
    # The kept visits come last, so that they have the last word on when a row was last used.
    for turn in range(len(visits)):
        i = (kept + turn) % len(visits)
        number, row = n_visits - kept + 1 + i, visits[i].place
        if row < 0:
            continue
        origin, place = visits[i - 1].place if i else -1, places[row]
        if i >= kept:
            place.visits = max(place.visits - 1, 0)
        for move in chain:
            if move.origin == origin and move.target == row:
                move.count = max(move.count - (i >= kept), 0)
                move.last = number if i < kept else min(move.last, n_visits - kept)
        place.last = number if i < kept else min(place.last, n_visits - kept)


@jit
def _has_near(places: Array, lat: float, lon: float, radius_m: float) -> bool:
    shrink = grid.shrink_at(lat)
    for place in places:
        if grid.distance_m(place.lat, place.lon, lat, lon, shrink) < radius_m:
            return True
    return False
