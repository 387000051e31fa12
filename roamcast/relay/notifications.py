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


class Trips(msgspec.Struct, array_like=True):
    """Holds what is remembered of one user's trips, so that each approach is announced once."""

    # The latest approach for each watch, with whether it may still be cancelled.
    approaches: dict[str, tuple[Approach, bool]] = {}
    ends: list[tuple[datetime, str]] = []  # When the latest trips were known to end, and where.

    def follow(
        self, record: Record, watches: Sequence[Watch], history: History
    ) -> Iterator[Notification]:
        """Take in one of the user's records, and yield the notifications that it calls for."""
        user, time = record.user, record.time
        if isinstance(record, Enroute):
            yield from self._on_the_way(record, watches, history)
            end = None
        elif isinstance(record, Correction):
            yield _notification("corrected", time, user, record, record.id)
            end = record.place if record.kind == "resumed" else None
        else:
            has_arrived = record.trigger == "arrived"
            kind: Kind = "arrived" if has_arrived else "departed"
            yield _notification(kind, time, user, record, record.id)
            end = record.at.place if has_arrived else None
        if end:
            self.ends = sorted({*self.ends, (time, end)})[-KEPT_ENDS:]
        for key, (approach, _) in self.approaches.items():
            later = [each for each in self.ends if each[0] > approach.time]
            if 0 < len(later) < KEPT_ENDS:  # With more, the end of that trip may be forgotten.
                ended, place = later[0]
                yield from self._close(key, user, ended, place != approach.place)

    def _on_the_way(
        self, way: Enroute, watches: Sequence[Watch], history: History
    ) -> Iterator[Notification]:
        chances = {each.place: each for each in way.places}
        for watch in watches:
            key = f"{watch.place}:{watch.within_min}"
            last, _ = self.approaches.get(key, (None, False))
            if last and way.time > last.time:
                if way.origin.left > last.left:  # That trip has ended where this one began.
                    yield from self._close(key, way.user, way.time, way.origin.place != last.place)
                elif last.place not in chances or chances[last.place].p < UNLIKELY:
                    yield from self._close(key, way.user, way.time, True)
            if last and way.origin.left <= last.left:
                continue
            labelled = history.labels.places.get(watch.place, "")
            goal = chances.get(watch.place) or chances.get(labelled)
            soon = way.time + timedelta(minutes=watch.within_min)
            if goal and goal.p >= LIKELY and goal.eta.p50 <= soon:
                where, when = (goal.place, goal.label), (way.origin.left, way.time)
                approach = Approach(*watch, *where, *when, goal.p, goal.eta)
                self.approaches[key] = approach, True
                yield _about(approach, "approaching", way.time, way.user)

    def _close(
        self, key: str, user: str, time: datetime, is_cancelled: bool
    ) -> Iterator[Notification]:
        """End an approach, unless it has ended already."""
        approach, is_open = self.approaches[key]
        self.approaches[key] = approach, False
        if is_open and is_cancelled:
            yield _about(approach, "approach_cancelled", time, user)


def _about(approach: Approach, kind: Kind, time: datetime, user: str) -> Notification:
    identity = user, approach.left, approach.watched, approach.within_min
    return _notification(kind, time, user, approach, identity)


def _notification(
    kind: Kind, time: datetime, user: str, data: Forecast | Approach | Correction, identity: object
) -> Notification:
    # The id goes into a header, so it is a hash and holds nothing that a user has written.
    digest = blake2b(msgspec.json.encode((kind, identity)), digest_size=16).hexdigest()
    return Notification(f"msg_{digest}", kind, time, user, data)
