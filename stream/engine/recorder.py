"""Applying each change that a tracker found to its user's history."""

import dataclasses
import math
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from roamcast.models.history import amend, locate, merging
from roamcast.models.history.amend import Amendment
from roamcast.models.history.arrival import Step
from roamcast.models.history.history import KEPT_OUTCOMES, KEPT_VISITS, History
from roamcast.models.history.late import MAX_HELD, Device, HeldEvent
from roamcast.models.history.spans import Difference, spans
from roamcast.models.settings import Settings
from roamcast.models.tracking.loop import Reason
from roamcast.models.tracking.tracker import (
    ARRIVED,
    CONFIRMED,
    DEPARTED,
    GAP,
    JUMPED,
    LATE,
    LOST,
    PRESUMED,
    RETRACTED,
    REWOUND,
    SEEN,
    SHARED,
    WAYPOINT,
    Rules,
)
from roamcast.models.units import HOUR_MS, SECOND_MS
from roamcast.stream.engine.announcer import Announcer
from roamcast.stream.engine.learner import Learner
from roamcast.stream.engine.records import correction_record
from roamcast.stream.messages.schema import CorrectionKind

SPARSE_MS = HOUR_MS  # Stays cannot be told from journeys if most fixes are further apart than this.
SHARED_JUMPS = 3  # Jumping back to one stay from far away this often suggests a second device.


class Change(Struct, frozen=True, gc=False):
    """A row of `tracker.CHANGE`, followed by the fields of its event."""

    event: int
    slot: int
    flags: int
    time_ms: int
    left_ms: int
    since_ms: int
    lat: float
    lon: float
    error_m: float
    utc_offset_min: float
    from_ms: int
    from_lat: float
    from_lon: float
    device: Device
    event_lat: float
    event_lon: float
    accuracy_m: float
    until_ms: int
    event_offset_min: float
    place: str | None
    category: str | None

    @property
    def is_visit(self) -> bool:
        """Whether the event is a check-in or a known stay, and not a fix."""
        return bool(self.place or self.until_ms)

    def step(self) -> Step:
        """Return the visit that begins."""
        offset_min = None if math.isnan(self.utc_offset_min) else int(self.utc_offset_min)
        until_ms, place, category = self.until_ms, self.place, self.category
        if self.error_m and (self.is_visit or self.flags & (PRESUMED | GAP)):
            until_ms, place, category = 0, None, None  # The stay was over before this event.
        times_ms = self.time_ms, self.since_ms, until_ms
        return Step(*times_ms, self.lat, self.lon, self.error_m, place, category, offset_min)

    def held_event(self) -> HeldEvent:
        """Return the event, as a history holds it."""
        offset_min = None if math.isnan(self.event_offset_min) else int(self.event_offset_min)
        fix = self.time_ms, self.event_lat, self.event_lon, self.is_visit
        accuracy_m = self.accuracy_m if self.accuracy_m > 0 else 0.0
        return HeldEvent(*fix, accuracy_m, self.until_ms, self.place, self.category, offset_min)


