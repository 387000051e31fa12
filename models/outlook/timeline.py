"""A user's past as a timeline, and what was known of it at an earlier moment.

Times are minutes from "now", the moment that an outlook is for. They follow the user's local clock,
so that a routine keeps its hours when summer time begins.
"""

from typing import NamedTuple

import numpy as np

from roamcast.models.history.history import GIVEN_UP_MS
from roamcast.models.jit import jit_inline, jit_inner
from roamcast.models.tables import Array, Row
from roamcast.models.tracking.stays import LEAVE_MS
from roamcast.models.units import DAY_MIN, MINUTE_MS, SECOND_MS

# A state is the row of the place that the user is at, or one of these.
ELSEWHERE, MOVING, UNSEEN = -1, -2, -3
DAYS, STEP_MIN = 56, 5  # The timeline is this long, and has a state for each step.
# A check-in has no end, so it is taken to last this long at most. A trip that is never seen to end
# is given up after the second. The user is `ELSEWHERE` after either.
CHECK_IN_MIN, TRIP_MIN = 120, 720
_STEPS = DAYS * DAY_MIN // STEP_MIN
_NEVER = 1e9

# A visit begins at `since`, and ends at `left`. The trip that follows it is over at `settled`.
SPAN = np.dtype([("since", "f8"), ("left", "f8"), ("settled", "f8")])


class Timeline(NamedTuple):
    """Holds a user's visits in minutes from now, and their state at each step before now."""

    spans: Array  # A `SPAN` row for each visit.
    steps: Array
    state: int  # The state now.


@jit_inner
def timeline_at(visits: Array, route: Array, now_ms: int) -> Timeline:
    """Lay a user's visits out on a timeline that ends now."""
    spans, steps = np.zeros(len(visits), SPAN), np.zeros(_STEPS, np.int16)
    at, n = 0, len(visits)
    for i in range(n):
        visit, span = visits[i], spans[i]
        span.since = minutes(visit.since_ms, visit, visits[-1], now_ms)
        span.left = span.since + visit.stay_s / 60 if visit.stay_s >= 0 else _NEVER
        span.settled = span.left + TRIP_MIN
        if visit.stay_s < 0 and not visit.unknown_s:
            span.left = span.settled = span.since + CHECK_IN_MIN
            while at < len(route) and route[at].time_ms < visit.since_ms:
                at += 1
            if at < len(route) and (i == n - 1 or route[at].time_ms < visits[i + 1].since_ms):
                set_off = minutes(route[at].time_ms, visit, visits[-1], now_ms)
                span.left, span.settled = min(span.left, set_off), set_off + TRIP_MIN
        if i:
            spans[i - 1].left = min(spans[i - 1].left, span.since)
            spans[i - 1].settled = min(spans[i - 1].settled, span.since)
    _fill(steps, -_NEVER, spans[0].since, UNSEEN)
    for i in range(n):
        span = spans[i]
        _fill(steps, span.since, span.left, visits[i].place)
        _fill(steps, span.left, span.settled, MOVING)
        _fill(steps, span.settled, spans[i + 1].since if i < n - 1 else 0.0, ELSEWHERE)
    last = spans[-1]
    state = visits[-1].place if last.left > 0 else MOVING if last.settled > 0 else ELSEWHERE
    return Timeline(spans, steps, state)


@jit_inline
def minutes(time_ms: int, visit: Row, latest: Row, now_ms: int) -> float:
    """Return a time during one visit in minutes from now, which is during the latest visit."""
    return float((time_ms - now_ms) / MINUTE_MS + visit.utc_offset_min - latest.utc_offset_min)


@jit_inline
def state_at(timeline: Timeline, minute: float) -> int:
    """Return the user's state at a time, which is `UNSEEN` outside the timeline."""
    step = _STEPS + minute / STEP_MIN
    return int(timeline.steps[int(step)]) if 0 <= step < _STEPS else UNSEEN


@jit_inline
def _fill(steps: Array, start: float, end: float, state: int) -> None:
    """Set the steps whose middles lie between two times."""
    first = int(min(max(_STEPS + start / STEP_MIN + 0.5, 0), _STEPS))
    for step in range(first, int(min(max(_STEPS + end / STEP_MIN + 0.5, 0), _STEPS))):
        steps[step] = state


@jit_inner
def as_known_at(visits: Array, route: Array, time_ms: int) -> tuple[Array, Array]:
    """Return the visits and the route that a history held at an earlier time, for learning."""
    n = n_points = 0
    while n < len(visits) and visits[n].since_ms + visits[n].unknown_s * SECOND_MS <= time_ms:
        n += 1
    while n_points < len(route) and route[n_points].time_ms <= time_ms:
        n_points += 1
    known = visits[:n].copy()
    if n and known[-1].unknown_s:
        last = known[-1]
        # The end of a stay is seen at the trip's first waypoint, even if the stay later resumes.
        first, certain_ms = n_points, last.since_ms + last.unknown_s * SECOND_MS
        while first and route[first - 1].time_ms > certain_ms:
            if route[first - 1].ends_round_trip:
                break
            first -= 1
        seen_ms = route[first].time_ms if first < n_points else time_ms
        stay_s = max(seen_ms - LEAVE_MS - last.since_ms, 0) // SECOND_MS
        has_left = 0 <= last.stay_s <= stay_s + LEAVE_MS // SECOND_MS
        is_given_up = stay_s - last.stay_s > GIVEN_UP_MS // SECOND_MS
        if first < n_points:
            last.stay_s = last.stay_s if has_left else stay_s
        # If there is no waypoint at all, those of that time may have been dropped.
        elif not has_left or (n_points and not is_given_up):
            last.stay_s = -1
    elif n and known[-1].since_ms + known[-1].stay_s * SECOND_MS > time_ms:
        reopen(known)
    return known, route[:n_points]


@jit_inline
def reopen(visits: Array) -> None:
    """Make the latest visit a stay under way, because an event gave an end that is yet to come."""
    visits[-1]["stay_s"], visits[-1]["unknown_s"] = -1, max(visits[-1]["unknown_s"], 1)
