"""Works out how late events change a user's past visits.

A late fix counts only where it fills a gap, since elsewhere other fixes have already told what
happened. Each gap that has late fixes is cut out of the visits, the stay finder is run on the
fixes, and what it finds is joined to the pieces that are left. A late check-in or known stay is put
in wherever it belongs. This module changes no history: it returns what should change.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from roamcast.models.geo import grid
from roamcast.models.history.history import History, PlainSpot, Step, category_key
from roamcast.models.history.late import GAP, Device, Gap, HeldEvent
from roamcast.models.history.locate import EXCURSION_MS, located
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking import tracker
from roamcast.models.tracking.jumps import STILL_M
from roamcast.models.tracking.loop import Columns, Reason, track
from roamcast.models.tracking.stays import STRAY_M
from roamcast.models.tracking.tracker import ARRIVED, CONFIRMED, DEPARTED, LOST, TRACKER, Rules
from roamcast.models.units import SECOND_MS

ONGOING = 2**62  # The end of a stay that is still under way.
FOREIGN_FIXES = 2  # Fewer late fixes than this are never taken for those of another device.
_NOWHERE = math.nan, math.nan  # The position at the end of a gap where there is no fix.


@dataclass(slots=True)
class Span:
    """One visit, or a piece of one, in the form in which visits are cut and joined."""

    place: str
    lat: float
    lon: float
    since_ms: int
    until_ms: int  # This is 0 for a check-in, and `ONGOING` for the stay under way.
    unknown_ms: int  # How long the visit took to become certain, which is 0 if an event gave it.
    error_m: float
    category: int
    utc_offset_min: int | None
    found_late: bool = True
    is_whole: bool = False  # Whether it is a visit of the history that nothing has been cut from.
    explored: bool = False
    gone_ms: int = 0  # When the user was first seen away, if that is known.

    def as_event(self, now_ms: int) -> HeldEvent:
        """Return the visit as a check-in or a known stay, which ends by `now_ms`."""
        until_ms = now_ms if self.until_ms == ONGOING else self.until_ms
        labels = self.place, None, self.utc_offset_min
        return HeldEvent(self.since_ms, self.lat, self.lon, True, 0.0, until_ms, *labels)


class Difference(NamedTuple):
    """Says what became of one visit. `was` and `now` are the same if it is new or is gone."""

    kind: Literal["retracted", "resumed", "found", "revised"]
    was: Span
    now: Span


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
    return Amendment(last, [], _differences(spans(history, last), []), history.late.gaps.rows)


def spans(history: History, first: int) -> list[Span]:
    """Return a history's visits from a row on, none of whose places may have been dropped."""
    errors_m, found = history.places.rows["error_m"].tolist(), []
    for visit in history.visits.rows[first:].tolist():
        _, since_ms, unknown_s, stay_s, category, row, offset_min, explored, found_late = visit
        times_ms = since_ms, since_ms + stay_s * SECOND_MS if stay_s >= 0 else 0
        spot: PlainSpot = history.spots[row]
        rest = unknown_s * SECOND_MS, errors_m[row], category, offset_min, found_late
        found.append(Span(*spot, *times_ms, *rest, is_whole=True, explored=explored))
    if found and history.is_staying:
        found[-1].until_ms = ONGOING
    return found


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

    finder = _Finder(history, settings, rules)
    found = [finder.span_of(visit) for visit in visits] + finder.stays_in(runs)
    if wrong_from_ms != ONGOING:
        cuts.append((wrong_from_ms, ONGOING))
    cuts.sort()
    kept = [span for span in old if span.since_ms <= wrong_from_ms]
    pieces = [piece for span in kept for piece in _outside(span, cuts)]
    new = _joined(sorted(pieces + found, key=lambda span: span.since_ms), finder.device, rules)
    by_id: dict[tuple[str, int], Span] = {}  # A stay that begins at a check-in is that check-in.
    new = [span for span in new if by_id.setdefault((span.place, span.since_ms), span) is span]

    gaps = history.late.gaps.rows
    gaps = gaps[~np.isin(gaps["from_ms"], [gap[0] for gap in filled])]
    gaps = np.concatenate([gaps, np.array(finder.gaps, GAP)])
    gaps = gaps[gaps["from_ms"].argsort(kind="stable")]
    return Amendment(first, new, _differences(old, new), gaps, finder.too_fast, n_foreign)


