"""This module scores the answers with a horizon: outlooks, arrivals at places, and areas' loads.

The replay is paused at regular times to ask for them, so they know only what had been reported.
A user is left out of all answers and outcomes at a time when nobody knows where they really were.
"""

import math
from collections import defaultdict
from functools import partial

import numpy as np
import polars as pl

from roamcast.evaluation.loads import AreaLoads
from roamcast.evaluation.metrics import Figures, Sample
from roamcast.evaluation.protocol import Trial
from roamcast.evaluation.whereabouts import Whereabouts, with_ends
from roamcast.models.tracking.stays import MAX_SILENCE_MS
from roamcast.models.units import HOUR_MS, MINUTE_MS
from roamcast.replay import Pauses
from roamcast.stream.engine.core import Engine
from roamcast.stream.fleet.fleet import Fleet
from roamcast.stream.fleet.personal import SLOT_MS, WITHIN_MIN, Subject

HOURS_AHEAD = 1, 3, 6, 24
OUTLOOK_EVERY_MS = 2 * HOUR_MS
RULES = "outlook", "stays_put", "usual_place"
PLACES = 5  # Arrivals are scored at this many places: named ones, or else those of the most users.
# A trace is paused less often than each half hour if it would otherwise need more pauses than
# this, or more answers about a user for the fleet.
MAX_PAUSES, MAX_ANSWERS = 6000, 60_000

_OUTLOOKS = {
    "time": pl.Int64,
    "hours": pl.Int64,
    "stays_put": pl.String,  # It is null unless the user was known to be in a stay.
    "outlook": pl.String,
    "p": pl.Float64,
}
_ARRIVALS = {"time": pl.Int64, "outlook": pl.Float64}
_EVERY_ROW = pl.col("user").is_not_null()


