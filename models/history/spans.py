"""Visits as spans of time, which an amendment cuts, joins and compares."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from roamcast.models.geo import grid
from roamcast.models.history.history import History, PlainSpot
from roamcast.models.history.late import Device, HeldEvent
from roamcast.models.history.locate import EXCURSION_MS
from roamcast.models.tracking.tracker import Rules
from roamcast.models.units import SECOND_MS

ONGOING = 2**62  # The end of a stay that is still under way.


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

    kind: Literal["retracted", "resumed", "found", "revised", "merged"]
    was: Span
    now: Span


def spans(history: History, first: int, end: int | None = None) -> list[Span]:
    """Return a history's visits in a range of rows, none of whose places may have been dropped."""
    errors_m, found = history.places.rows["error_m"].tolist(), []
    for visit in history.visits.rows[first:end].tolist():
        _, since_ms, unknown_s, stay_s, category, row, offset_min, explored, found_late = visit
        times_ms = since_ms, since_ms + stay_s * SECOND_MS if stay_s >= 0 else 0
        spot: PlainSpot = history.spots[row]
        rest = unknown_s * SECOND_MS, errors_m[row], category, offset_min, found_late
        found.append(Span(*spot, *times_ms, *rest, is_whole=True, explored=explored))
    if found and history.is_staying and end in (None, len(history.visits)):
        found[-1].until_ms = ONGOING
    return found


def differences_of(old: list[Span], new: list[Span]) -> list[Difference]:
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


def pieces_outside(span: Span, cuts: list[tuple[int, int]]) -> Iterator[Span]:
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


def joined_up(spans: list[Span], device: Device, rules: Rules) -> list[Span]:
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
    apart_m = grid.apart_m(last.lat, last.lon, span.lat, span.lon)
    # Pieces that touch have a fix in common, which may have snapped to either of two places.
    return span.since_ms <= last.until_ms and apart_m <= 2 * rules.radius_m + span.error_m
