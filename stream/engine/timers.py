"""Finding the timers that are due, and making the ticks that fire them.

A timer runs in its user's own event time. A tick says that the user has sent nothing before a
time, so one that their next event has overtaken does no harm.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from roamcast.models.tables import Array
from roamcast.models.tracking.loop import Columns, Reason
from roamcast.models.tracking.tracker import TIMED
from roamcast.models.units import SECOND_MS
from roamcast.state.users import UNKNOWN, Users
from roamcast.stream.messages.events import Events, ticks

_UNSOUND = Reason.FUTURE, Reason.BAD_TIME, Reason.OUT_OF_RANGE, Reason.NULL_ISLAND


def passed(users: Users, time_ms: int) -> tuple[Events, Array]:
    """Return a tick for each timer that is due before an event time, and their users' slots."""
    due_ms, slots = users.trackers.rows["due_ms"], _due_before(users, time_ms)
    return ticks([users.names[slot] for slot in slots.tolist()], due_ms[slots] + 1), slots


def told(users: Users, time_ms: int) -> Events:
    """Return a tick at an event time for each user who is due by then, or has late events held."""
    due = _due_before(users, time_ms).tolist()
    slots = dict.fromkeys(due + np.flatnonzero(users.trackers.rows["amend_s"]).tolist())
    return ticks([users.names[slot] for slot in slots], np.full(len(slots), time_ms))


def amending(users: Users, names: Iterable[str]) -> Events:
    """Return a tick for each of some users who has late events held, to use them at once."""
    slots, trackers = users.find(list(dict.fromkeys(names))), users.trackers.rows
    slots = slots[slots != UNKNOWN]
    slots = slots[trackers["amend_s"][slots] > 0]
    return ticks([users.names[slot] for slot in slots.tolist()], trackers["time_ms"][slots])


def _due_before(users: Users, time_ms: int) -> Array:
    """Return the slots of the users whose timer is due before an event time, earliest first."""
    due_ms = users.trackers.rows["due_ms"]
    slots = np.flatnonzero((due_ms > 0) & (due_ms < time_ms))
    return slots.take(due_ms[slots].argsort(kind="stable"))


def expired(users: Users, now_ms: int) -> Events:
    """Return a tick for each user whose wait is over by the wall clock.

    The wait is counted from when their last event was received, so old traces set off no timer.
    """
    slots, now_s = users.with_timers(), now_ms // SECOND_MS
    due_ms, wake_s, amend_s, time_ms = (
        users.trackers.rows[name][slots] for name in ("due_ms", "wake_s", "amend_s", "time_ms")
    )
    is_silent = (due_ms > 0) & (wake_s <= now_s)
    is_due = is_silent | ((amend_s > 0) & (amend_s <= now_s))
    names = [users.names[slot] for slot in slots[is_due].tolist()]
    return ticks(names, np.where(is_silent, due_ms + 1, time_ms)[is_due])


def end_ms(events: Columns, reasons: Array) -> int:
    """Return the time that a batch in time order has reached, leaving out unsound events."""
    end = len(reasons)
    while end and reasons[end - 1] in _UNSOUND:
        end -= 1
    return int(events.time_ms[end - 1]) if end else 0


def positions(changes: Array, times_ms: Array) -> Array:
    """Return for each change the index of the event that it belongs to, or for a timer precedes."""
    after = np.minimum(times_ms.searchsorted(changes["time_ms"], "right"), changes["event"])
    return np.where(changes["flags"] & TIMED, after, changes["event"])


def in_time_order(changes: Array, times_ms: Array, names: Sequence[str]) -> Array:
    """Return a trace's changes with each timer's between the events that it falls between."""
    is_timed = changes["flags"] & TIMED > 0
    # Timers of one time go by their users' names, which do not depend on where batches are cut.
    timed_names = [names[slot] for slot in changes["slot"][is_timed].tolist()]
    rank = np.zeros(len(changes), np.int64)
    rank[is_timed] = np.unique(np.array(timed_names, object), return_inverse=True)[1]
    keys = rank, changes["time_ms"] * is_timed, ~is_timed, positions(changes, times_ms)
    return changes[np.lexsort(keys)]
