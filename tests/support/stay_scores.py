"""Scores of reported stays against true ones, or against those of another run.

A table of stays has `user`, `lat`, `lon`, `since` and `until`, which is null while a stay lasts.
Reported stays also have `place` and `announced`. Times are UTC datetimes or epoch milliseconds.
A share of nothing is NaN.
"""

import math

import polars as pl

from roamcast.models.geo.grid import EARTH_RADIUS_M
from roamcast.models.units import HOUR_MS, MINUTE_MS

NEAR_M, SAME_M, APART_M = 900, 200, 1000
COUNTED_MS, ON_TIME_MS = 30 * MINUTE_MS, 25 * MINUTE_MS
# A history keeps 512 visits, so one that lists nearly as many may have forgotten its oldest.
NEARLY_FULL = 480
FOR_EVER_MS = 2**60
TIMES = pl.col("^(since|until|announced)$")


def device_scores(true, events, reported, retracted=0):
    """Score the stays reported from `events` against those of `simulate.stays_of`.

    A true stay counts if it lies a kilometre from the stays before and after, and lasts for 30
    minutes between its device's first event and its last. No stay finder could know of the rest
    of it, and nothing else is left out.

    - `found` is the share of counted stays that have a match within 900 m.
    - `false` is the number of reported stays that match no true stay, counted or not, as a share
      of the counted stays. All but one piece of a split stay are false.
    - `on_time` is the share of counted stays that were announced, in any piece, within 25 minutes
      of the true arrival.
    - `home` is the share of the counted and found stays at home that have their user's commonest
      id for it.
    - `retracted` is the share of announced visits that were taken back, given their number.
    """
    true, reported = _prepared(true.rename({"time": "since"})), _prepared(reported)
    spans = events.group_by("user").agg(first=pl.min("time"), last=pl.max("time"))
    seen_ms = pl.min_horizontal("end", "last") - pl.max_horizontal("since", "first")
    counted = true.join(spans, on="user").filter("apart", seen_ms >= COUNTED_MS)
    candidates = _candidates(true, reported, NEAR_M)
    pairs = _one_to_one(candidates)
    found = pairs.join(counted, on="row", how="semi")
    spare = candidates.join(pairs, on="row_other", how="anti").join(found, on="row", how="semi")
    on_time = pl.concat([found, spare]).filter(
        (pl.col("announced") - pl.col("since")).abs() <= ON_TIME_MS
    )
    homes = found.filter(category="home").group_by("user", "place_other").len()
    return {
        "stays": len(counted),
        "found": _share(len(found), len(counted)),
        "false": _share(len(reported) - len(pairs), len(counted)),
        "on_time": _share(on_time["row"].n_unique(), len(counted)),
        "home": _share(homes.group_by("user").agg(pl.max("len"))["len"].sum(), homes["len"].sum()),
        "retracted": _share(retracted, retracted + reported["announced"].count()),
    }


def thinning_scores(whole, thinned):
    """Score a real trace's finished stays of an hour or more, given those of its thinned copy.

    `on_time` is the share that were announced within 25 minutes of their start. `found` is the
    share of those `apart`, a kilometre from both neighbours, that have a match within 900 m.
    """
    whole = _prepared(whole)
    long = whole.filter(pl.col("until") - pl.col("since") >= HOUR_MS)
    apart = long.filter("apart")
    pairs = _one_to_one(_candidates(whole, _prepared(thinned), NEAR_M))
    on_time = long.filter(pl.col("announced") - pl.col("since") <= ON_TIME_MS)
    return {
        "stays": len(long),
        "on_time": _share(len(on_time), len(long)),
        "apart": len(apart),
        "found": _share(len(apart.join(pairs, on="row", how="semi")), len(apart)),
    }


def disorder_scores(expected, reported):
    """Score the stays from a disordered delivery against those `expected` from the sorted trace.

    `matched` have a match within 200 m, and `extra` are reported stays with none. Both are shares
    of the expected stays. Where either history is full, only stays from its oldest on are counted.
    """
    expected, reported = _prepared(expected), _prepared(reported)
    pairs = _one_to_one(_candidates(expected, reported, SAME_M))
    oldest = [t.group_by("user").agg(pl.min("since"), pl.len()) for t in (expected, reported)]
    full = pl.concat(oldest).filter(pl.col("len") >= NEARLY_FULL)
    starts = full.group_by("user").agg(start=pl.max("since"))
    expected, reported = (
        t.join(starts, on="user", how="left").filter(
            pl.col("since") >= pl.col("start").fill_null(0)
        )
        for t in (expected, reported)
    )
    matched = expected.join(pairs, on="row", how="semi")
    extra = reported.join(pairs, left_on="row", right_on="row_other", how="anti")
    return {
        "stays": len(expected),
        "matched": _share(len(matched), len(expected)),
        "extra": _share(len(extra), len(expected)),
    }


def _prepared(stays):
    """Number the stays, and add each one's `end` and whether it is `apart` from its neighbours."""
    in_ms = pl.selectors.datetime().dt.epoch("ms")
    stays = stays.with_columns(in_ms).with_columns(TIMES.cast(pl.Int64)).sort("user", "since")
    end = pl.coalesce("until", pl.col("since").shift(-1).over("user"), FOR_EVER_MS)
    before, after = (
        _metres(pl.col("lat").shift(n), pl.col("lon").shift(n)).over("user").fill_null(math.inf)
        for n in (1, -1)
    )
    return stays.with_row_index("row").with_columns(
        end=pl.max_horizontal(end, pl.col("since") + 1),  # A stay of no length can still overlap.
        apart=(before >= APART_M) & (after >= APART_M),
    )


def _candidates(stays, others, within_m):
    """Return the pairs that overlap in time and lie near each other, longest overlap first."""
    overlap = pl.min_horizontal("end", "end_other") - pl.max_horizontal("since", "since_other")
    pairs = stays.lazy().join(others.lazy(), on="user", suffix="_other").filter(overlap > 0)
    near = pairs.filter(_metres(pl.col("lat_other"), pl.col("lon_other")) <= within_m)
    return near.sort(-overlap, "row", "row_other").collect()


def _one_to_one(candidates):
    taken, taken_others, kept = set(), set(), []
    for i, (row, other) in enumerate(candidates.select("row", "row_other").rows()):
        if row not in taken and other not in taken_others:
            taken.add(row)
            taken_others.add(other)
            kept.append(i)
    return candidates[kept] if kept else candidates


def _metres(lat, lon):
    north, east = (((a - pl.col(b)) / 2).radians().sin() for a, b in ((lat, "lat"), (lon, "lon")))
    across = lat.radians().cos() * pl.col("lat").radians().cos()
    return 2 * EARTH_RADIUS_M * (north**2 + across * east**2).sqrt().arcsin()


def _share(part, whole):
    return part / whole if whole else math.nan
