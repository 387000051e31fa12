"""This module scores the forecasts on the way, beside simple rules and the forecast on departure.

At each share of a trip's time, the forecast that counts is the latest that had been published.
"""

import math
from collections.abc import Iterable

import numpy as np
import polars as pl

from roamcast.evaluation.metrics import Figures, Sample
from roamcast.evaluation.protocol import Trial
from roamcast.models.geo import grid
from roamcast.models.history.roles import day_of
from roamcast.models.units import HOUR_MS, MINUTE_MS
from roamcast.stream.messages.encoding import to_epoch_ms
from roamcast.stream.messages.schema import Enroute

PROGRESS = {"quarter": 0.25, "half": 0.5, "three_quarters": 0.75}
# Only a trip that was recorded from end to end is scored.
SHORTEST_MS, LONGEST_MS, LEAST_FIXES, LONGEST_GAP_MS = 5 * MINUTE_MS, 3 * HOUR_MS, 6, 10 * MINUTE_MS
SURE_P = 0.7
HOME_P = 0.5  # A forecast that gives the user's home this chance says that they are heading home.
AHEAD_COSINE = math.cos(math.radians(45))  # A place is ahead if it lies within this angle.

_TRIP = ["user", "left"]  # These columns identify a trip.
_FORECASTS = {
    "user": pl.String,
    "left": pl.Int64,
    "published": pl.Int64,
    "here_lat": pl.Float64,
    "here_lon": pl.Float64,
    "p_home": pl.Float64,
    "enroute_place": pl.String,
    "enroute_lat": pl.Float64,
    "enroute_lon": pl.Float64,
    "enroute_p": pl.Float64,
    "eta_p10": pl.Int64,
    "eta_p50": pl.Int64,
    "eta_p90": pl.Int64,
    "zone_lat": pl.Float64,
    "zone_lon": pl.Float64,
}
_EVERY_ROW = pl.col("user").is_not_null()


class Trips:
    """Collects the forecasts that are made on a trial's scored trips, and scores them.

    Attributes:
        rows: The scored moves that count as trips, as `moves_of` returns them, with each `home`.
    """

    def __init__(self, trial: Trial, moves: pl.DataFrame) -> None:
        self._visits, self._side_m = trial.visits, trial.settings.zone_m
        lasted = (pl.col("next_time") - pl.col("left")).is_between(SHORTEST_MS, LONGEST_MS)
        trips = moves.filter("next_scored", "departure_seen", lasted).sort("left")
        tables = [trial.events] if isinstance(trial.events, pl.DataFrame) else trial.events
        recorded = _recorded(trips, tables) if len(trips) else trips
        self.rows = (
            trips.join(recorded, _TRIP, "semi", maintain_order="left")
            .join(trial.visits.select("user", "visit", "lat", "lon"), ["user", "visit"])
            .join(_homes(trial.visits), "user", "left")
        )
        self._homes = {(u, t): home for u, t, home in self.rows.select(*_TRIP, "home").iter_rows()}
        self._forecasts = [pl.DataFrame(schema=_FORECASTS)]

    def note(self, forecasts: Iterable[Enroute]) -> None:
        """Keep those of some forecasts that were made on the scored trips."""
        rows = []
        for f in forecasts:
            if (trip := (f.user, to_epoch_ms(f.origin.left))) in self._homes:
                top, where = f.places[0], (to_epoch_ms(f.time), f.lat, f.lon)
                p_home = sum(place.p for place in f.places if place.place == self._homes[trip])
                eta = map(to_epoch_ms, (top.eta.p10, top.eta.p50, top.eta.p90))
                answer = top.place, top.lat, top.lon, top.p, *eta, f.zone.lat, f.zone.lon
                rows.append((*trip, *where, p_home, *answer))
        if rows:
            self._forecasts.append(pl.DataFrame(rows, _FORECASTS, orient="row"))

    def figures(self, answers: pl.DataFrame) -> Figures:
        """Return the figures at each share of the trips' time, and those of heading home.

        `answers` holds `adaptive`'s rows from `run_trial`. Until a trip's first forecast on the
        way, the one from the arrival before it counts.
        """
        forecasts, trips = pl.concat(self._forecasts).sort("published"), self.rows
        for moment in "arrived", "departed":
            top = pl.col("^top_.*$").name.replace("top", moment)
            said = answers.filter(moment=moment).select("user", "visit", top)
            trips = trips.join(said, ["user", "visit"], "left")
        progress = {
            name: _figures(Sample(self._at(share, trips, forecasts), False), self._side_m)
            for name, share in PROGRESS.items()
        }
        return {"trips": len(trips), **progress, "heading_home": _heading_home(trips, forecasts)}

    def _at(self, share: float, trips: pl.DataFrame, forecasts: pl.DataFrame) -> pl.DataFrame:
        """Return each trip with the answers that stood after a share of its time."""
        now = pl.col("left") + (share * (pl.col("next_time") - pl.col("left"))).cast(pl.Int64)
        rows = (
            trips.with_columns(now=now, too_late=False)
            .sort("now")
            .join_asof(
                forecasts, left_on="now", right_on="published", by=_TRIP, check_sortedness=False
            )
        )
        return rows.hstack(_nearest_ahead(rows, self._visits)).with_columns(
            pl.coalesce(f"{rule}_{field}", f"arrived_{field}")
            for rule in ("enroute", "nearest_ahead")
            for field in ("place", "lat", "lon")
        )