class Outlooks:
    """Asks an engine questions with a horizon while a trial is replayed, and scores the answers.

    A user's outlooks are scored over the time of their scored visits. The fleet's answers are
    scored over that of the last third of all visits, or the middle third if the trial is early.
    """

    def __init__(self, trial: Trial) -> None:
        visits, self._settings = with_ends(trial.visits), trial.settings
        self._whereabouts = Whereabouts.of_each(visits)
        scored = visits.filter("scored").group_by("user").agg(pl.min("time"), pl.max("left"))
        self._scored_ms = {user: range(*ends) for user, *ends in scored.iter_rows()}
        times_ms = visits["time"].sort().to_list()
        thirds_ms = [times_ms[(len(times_ms) - 1) * n // 3] for n in range(4)]
        self._fleet_ms = range(*(thirds_ms[1:3] if trial.early else thirds_ms[2:]))
        self._loads = AreaLoads(visits, self._settings, self._fleet_ms.start)
        self._places = self._scored_places(visits.filter(pl.col("time") < self._fleet_ms.start))
        self._outlooks: defaultdict[str, list[tuple[object, ...]]] = defaultdict(list)
        self._arrivals: defaultdict[tuple[str, str], list[tuple[object, ...]]] = defaultdict(list)

        gap_ms = pl.col("time").shift(-1).over("user") - pl.col("left")
        known_ms = pl.col("left") - pl.col("time") + gap_ms * (gap_ms <= MAX_SILENCE_MS)
        is_asked = pl.col("time").is_between(self._fleet_ms.start, self._fleet_ms.stop)
        asked_ms = visits.select(known_ms.filter(is_asked).sum()).item()
        needed_ms = max((times_ms[-1] - times_ms[0]) / MAX_PAUSES, asked_ms / MAX_ANSWERS)
        slots = math.ceil(needed_ms / SLOT_MS) or 1
        while math.gcd(slots, 42) > 1:  # The pauses then come round to every half hour of the week.
            slots += 1
        self._period_ms = slots * SLOT_MS

    def pauses(self, engine: Engine) -> Pauses:
        """Return the pauses at which to ask an engine that makes outlooks."""
        return Pauses(self._period_ms, partial(self._ask, engine))

    def figures(self) -> Figures:
        """Return the figures of outlooks by `hours`, of `arrivals` by place, and of `loads`."""
        arrivals = {
            place: self._arrival_figures(place) | {"named": self._settings.is_named(place)}
            for place in self._places
            if self._arrivals
        }
        return {
            "hours": {hours: at for hours, at in self._outlook_figures().items() if at["outlooks"]},
            "arrivals": {place: at for place, at in arrivals.items() if at["arrivals"]},
            "loads": self._loads.figures(),
        }

    def _scored_places(self, visits: pl.DataFrame) -> list[str]:
        used = visits.group_by("place").agg(users=pl.n_unique("user"), visits=pl.len())
        places = used.sort("users", "visits", "place", descending=True)["place"].to_list()
        return (list(filter(self._settings.is_named, places)) or places)[:PLACES]

    def _ask(self, engine: Engine, now_ms: int) -> None:
        histories = engine.users.histories
        users = (user for user, own in self._whereabouts.items() if own.is_known_at(now_ms))
        subjects = engine.subjects({user: histories[user] for user in users if user in histories})
        if now_ms % OUTLOOK_EVERY_MS < self._period_ms:
            for subject in subjects:
                self._ask_outlook(subject, now_ms)
        if now_ms + WITHIN_MIN * MINUTE_MS >= self._fleet_ms.stop:
            return
        self._loads.note_known(now_ms, subjects)
        if now_ms in self._fleet_ms:
            self._ask_fleet(subjects, now_ms)

    def _ask_fleet(self, subjects: list[Subject], now_ms: int) -> None:
        fleet = Fleet.of(subjects, self._settings, now_ms)
        self._loads.note_expected(now_ms, fleet)
        for place in self._places:
            found = fleet.arrivals(place, now_ms, WITHIN_MIN)
            chances = {each.user: each.p for each in found.users} if found else {}
            for user, *_ in subjects:
                self._arrivals[user, place].append((now_ms, chances.get(user, 0)))

    def _ask_outlook(self, subject: Subject, now_ms: int) -> None:
        scored_ms = self._scored_ms.get(subject.user, range(0))
        if now_ms not in scored_ms:
            return
        is_known_at, later_ms = self._whereabouts[subject.user].is_known_at, scored_ms.stop - now_ms
        hours = [
            h for h in HOURS_AHEAD if h * HOUR_MS < later_ms and is_known_at(now_ms + h * HOUR_MS)
        ]
        if hours:
            found = subject.outlook_at(
                self._settings, now_ms, [now_ms + h * HOUR_MS for h in hours]
            )
            for h, slot in zip(hours, found.slots, strict=True):
                top = (slot.places[0].place, slot.places[0].p) if slot.places else (None, None)
                self._outlooks[subject.user].append((now_ms, h, found.place, *top))

    def _outlook_figures(self) -> Figures:
        """Return the figures at each horizon.

        The first place is scored from one stay to another, which is all that the simple rules can
        answer. Its calibration is scored on every outlook.
        """
        tables = []
        for user, answers in self._outlooks.items():
            rows, own = pl.DataFrame(answers, _OUTLOOKS, orient="row"), self._whereabouts[user]
            then_ms = (rows["time"] + rows["hours"] * HOUR_MS).to_numpy()
            actual, usual = own.named(own.at(then_ms)), own.named(own.usual_at(then_ms))
            tables.append(rows.with_columns(user=pl.lit(user), actual=actual, usual_place=usual))
        rows = pl.concat(tables or [pl.DataFrame(schema=_OUTLOOKS)]).with_columns(too_late=False)
        hits = {rule: pl.col(rule).eq_missing(pl.col("actual")) for rule in RULES}
        in_stays = pl.col("stays_put").is_not_null() & pl.col("actual").is_not_null()
        found = {}
        for (hours,), some in sorted(rows.partition_by("hours", as_dict=True).items()):
            sample = Sample(some, False)
            found[str(hours)] = {
                "outlooks": sample.count(in_stays),
                "top1": {rule: sample.mean(hit, in_stays) for rule, hit in hits.items()},
                "top_place_ece": sample.calibration_error(pl.col("p"), hits["outlook"], _EVERY_ROW),
            }
        return found

    def _arrival_figures(self, place: str) -> Figures:
        """Return the figures of the arrivals at one place within the hour."""
        tables = []
        for user, own in self._whereabouts.items():
            if answers := self._arrivals.get((user, place)):
                rows = pl.DataFrame(answers, _ARRIVALS, orient="row")
                now_ms = rows["time"].to_numpy()
                until_ms = now_ms + WITHIN_MIN * MINUTE_MS
                actual = own.arrives(place, now_ms, until_ms)
                usual = own.usually_arrives(place, now_ms, until_ms)
                tables.append(rows.with_columns(user=pl.lit(user), actual=actual, histogram=usual))
        sample, happened = Sample(pl.concat(tables), False), pl.col("actual")
        return {
            "arrivals": sample.count(happened),
            **{
                rule: {
                    "expected_over_actual": sample.figure(
                        np.divide, [pl.col(rule), happened], _EVERY_ROW
                    ),
                    "brier": sample.mean((pl.col(rule) - happened) ** 2, _EVERY_ROW),
                }
                for rule in ("outlook", "histogram")
            },
        }