def _is_elsewhere(gap: Gap, fixes: list[HeldEvent]) -> bool:
    """Tell whether late fixes all lie at one spot far from a silent stay, with no way between.

    They are then from a device that was left somewhere, and must not replace the stay.
    """

    def metres(lat: float, lon: float, other_lat: float, other_lon: float) -> float:
        return grid.distance_m(lat, lon, other_lat, other_lon, grid.shrink_at(lat))

    return (
        len(fixes) >= FOREIGN_FIXES
        and metres(*gap[1:3], *gap[4:]) < STRAY_M
        and metres(*gap[1:3], fixes[0].lat, fixes[0].lon) > 2 * STRAY_M
        and all(metres(fix.lat, fix.lon, fixes[0].lat, fixes[0].lon) < STILL_M for fix in fixes)
    )


def _runs(filled: dict[Gap, list[HeldEvent]]) -> list[list[HeldEvent]]:
    """Return the fixes in each gap, with those at its ends. Gaps that touch make one run."""
    runs: list[list[HeldEvent]] = []
    for (from_ms, from_lat, from_lon, to_ms, to_lat, to_lon), fixes in filled.items():
        if not runs or runs[-1][-1].time_ms != from_ms:
            runs.append([HeldEvent(from_ms, from_lat, from_lon)])
        runs[-1] += [*fixes, HeldEvent(to_ms, to_lat, to_lon)]
    return runs


def _differences(old: list[Span], new: list[Span]) -> list[Difference]:
    """Match new visits with old ones, and return all that differ, the retracted ones first.

    A new visit that matches an old one takes over the time at which that was announced.
    """
    unmatched, differences = {(span.place, span.since_ms): span for span in old}, []
    same_starts = [unmatched.pop((span.place, span.since_ms), None) for span in new]
    for now, was in zip(new, same_starts, strict=True):
        for key, other in () if was else unmatched.items():
            overlaps = other.since_ms < now.until_ms and now.since_ms < other.until_ms
            if overlaps and other.place == now.place:
                was = unmatched.pop(key)
                break
        if was is None:
            now.found_late = True
            differences.append(Difference("found", now, now))
            continue
        now.found_late = was.found_late
        if now.unknown_ms and not was.found_late:
            now.unknown_ms = max(was.since_ms + was.unknown_ms - now.since_ms, SECOND_MS)
        if was.since_ms != now.since_ms or abs(was.until_ms - now.until_ms) >= SECOND_MS:
            differences.append(Difference("revised", was, now))
    return [Difference("retracted", span, span) for span in unmatched.values()] + differences


def _outside(span: Span, cuts: list[tuple[int, int]]) -> Iterator[Span]:
    """Yield the pieces of a visit that lie outside some periods, given in order of their start.

    A visit that an event gave is never cut.
    """
    for from_ms, to_ms in cuts if span.until_ms and span.unknown_ms else ():
        if from_ms < span.until_ms and to_ms > span.since_ms:
            if from_ms >= span.since_ms:
                yield replace(span, until_ms=from_ms, is_whole=False)
            if to_ms > span.until_ms or to_ms == ONGOING:
                return
            span = replace(span, since_ms=to_ms, found_late=True, is_whole=False)
    yield span


def _joined(spans: list[Span], device: Device, rules: Rules) -> list[Span]:
    """Join neighbouring pieces of one stay, and leave out those that stay too short to be one."""
    joined: list[Span] = []

    def drop_a_remnant() -> None:
        last = joined[-1]
        if last.unknown_ms and not last.is_whole and last.until_ms - last.since_ms < rules.dwell_ms:
            joined.pop()

    for span in spans:
        if joined and not _continues(joined[-1], span, device, rules):
            drop_a_remnant()
        if joined and _continues(last := joined[-1], span, device, rules):
            # The piece that subscribers have heard of gives the stay its place.
            named = span if last.found_late and not span.found_late else last
            later = max(last, span, key=lambda piece: piece.until_ms)
            joined[-1] = replace(named, since_ms=last.since_ms, is_whole=False)
            joined[-1].until_ms, joined[-1].gone_ms = later.until_ms, later.gone_ms
            joined[-1].unknown_ms = max(last.unknown_ms, span.unknown_ms)
        else:
            joined.append(span)
    if joined:
        drop_a_remnant()
    return joined


