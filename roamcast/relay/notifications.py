"""Working out the notifications that a user's records call for. This module does no I/O.

Beside workers, forecasts and those on the way come from two topics, and either may be ahead. The
same notifications follow whichever is.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from hashlib import blake2b
from typing import Literal

import msgspec

from roamcast.models.base import Probability
from roamcast.models.history.history import History
from roamcast.relay.destinations import Watch
from roamcast.stream.messages.schema import Correction, Enroute, Eta, Forecast

# A place is approached once its chance reaches the first of these, and no longer below the second.
# The gap between them keeps a wavering forecast from cancelling an approach.
LIKELY, UNLIKELY = 0.5, 0.2
KEPT_ENDS = 8  # The ends of this many of a user's trips are remembered.

type Record = Forecast | Enroute | Correction
type _Visit = tuple[str, datetime]  # A visit's place, and when it began.
type Kind = Literal["arrived", "departed", "approaching", "approach_cancelled", "corrected"]


class Approach(msgspec.Struct, frozen=True):
    """A user who is likely to reach the `watched` place in time, on a trip that began at `left`."""

    watched: str
    within_min: int
    place: str
    label: str | None
    left: datetime
    time: datetime
    p: Probability
    eta: Eta


class Notification(msgspec.Struct, frozen=True):
    """Something that happened to a user at `timestamp`. A repeat has the same `id`."""

    id: str
    type: Kind
    timestamp: datetime
    user: str
    data: Forecast | Approach | Correction


class _Announced(msgspec.Struct):
    """An approach that has been announced, and what has become of it."""

    approach: Approach
    state: Literal["open", "reached", "cancelled"] = "open"
    ended_by: _Visit | None = None


class Watcher(msgspec.Struct):
    """Remembers enough of one user's trips to announce each approach once."""

    approaches: dict[str, _Announced] = {}  # The latest for each watch.
    ends: list[tuple[datetime, _Visit]] = []  # When the latest trips were known to end, and how.
    retracted: list[_Visit] = []

    def follow(
        self, record: Record, watches: Sequence[Watch], history: History
    ) -> Iterator[Notification]:
        """Take in one of the user's records, and yield the notifications that it calls for."""
        user, time = record.user, record.time
        if isinstance(record, Enroute):
            for watch in watches:
                yield from self._on_the_way(record, watch, history)
        elif isinstance(record, Correction):
            yield _notification("corrected", time, user, record, record.id)
            if record.kind == "resumed":
                self._note_end(time, (record.place, record.since))
            elif record.kind == "retracted":
                self._take_back((record.place, record.since))
        elif record.trigger == "arrived":
            yield _notification("arrived", time, user, record, record.id)
            visit = record.at.place, record.at.since
            if not (record.at.presumed and visit in self.retracted):
                self._note_end(time, visit)
        else:
            yield _notification("departed", time, user, record, record.id)
        for last in self.approaches.values():
            later = [each for each in self.ends if each[0] > last.approach.time]
            # With more than that, the end of the approach's own trip may be forgotten.
            if last.state == "open" and 0 < len(later) < KEPT_ENDS:
                ended, visit = later[0]
                last.ended_by = visit
                yield from _closing(last, user, ended, visit[0] == last.approach.place)

    def _note_end(self, time: datetime, visit: _Visit) -> None:
        self.ends = sorted({*self.ends, (time, visit)})[-KEPT_ENDS:]

    def _take_back(self, visit: _Visit) -> None:
        """Go on with a trip that had seemed to end, as in a tunnel."""
        self.retracted = [*self.retracted, visit][-KEPT_ENDS:]
        self.ends = [each for each in self.ends if each[1] != visit]
        for key, last in list(self.approaches.items()):
            if last.ended_by == visit and last.state == "reached":
                last.state, last.ended_by = "open", None
            elif last.ended_by == visit:  # It was cancelled in error, and may be announced again.
                del self.approaches[key]

    def _on_the_way(self, way: Enroute, watch: Watch, history: History) -> Iterator[Notification]:
        chances, key = {each.place: each for each in way.places}, "{}:{}".format(*watch)
        if last := self.approaches.get(key):
            place, is_same_trip = last.approach.place, way.origin.left <= last.approach.left
            if last.state == "open" and way.time > last.approach.time:
                if not is_same_trip:  # That trip has ended where this one began.
                    yield from _closing(last, way.user, way.time, way.origin.place == place)
                elif place not in chances or chances[place].p < UNLIKELY:
                    yield from _closing(last, way.user, way.time, False)
            if is_same_trip:
                return
        soon = way.time + timedelta(minutes=watch.within_min)
        goal = way.places[0]
        # A record has only one label for a place, and home may go by a name that it was given.
        is_watched = watch.place in (goal.place, goal.label) or (
            goal.label and history.labels.places.get(watch.place) == goal.place
        )
        if is_watched and goal.p >= LIKELY and goal.eta.p50 <= soon:
            where, when = (goal.place, goal.label), (way.origin.left, way.time)
            approach = Approach(*watch, *where, *when, goal.p, goal.eta)
            self.approaches[key] = _Announced(approach)
            yield _about(approach, "approaching", way.time, way.user)


def _closing(last: _Announced, user: str, time: datetime, is_reached: bool) -> list[Notification]:
    """End an approach, and return its cancellation unless the place was reached."""
    last.state = "reached" if is_reached else "cancelled"
    return [] if is_reached else [_about(last.approach, "approach_cancelled", time, user)]


def _about(approach: Approach, kind: Kind, time: datetime, user: str) -> Notification:
    identity = user, approach.time, approach.watched, approach.within_min
    return _notification(kind, time, user, approach, identity)


def _notification(
    kind: Kind, time: datetime, user: str, data: Forecast | Approach | Correction, identity: object
) -> Notification:
    # The id goes into a header, so it is a hash and holds nothing that a user has written.
    digest = blake2b(msgspec.json.encode((kind, identity)), digest_size=16).hexdigest()
    return Notification(f"msg_{digest}", kind, time, user, data)