class Recorder:
    """Takes one batch's changes into the users' histories, and announces what comes of them."""

    def __init__(
        self, settings: Settings, rules: Rules, learner: Learner, announcer: Announcer
    ) -> None:
        self._settings, self._rules = settings, rules
        self._learner, self._announcer, self._output = learner, announcer, announcer.output

    def apply(self, user: str, history: History, change: Change) -> Reason:
        """Apply a change, and return the reason if the history shows its event to be unusable."""
        self.follow_named_places(user, history, change.time_ms)
        # Waypoints change nothing else, so the visits are the same with them and without.
        flags = change.flags & ~(WAYPOINT | SEEN)
        if change.flags & (SEEN | REWOUND):
            history.seen_ms = change.time_ms
        reason = self._apply(user, history, change, flags) if flags else Reason.NONE
        if change.flags & WAYPOINT and 0 < history.trip_start_ms <= change.time_ms:
            history.add_waypoint(change.time_ms, change.event_lat, change.event_lon)
        return reason

    def _apply(self, user: str, history: History, change: Change, flags: int) -> Reason:
        if flags & LATE:
            return self._hold(user, history, change)
        if flags & REWOUND:
            self._rewind(user, history, change)
        elif history.late.held and flags & ~(GAP | SHARED):
            self.amend(user, history, change.time_ms)
        # Late events may have retracted the presumed stay that the tracker now confirms.
        is_news = flags & CONFIRMED and not (history.presumed or history.is_staying or flags & LOST)
        if flags & ~ARRIVED:
            self._end(user, history, change)
        if history.late.ahead and change.time_ms >= history.late.ahead[0].time_ms:
            self._catch_up(user, history, change)
        if flags & (PRESUMED | ARRIVED) or is_news:
            step = locate.located(history, _after_latest(history, change.step()), self._settings)
            if locate.resumes(history, step):
                self._resume(user, history, step)
                history.jumps_back += flags & JUMPED > 0
                if history.jumps_back == SHARED_JUMPS:
                    self._output.summary.note_shared(user)
            elif flags & PRESUMED:
                self._presume(user, history, step)
            elif not self._arrive(user, history, step) and not step.error_m and change.is_visit:
                return Reason.DUPLICATE
        return Reason.NONE

    def amend(self, user: str, history: History, now_ms: int) -> None:
        """Amend a history with the late events that it holds. `now_ms` is the user's clock."""
        self._carry_out(
            user, history, amend.amendment(history, self._settings, self._rules), now_ms
        )

    def follow_named_places(self, user: str, history: History, time_ms: int) -> None:
        """If the named places have changed, give them the user's places that lie in them."""
        if history.areas_checksum != (checksum := self._settings.areas_checksum):
            if not history.presumed:  # Its place is compared once it is among the others.
                history.areas_checksum = checksum
            self._merge(user, history, merging.newly_named(history, self._settings), time_ms)

    def _merge(
        self, user: str, history: History, mergers: Iterable[merging.Merger], time_ms: int
    ) -> None:
        """Merge places, and publish each merger with the latest visit that it changes, if any."""
        for old, into in list(mergers):
            at = (history.visits.rows["place"] == history.rows[old]).nonzero()[0].tolist()
            self._learner.merge(history, old, into)
            for now in spans(history, at[-1], at[-1] + 1) if at else ():
                was = dataclasses.replace(now, place=old)
                self._publish(user, history, Difference("merged", was, now), time_ms)

    def _end(self, user: str, history: History, change: Change) -> None:
        """Apply all of a change that comes before the beginning of a visit."""
        flags, summary = change.flags, self._output.summary
        if flags & SHARED:
            summary.note_shared(user)
        if flags & GAP:
            before = change.from_ms, change.from_lat, change.from_lon
            history.late.add_gap((*before, change.time_ms, change.event_lat, change.event_lon))
            summary.sparse_fixes += change.time_ms - before[0] > SPARSE_MS and not change.is_visit
        if flags & RETRACTED and history.presumed:
            self._retract(user, history, change.time_ms)
        # A presumed stay that only resumed a visit is taken back by ending that visit again.
        elif flags & (RETRACTED | DEPARTED) and history.is_staying:
            self._leave(user, history, change)
        if flags & CONFIRMED and (step := history.presumed):
            history.presumed = None
            self._arrive(user, history, step, is_news=False)
            history.expected, history.expected_if_presumed = history.expected_if_presumed, None
        if flags & LOST and history.is_staying:
            self._leave(user, history, change)

    def _leave(self, user: str, history: History, change: Change) -> None:
        """End the stay under way, or take it back if late events have left too little of it."""
        if change.left_ms - history.since_ms < self._rules.dwell_ms:
            self._carry_out(user, history, amend.withdrawal(history), change.time_ms)
        else:
            self._depart(
                user, history, change.left_ms, 0 if change.flags & LOST else change.time_ms
            )

    def _arrive(self, user: str, history: History, step: Step, is_news: bool = True) -> bool:
        """Begin a visit that is certain, unless it repeats the current one, and tell if it did."""
        better = locate.better_position(history, step, self._settings.places)
        arrival = history.recognise(step)
        if arrival is None:
            return False
        if history.expected:
            explore, place = history.expected
            rights = place == arrival.place, explore == arrival.explored
            self._output.summary.score(*rights)
            history.outcomes = (*history.outcomes, (arrival.since_ms, *rights))[-KEPT_OUTCOMES:]
        self._announcer.ask_before_move(user, history, step.time_ms)
        self._learner.enter(history, arrival, step.error_m)
        if better:
            mergers = merging.drawn_together(history, self._settings)
            self._merge(user, history, mergers, step.time_ms)
        if is_news:
            self._announcer.arrival(user, history, step.time_ms, step.category, False)
        if better:
            history.move_place(history.here, *better)
        if step.until_ms:
            self._depart(user, history, step.until_ms, step.until_ms)
        return True

    def _presume(self, user: str, history: History, step: Step) -> None:
        """Announce a presumed stay from a copy of the history, and keep it until it is certain."""
        history.presumed = step
        copy = history.with_presumed()
        self._announcer.arrival(user, copy, step.time_ms, step.category, True)
        history.expected_if_presumed = copy.expected

    def _retract(self, user: str, history: History, time_ms: int) -> None:
        self._correct("retracted", user, history.with_presumed(), time_ms)
        history.presumed = history.expected_if_presumed = None
        history.drop_stray_names()

    def _resume(self, user: str, history: History, step: Step) -> None:
        """Go on with the current visit, and announce it if only late events had shown it."""
        self._learner.resume(history, step)
        self._correct("resumed", user, history, step.time_ms)
        if history.visits.rows["found_late"][-1]:
            history.note_announced(step.time_ms)
            self._announcer.arrival(user, history, step.time_ms, step.category, False)

    def _depart(self, user: str, history: History, left_ms: int, time_ms: int) -> None:
        """End the current visit, and announce that at `time_ms` unless it is 0."""
        history.depart(left_ms)
        history.departed_ms = time_ms
        self._announcer.departure(user, history)

    def _correct(self, kind: CorrectionKind, user: str, history: History, time_ms: int) -> None:
        """Publish a correction of the latest visit in a history."""
        (span,) = spans(history, len(history.visits) - 1)
        self._publish(user, history, Difference(kind, span, span), time_ms)

    def _publish(self, user: str, history: History, difference: Difference, time_ms: int) -> None:
        self._output.news.append(correction_record(user, difference, time_ms, history.revision))
        self._output.summary.corrections[difference.kind] += 1
        self._output.stale.add(user)

    def _hold(self, user: str, history: History, change: Change) -> Reason:
        """Keep a late event until such events pause, or return why it cannot be used."""
        late, event = history.late, change.held_event()
        late.device, late.covered_ms = change.device, change.from_ms
        late.first = change.since_ms, change.lat, change.lon
        if reason := amend.refusal(history, event):
            return reason
        if not late.hold(event):
            return Reason.DUPLICATE
        if len(late.held) >= MAX_HELD:
            self.amend(user, history, change.left_ms)
        return Reason.NONE

    def _rewind(self, user: str, history: History, change: Change) -> None:
        """Take back what a wrong clock has dated ahead, and use the late events that showed it."""
        if history.presumed:
            self._retract(user, history, change.time_ms)
        history.end_trip(change.time_ms)
        history.late.device, fix = change.device, change.held_event()
        amendment = amend.rewinding(history, change.from_ms, fix, self._settings, self._rules)
        ahead = [e for e in history.late.held.values() if e.is_visit and e.time_ms > fix.time_ms]
        ahead += [
            span.as_event(change.left_ms)
            for kind, span, _ in amendment.differences
            if kind == "retracted" and span.since_ms > change.time_ms
        ]
        ahead = sorted(history.late.ahead + ahead, key=lambda event: event.time_ms)
        history.late.ahead = ahead[:KEPT_VISITS]
        self._carry_out(user, history, amendment, change.time_ms)

    def _catch_up(self, user: str, history: History, change: Change) -> None:
        """Deal with the visits that a rewinding took back, now that the clock has reached them.

        They may have been right after all, so they are put back unless fixes covered their time.
        """
        time_ms, was_check_in = change.time_ms, history.known_ms == history.since_ms
        ahead = history.late.ahead
        history.late.ahead = [event for event in ahead if event.time_ms > time_ms]
        if change.flags & GAP or change.is_visit or was_check_in:
            for event in ahead:
                if max(event.time_ms, event.until_ms) < time_ms:
                    history.late.hold(event)
            self.amend(user, history, time_ms)

    def _carry_out(self, user: str, history: History, amendment: Amendment, now_ms: int) -> None:
        if history.presumed and any(
            v.since_ms >= history.presumed.since_ms for v in amendment.visits
        ):
            self._retract(user, history, now_ms)  # A late visit has cut it in two.
        self._learner.amend(history, amendment)
        history.drop_stray_names()
        if unused := amendment.too_fast + amendment.foreign:
            self._output.summary.rejections["too_fast"] += unused
        if amendment.foreign:
            self._output.summary.note_shared(user)
        for difference in amendment.differences:
            self._publish(user, history, difference, now_ms)


def _after_latest(history: History, step: Step) -> Step:
    """Return a step, cut short if it is a stay during which a late visit began."""
    if not step.error_m or step.since_ms > history.since_ms or history.known_ms > history.since_ms:
        return step
    since_ms = history.since_ms + SECOND_MS
    return replace(step, since_ms=since_ms, time_ms=max(step.time_ms, since_ms + SECOND_MS))
