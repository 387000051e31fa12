"""Runs the stay finder over late events, apart from the user's own tracker."""

import math

import numpy as np

from roamcast.models.history.arrival import Step, category_key
from roamcast.models.history.history import History
from roamcast.models.history.late import Gap, HeldEvent
from roamcast.models.history.locate import located
from roamcast.models.history.spans import Span
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.tracking import tracker
from roamcast.models.tracking.loop import Columns, Reason, track
from roamcast.models.tracking.tracker import ARRIVED, CONFIRMED, DEPARTED, LOST, TRACKER, Rules


class LateFinder:
    """Finds and locates the visits in late events, with a tracker and a history of its own."""

    def __init__(self, history: History, settings: Settings, rules: Rules) -> None:
        self._known, self._settings = history.copy(), settings
        self._rules = rules._replace(waypoints=False)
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
        offset_min = np.array(offsets_min, float)
        events = Columns(
            zeros, times, lat, lon, np.array(accuracies_m), times, zeros, zeros, offset_min
        )
        rows["device"], named = self.device, self._settings.places
        reasons, changes, _ = track(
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