def _continues(last: Span, span: Span, device: Device, rules: Rules) -> bool:
    """Tell whether a span is the same stay as the one before it."""
    if not (last.until_ms and span.until_ms) or (last.is_whole and span.is_whole):
        return False
    # A stay that an event gave is joined only to what it touches.
    allowed_ms = EXCURSION_MS if last.unknown_ms and span.unknown_ms else 0
    away_ms = span.since_ms - (last.gone_ms or last.until_ms + device[0] * bool(allowed_ms))
    if last.place == span.place:
        return away_ms <= allowed_ms
    apart_m = grid.distance_m(last.lat, last.lon, span.lat, span.lon, grid.shrink_at(last.lat))
    # Pieces that touch have a fix in common, which may have snapped to either of two places.
    return span.since_ms <= last.until_ms and apart_m <= 2 * rules.radius_m + span.error_m


class _Finder:
    """Finds and locates the visits in late events, with a tracker and a history of its own."""

    def __init__(self, history: History, settings: Settings, rules: Rules) -> None:
        self._known, self._settings, self._rules = history.copy(), settings, rules
        self.device = history.late.device
        self.gaps: list[Gap] = []  # The gaps that remain between the fixes.
        self.too_fast = 0

    def span_of(self, visit: HeldEvent) -> Span:
        """Return the span of a check-in or of a known stay."""
        time_ms, lat, lon, _, _, until_ms, place, category, offset_min = visit
        labels = place, category, offset_min
        return self._located(Step(time_ms, time_ms, until_ms, lat, lon, 0.0, *labels))

    def stays_in(self, runs: list[list[HeldEvent]]) -> list[Span]:
        """Return the stays in some runs of fixes, which are in order."""
        for run in runs:  # The late fixes may be another device's, so its ways are learned first.
            self._track(run)
        return [span for run in runs for span in self._stays(run)]

    def _track(self, run: list[HeldEvent]) -> tuple[Array, Array, Array]:
        """Run fixes through a new tracker, and return their reasons, the changes and its row."""
        times_ms, lats, lons, _, accuracies_m, *_, offsets_min = zip(*run, strict=True)
        zeros, rows = np.zeros(len(run), np.int64), np.zeros(1, TRACKER)
        times, lat, lon = np.array(times_ms), np.array(lats), np.array(lons)
        offset_min, kinds = np.array(offsets_min, float), zeros.astype(np.uint8)
        events = Columns(
            zeros, times, lat, lon, np.array(accuracies_m), times, zeros, kinds, offset_min
        )
        rows["device"], named = self.device, self._settings.places
        reasons, changes = track(
            events, zeros, rows, self._rules, named.keys_at(lat, lon) if named else None
        )
        self.device = rows["device"].item(0)
        return reasons, changes, rows[0]

    def _stays(self, run: list[HeldEvent]) -> list[Span]:
        """Return the stays in one run of fixes, and note the gaps that are left in it."""
        reasons, changes, last = self._track(run)
        self.too_fast += int(np.count_nonzero(reasons[1:-1] == Reason.TOO_FAST))
        taken = [fix for fix, reason in zip(run, reasons.tolist(), strict=True) if not reason]
        if taken and run[0] is not taken[0] and run[0].time_ms:
            self.gaps.append((*run[0][:3], *taken[0][:3]))
        stays: list[Span] = []
        gap_starts = changes[["from_ms", "from_lat", "from_lon"]].tolist()
        for change, gap_start in zip(changes.tolist(), gap_starts, strict=True):
            event, _, flags, time_ms, left_ms, since_ms, lat, lon, error_m, offset_min, *_ = change
            if flags & tracker.GAP:
                self.gaps.append((*gap_start, *run[event][:3]))
            if flags & DEPARTED:
                stays[-1].until_ms, stays[-1].gone_ms = left_ms, time_ms
            if flags & (ARRIVED | CONFIRMED):
                offset = None if math.isnan(offset_min) else int(offset_min)
                times_ms = since_ms + self._rules.dwell_ms, since_ms, int(last["inside_ms"])
                step = Step(*times_ms, lat, lon, error_m, None, run[event].category, offset)
                stays.append(self._located(step))
            if flags & LOST:
                stays[-1].until_ms = left_ms
        if taken and run[-1] is not taken[-1]:
            self.gaps.append((*taken[-1][:3], *run[-1][:3]))
        return stays

    def _located(self, step: Step) -> Span:
        """Return the span of a visit, and make its place known to those that follow."""
        known = self._known
        step = located(known, step, self._settings)
        if step.place not in known.rows and (arrival := known.recognise(step)):
            known.arrive(arrival, step.error_m)
        return Span(
            *known.spots[known.rows[step.place or ""]],
            step.since_ms,
            step.until_ms,
            step.time_ms - step.since_ms,
            step.error_m,
            category_key(step.category),
            step.utc_offset_min,
        )