def _recorded(trips: pl.DataFrame, tables: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Return the user and the start of each trip that has enough fixes, and no long gap."""
    time, ends = pl.col("time"), trips.select(*_TRIP, "next_time")
    pieces = pl.concat(
        rows.select("user", "time")
        .join_asof(ends, left_on="time", right_on="left", by="user", check_sortedness=False)
        .filter(time <= pl.col("next_time"))
        .group_by(*_TRIP, "next_time")
        .agg(fixes=pl.len(), start=time.min(), end=time.max(), gap=time.diff().max())
        for rows in tables
    )
    gap_before = pl.col("start") - pl.col("end").shift().over(_TRIP).fill_null(pl.col("left"))
    gap_after = pl.col("next_time") - pl.col("end").max().over(_TRIP)
    longest_gap = pl.max_horizontal("gap", gap_before, gap_after).max().over(_TRIP)
    return pieces.filter(
        pl.col("fixes").sum().over(_TRIP) >= LEAST_FIXES, longest_gap <= LONGEST_GAP_MS
    )


def _homes(visits: pl.DataFrame) -> pl.DataFrame:
    """Return each user's `home`, which is where they spent the most nights, if they spent any."""
    first, last = (day_of(pl.col(time), pl.col("utc_offset_min")) for time in ("time", "left"))  # type: ignore[arg-type]
    nights = visits.group_by("user", home="place").agg(nights=last - first)
    nights = nights.with_columns(pl.col("nights").list.sum()).filter(pl.col("nights") > 0)
    return nights.sort("nights", "home").group_by("user").agg(pl.col("home").last())


def _nearest_ahead(rows: pl.DataFrame, visits: pl.DataFrame) -> pl.DataFrame:
    """Return for each row the nearest place that the user knew, beyond here from the origin."""
    firsts = visits.unique(["user", "place"], keep="first", maintain_order=True)
    known = {
        user: (own["place"].to_list(), *own.select("visit", "lat", "lon").to_numpy().T)
        for (user,), own in firsts.partition_by("user", as_dict=True).items()
    }
    found: list[tuple[object, ...]] = []
    for user, visit, *points in rows.select("user", "visit", "^(here_)?l(at|on)$").iter_rows():
        (names, since, lats, lons), (from_lat, from_lon, lat, lon) = known[user], points
        found.append((None, None, None))
        if lat is not None:
            shrink = grid.shrink_at(lat)
            heading = complex(grid.wrap(lon - from_lon) * shrink, lat - from_lat)
            offsets = ((lons - lon + 180) % 360 - 180) * shrink + 1j * (lats - lat)
            is_ahead = np.cos(np.angle(offsets * heading.conjugate())) >= AHEAD_COSINE
            if len(ahead := np.flatnonzero(is_ahead & (since <= visit))):
                at = ahead[abs(offsets[ahead]).argmin()]
                found[-1] = names[at], lats[at], lons[at]
    schema = {"place": pl.String, "lat": pl.Float64, "lon": pl.Float64}
    return pl.DataFrame(found, schema, orient="row").select(pl.all().name.prefix("nearest_ahead_"))


def _offsets_km(one: str, other: str) -> tuple[pl.Expr, pl.Expr]:
    """Return how far east and north one point is of another. A prefix of columns names each."""
    lat, km = pl.col(f"{one}lat"), grid.M_PER_DEGREE / 1000
    east = ((pl.col(f"{one}lon") - pl.col(f"{other}lon") + 180) % 360 - 180) * lat.radians().cos()
    return km * east, km * (lat - pl.col(f"{other}lat"))


def _apart_km(one: str, other: str) -> pl.Expr:
    east, north = _offsets_km(one, other)
    return (east**2 + north**2).sqrt()


def _figures(sample: Sample, side_m: int) -> Figures:
    """Return the figures at one share of the trips' time.

    The time of arrival is scored on the trips whose first place was right.
    """
    hits = {
        rule: pl.col(f"{rule}_place").eq_missing(pl.col("next_place"))
        for rule in ("enroute", "departed", "nearest_ahead")
    }
    places = {
        rule: {
            "top1": sample.mean(hit, _EVERY_ROW),
            "median_km": sample.median(
                _apart_km(f"{rule}_", "next_"), pl.col(f"{rule}_lat").is_not_null()
            ),
        }
        for rule, hit in hits.items()
    }
    has_spoken, hit = pl.col("published").is_not_null(), hits["enroute"]
    is_sure, is_right = (pl.col("enroute_p") > SURE_P).fill_null(False), has_spoken & hit
    per_km = (pl.col("published") - pl.col("left")) / _apart_km("here_", "").clip(0.001)
    etas = {
        "enroute": pl.col("eta_p50"),
        "distance_over_speed": pl.col("published") + per_km * _apart_km("enroute_", "here_"),
    }
    in_zone = pl.max_horizontal(km.abs() for km in _offsets_km("zone_", "next_")) <= side_m / 2000
    return {
        "places": places,
        "published": sample.mean(has_spoken, _EVERY_ROW),
        "sure": sample.mean(is_sure, _EVERY_ROW),
        "right_if_sure": sample.mean(hit, is_sure),
        "top_place_ece": sample.calibration_error(pl.col("enroute_p"), hit, has_spoken),
        "zone_hits": sample.mean(in_zone, has_spoken & pl.col("next_explored")),
        "eta_miss_min": {
            rule: sample.median((eta - pl.col("next_time")).abs() / MINUTE_MS, is_right)
            for rule, eta in etas.items()
        },
        "eta_coverage": sample.mean(pl.col("next_time").is_between("eta_p10", "eta_p90"), is_right),
    }


def _heading_home(trips: pl.DataFrame, forecasts: pl.DataFrame) -> Figures:
    """Return how many homecomings were foreseen and how early, and how many alarms were false."""
    alarms = forecasts.filter(pl.col("p_home") >= HOME_P).group_by(_TRIP).agg(pl.min("published"))
    sample = Sample(trips.join(alarms, _TRIP, "left"), False)
    warned = (pl.col("published") < pl.col("next_time")).fill_null(False)
    went_home = pl.col("next_place").eq_missing(pl.col("home"))
    warning_min = (pl.col("next_time") - pl.col("published")) / MINUTE_MS
    return {
        "homecomings": sample.count(went_home),
        "foreseen": sample.mean(warned, went_home),
        "median_warning_min": sample.median(warning_min, went_home & warned),
        "false_alarms": sample.mean(~went_home, warned),
    }
