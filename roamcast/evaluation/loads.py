"""This module scores the expected loads of areas, beside the weekly mean with a regression.

That baseline matches many deep models of counts in an area (Rodrigues, 2022).
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from roamcast.evaluation.metrics import Figures, Sample
from roamcast.models.settings import Settings
from roamcast.models.tables import Array
from roamcast.models.units import DAY_MS, MINUTE_MS
from roamcast.stream.fleet.contribution import areas_of
from roamcast.stream.fleet.fleet import Fleet
from roamcast.stream.fleet.loads import describe
from roamcast.stream.fleet.personal import Subject

SCORED_MIN = 30, 60
AREAS = 20  # This many areas are scored: those where the most time had been spent.
LAGS_MIN = 30, 60  # The regression also knows the counts of this long ago.
WEEK_MS = 7 * DAY_MS
RULES = "outlook", "regression", "stays_put"


class AreaLoads:
    """Collects the loads of the busiest areas, and scores those asked from `start_ms` on."""

    def __init__(self, visits: pl.DataFrame, settings: Settings, start_ms: int) -> None:
        """`visits` is a table that `whereabouts.with_ends` returned."""
        self._settings, self._start_ms = settings, start_ms
        areas = [
            [describe(area, settings)[0] for area in areas_of(spot, settings)]
            for spot in visits.select("place", "lat", "lon").iter_rows()
        ]
        self._stays = visits.select("time", "left", area=pl.Series(areas)).explode("area")
        earlier_ms = (pl.col("left").clip(None, start_ms) - pl.col("time")).clip(0)
        spent = self._stays.group_by("area").agg(ms=earlier_ms.sum()).filter(pl.col("ms") > 0)
        self._areas = spent.sort("ms", "area", descending=True)["area"][:AREAS].to_list()
        self._times_ms: list[int] = []
        self._known: list[list[int]] = []
        self._expected: dict[int, list[list[float]]] = {minutes: [] for minutes in SCORED_MIN}

    def note_known(self, now_ms: int, subjects: Sequence[Subject]) -> None:
        """Keep how many users are known to be staying in each area."""
        spots = (h.spots[h.here] for _, h, model in subjects if model.is_staying(h, now_ms))
        counts = Counter(area for spot in spots for area in areas_of(spot, self._settings))
        known = {describe(area, self._settings)[0]: n for area, n in counts.items()}
        self._times_ms.append(now_ms)
        self._known.append([known.get(area, 0) for area in self._areas])

    def note_expected(self, now_ms: int, fleet: Fleet) -> None:
        """Keep the loads that a fleet expects. It is asked at each time from `start_ms` on."""
        for minutes, expected in self._expected.items():
            loads = {a.area: a.expected for a in fleet.loads.page(now_ms, minutes, "", None).areas}
            expected.append([loads.get(area, 0.0) for area in self._areas])

    def figures(self) -> Figures:
        """Return each rule's root mean square error by horizon, or nothing if none was asked."""
        if not (self._areas and self._expected[SCORED_MIN[0]]):
            return {}
        found = {}
        for minutes in SCORED_MIN:
            rows = pl.concat(self._rows(i, minutes) for i in range(len(self._areas)))
            sample, every_row = Sample(rows, False), pl.col("user").is_not_null()
            found[str(minutes)] = {
                rule: sample.figure(
                    lambda squares, n: np.sqrt(squares / n),
                    [(pl.col(rule) - pl.col("actual")) ** 2, pl.lit(1)],
                    every_row,
                )
                for rule in RULES
            }
        return {"areas": len(self._areas), "rmse": found}

    def _rows(self, i: int, minutes: int) -> pl.DataFrame:
        """Return the `actual` load of one area at each scored time, beside each rule's answer."""
        stays = self._stays.filter(area=self._areas[i])
        since_ms, left_ms = (stays[end].sort().to_numpy() for end in ("time", "left"))
        first_ms = self._stays.select(pl.min("time")).item()
        now_ms, known = np.array(self._times_ms), np.array(self._known)[:, i]
        then_ms = now_ms + minutes * MINUTE_MS

        def count(times_ms: Array) -> Array:
            begun = since_ms.searchsorted(times_ms, "right")
            return np.asarray(begun - left_ms.searchsorted(times_ms, "right"))

        def weekly_mean(times_ms: Array) -> Array:
            earlier_ms = times_ms[:, None] - np.arange(WEEK_MS, now_ms[-1] - first_ms, WEEK_MS)
            return np.asarray(count(earlier_ms).sum(1) / (earlier_ms >= first_ms).sum(1).clip(1))

        lagged = (count(now_ms - lag * MINUTE_MS) for lag in LAGS_MIN)
        means = weekly_mean(then_ms), weekly_mean(now_ms)
        inputs = np.column_stack([np.ones(len(known)), known, *lagged, *means])
        # The first week has no weekly mean, and so is left out of the fit if it can be spared.
        is_usable = now_ms >= first_ms + WEEK_MS * (self._start_ms - first_ms > 2 * WEEK_MS)
        is_scored, change = now_ms >= self._start_ms, count(then_ms) - known
        fitted_ms = now_ms - (now_ms - self._start_ms) % DAY_MS  # It is fitted afresh each day.
        regression = np.zeros(len(known))
        for until_ms in np.unique(fitted_ms[is_scored]):
            is_fitted, is_today = is_usable & (then_ms < until_ms), fitted_ms == until_ms
            # The fit is of the change from now, and a ridge holds a quiet area's at nothing.
            x, y = inputs[is_fitted], change[is_fitted]
            weights = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)
            regression[is_today] = known[is_today] + inputs[is_today] @ weights
        return pl.DataFrame(
            {
                "user": self._areas[i],  # The intervals come from resampling the areas.
                "actual": count(then_ms[is_scored]),
                "outlook": np.array(self._expected[minutes])[:, i],
                "regression": regression[is_scored].clip(0),
                "stays_put": known[is_scored],
            }
        )
