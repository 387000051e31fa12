"""Works out how late events change a user's past visits.

A late fix counts only where it fills a gap, since elsewhere other fixes have already told what
happened. Each gap that has late fixes is cut out of the visits, the stay finder is run on the
fixes, and what it finds is joined to the pieces that are left. A late check-in or known stay is put
in wherever it belongs. This module changes no history: it returns what should change.
"""

import math
from typing import NamedTuple

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.history.history import History
from roamcast.models.history.late import GAP, Gap, HeldEvent
from roamcast.models.history.late_finder import LateFinder
from roamcast.models.history.spans import (
    ONGOING,
    Difference,
    Span,
    differences_of,
    joined_up,
    pieces_outside,
    spans,
)
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking.jumps import STILL_M
from roamcast.models.tracking.loop import Reason
from roamcast.models.tracking.stays import STRAY_M
from roamcast.models.tracking.tracker import Rules
from roamcast.models.units import SECOND_MS

FOREIGN_FIXES = 2  # Fewer late fixes than this are never taken for those of another device.
_NOWHERE = math.nan, math.nan  # The position at the end of a gap where there is no fix.


class Amendment(NamedTuple):
    """Says that a history's visits from the row `first` on are to be replaced by `visits`."""

    first: int
    visits: list[Span]
    differences: list[Difference]
    gaps: Array  # All the gaps that the history has afterwards.
    too_fast: int = 0  # How many of the late fixes were wild.
    foreign: int = 0  # How many were left out because they seem to be from another device.


def refusal(history: History, event: HeldEvent) -> Reason:
    """Return why a late event cannot amend a history, or `Reason.NONE` if it can."""
    horizon_ms = _horizon_ms(history)
    if event.time_ms < horizon_ms:
        return Reason.TOO_OLD
    if event.is_visit:
        visits = history.visits.rows
        rows = visits["place"][visits["since_ms"] == event.time_ms].tolist()
        is_repeat = any(event.place in (None, history.names[row]) for row in rows if row >= 0)
        return Reason.DUPLICATE if is_repeat else Reason.NONE
    if gap := _gap_at(history, event.time_ms):
        return Reason.TOO_OLD if gap[0] < horizon_ms else Reason.NONE
    return Reason.TOO_OLD if event.time_ms < history.late.forgotten_ms else Reason.LATE


def amendment(history: History, settings: Settings, rules: Rules) -> Amendment:
    """Return what the held events do to a history."""
    held = _in_order(history)
    visits = [event for event in held if event.is_visit]
    return _refilled(history, _by_gap(history, held), visits, settings, rules)


def rewinding(
    history: History, from_ms: int, fix: HeldEvent, settings: Settings, rules: Rules
) -> Amendment:
    """Return what becomes of a history if all that is dated after `from_ms` had a wrong clock.

    `fix` is the event that the clock is set back to.
    """
    gaps = history.late.gaps.rows
    starts = [gap[:3] for gap in gaps.tolist() if gap[0] == from_ms] or [(from_ms, *_NOWHERE)]
    held = [event for event in _in_order(history) if event.time_ms <= fix.time_ms]
    filled = _by_gap(history, [event for event in held if event.time_ms < from_ms])
    _, lat, lon = starts[0]
    filled[from_ms, lat, lon, fix.time_ms, fix.lat, fix.lon] = [
        e for e in held if e.time_ms > from_ms and not e.is_visit
    ]
    found = _refilled(history, filled, [e for e in held if e.is_visit], settings, rules, from_ms)
    return found._replace(gaps=found.gaps[found.gaps["to_ms"] <= fix.time_ms])


def withdrawal(history: History) -> Amendment:
    """Return the amendment that takes a history's latest visit back."""
    last = len(history.visits) - 1
    return Amendment(last, [], differences_of(spans(history, last), []), history.late.gaps.rows)


def _in_order(history: History) -> list[HeldEvent]:
    return sorted(history.late.held.values(), key=lambda event: event.time_ms)


def _by_gap(history: History, events: list[HeldEvent]) -> dict[Gap, list[HeldEvent]]:
    """Return the fixes among some events in time order, by the gap that each lies in."""
    filled: dict[Gap, list[HeldEvent]] = {}
    gap = None
    for fix in events:
        if not fix.is_visit:
            if not (gap and fix.time_ms < gap[3]):
                gap = _gap_at(history, fix.time_ms)
            if gap:
                filled.setdefault(gap, []).append(fix)
    return filled


def _first_row(history: History) -> int:
    """Return the first row of the visits that may be changed.

    A visit whose place has been dropped cannot be entered again, nor the oldest of those that
    are remembered, if there were others before it.
    """
    visits = history.visits.rows
    dropped = np.flatnonzero(visits["place"] < 0)
    return int(dropped[-1]) + 2 if len(dropped) else int(len(visits) < history.n_visits)


def _horizon_ms(history: History) -> int:
    """Return the earliest time that can be amended."""
    first, since_ms = _first_row(history), history.visits.rows["since_ms"]
    return int(since_ms[min(first, len(since_ms) - 1)]) if first else 0


def _gap_at(history: History, time_ms: int) -> Gap | None:
    """Return the gap that a time lies strictly within, if there is one.

    Besides the recorded gaps, there is one before all that is known, and one after each check-in.
    """
    gaps, visits = history.late.gaps.rows, history.visits.rows
    at = int(gaps["from_ms"].searchsorted(time_ms))
    if at and time_ms < gaps["to_ms"][at - 1]:
        return gaps.item(at - 1)  # type: ignore[no-any-return]
    row = int(visits["since_ms"].searchsorted(time_ms, "right"))
    start_ms = int(gaps["to_ms"][at - 1]) if at else 0
    if row:
        if visits["unknown_s"][row - 1] or visits["stay_s"][row - 1] >= 0:
            return None
        start_ms = max(start_ms, int(visits["since_ms"][row - 1]))
    elif at:
        return None
    ends = [(history.late.covered_ms, *_NOWHERE)]
    if at < len(gaps):
        ends.append(gaps.item(at)[:3])
    if row < len(visits):
        _, lat, lon = history.spots[visits["place"][row]]
        ends.append((int(visits["since_ms"][row]), lat, lon))
    if time_ms < history.late.first[0]:
        ends.append(history.late.first)
    end = min(reversed(ends), key=lambda point: point[0])
    return (start_ms, *_NOWHERE, *end) if start_ms < time_ms < end[0] else None


def _refilled(
    history: History,
    filled: dict[Gap, list[HeldEvent]],
    visits: list[HeldEvent],
    settings: Settings,
    rules: Rules,
    wrong_from_ms: int = ONGOING,
) -> Amendment:
    """Return the amendment that fills gaps with their fixes, and puts late visits in."""
    # Only a device that reports by distance would be sure to show the way to a far spot.
    by_distance = not history.late.device[0]
    foreign = [gap for gap, fixes in filled.items() if by_distance and _is_elsewhere(gap, fixes)]
    n_foreign = sum(len(filled.pop(gap)) for gap in foreign)
    runs = _runs(filled)
    cuts = [(run[0].time_ms, run[-1].time_ms) for run in runs]
    cuts += [(visit.time_ms, visit.until_ms or visit.time_ms + SECOND_MS) for visit in visits]
    start_ms = min(cuts, default=(ONGOING, 0))[0]
    # One visit before those that are cut may be joined to what is found.
    first = int(history.visits.rows["since_ms"].searchsorted(start_ms, "right")) - 2
    first = min(max(first, _first_row(history)), len(history.visits))
    old = spans(history, first)

    finder = LateFinder(history, settings, rules)
    found = [finder.span_of(visit) for visit in visits] + finder.stays_in(runs)
    if wrong_from_ms != ONGOING:
        cuts.append((wrong_from_ms, ONGOING))
    cuts.sort()
    kept = [span for span in old if span.since_ms <= wrong_from_ms]
    pieces = [piece for span in kept for piece in pieces_outside(span, cuts)]
    new = joined_up(sorted(pieces + found, key=lambda span: span.since_ms), finder.device, rules)
    by_id: dict[tuple[str, int], Span] = {}  # A stay that begins at a check-in is that check-in.
    new = [span for span in new if by_id.setdefault((span.place, span.since_ms), span) is span]

    gaps = history.late.gaps.rows
    gaps = gaps[~np.isin(gaps["from_ms"], [gap[0] for gap in filled])]
    gaps = np.concatenate([gaps, np.array(finder.gaps, GAP)])
    gaps = gaps[gaps["from_ms"].argsort(kind="stable")]
    return Amendment(first, new, differences_of(old, new), gaps, finder.too_fast, n_foreign)


def _is_elsewhere(gap: Gap, fixes: list[HeldEvent]) -> bool:
    """Tell whether late fixes all lie at one spot far from a silent stay, with no way between.

    They are then from a device that was left somewhere, and must not replace the stay.
    """
    if len(fixes) < FOREIGN_FIXES:
        return False
    spot = fixes[0].lat, fixes[0].lon
    return (
        grid.apart_m(*gap[1:3], *gap[4:]) < STRAY_M
        and grid.apart_m(*gap[1:3], *spot) > 2 * STRAY_M
        and all(grid.apart_m(fix.lat, fix.lon, *spot) < STILL_M for fix in fixes)
    )


def _runs(filled: dict[Gap, list[HeldEvent]]) -> list[list[HeldEvent]]:
    """Return the fixes in each gap, with those at its ends. Gaps that touch make one run."""
    runs: list[list[HeldEvent]] = []
    for (from_ms, from_lat, from_lon, to_ms, to_lat, to_lon), fixes in filled.items():
        if not runs or runs[-1][-1].time_ms != from_ms:
            runs.append([HeldEvent(from_ms, from_lat, from_lon)])
        runs[-1] += [*fixes, HeldEvent(to_ms, to_lat, to_lon)]
    return runs
