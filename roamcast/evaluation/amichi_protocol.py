"""The `amichi` protocol follows sections 5 to 7 of Amichi et al. (2021), and adds their tables.

A slot is a quarter of an hour. An anchor is the grid cell in which a user usually is during certain
hours, and it stands in for the fixes that are missing in those hours.
"""

from dataclasses import replace
from itertools import product

import polars as pl

from roamcast.evaluation import metrics
from roamcast.evaluation.metrics import AREA_KM2, EXPLORED, SAID_EXPLORE, TOP_HIT, Figures, Sample
from roamcast.evaluation.protocol import Trial, visits_in, with_a_third_scored
from roamcast.models.amichi.framework import FRAMEWORKS, Framework, Markov
from roamcast.models.errors import RoamcastError
from roamcast.models.geo import grid, localtime
from roamcast.models.host import ModelHost
from roamcast.models.settings import ZONE_SIDES_M, Settings
from roamcast.models.tracking.stays import SLOT_MS
from roamcast.models.units import DAY_MS, HOUR_MS, MINUTE_MS
from roamcast.traces import table

# The local hours at which each anchor's window starts and ends.
ANCHOR_HOURS = {"home": (2, 6), "workplace A": (10, 11), "workplace B": (14, 17)}
DAY_RECORDS = DAY_MS // SLOT_MS  # By default, a day is complete with this many records.
MONTH_DAYS = 28
THRESHOLDS = (0.0, 0.2, 0.4, 0.6)  # The values of `explore_threshold` that are compared.
PLACE_KM2 = (grid.PLACE_M / 1000) ** 2


def trial(
    events: pl.DataFrame, settings: Settings, early: bool = False, day_records: int = DAY_RECORDS
) -> Trial:
    """Return a trial of each user's first 28 complete days, in which a change of cell is a visit.

    A day is complete if its fixes and filled-in slots number at least `day_records`. Users with
    fewer such days are dropped, and RoamcastError is raised if none is left. The last third of each
    user's visits is scored, or with `early` the middle third.
    """
    slots = _slots(events)
    filled = _filled(slots)
    days = pl.concat([slots, filled], how="diagonal").sort("user", "time")
    complete = days.filter(pl.col("records").sum().over("user", "day") >= day_records)
    nth_day = pl.col("day").rank("dense").over("user")
    kept = complete.filter(pl.col("day").n_unique().over("user") >= MONTH_DAYS)
    kept = kept.filter(nth_day <= MONTH_DAYS)
    if kept.is_empty():
        raise RoamcastError(
            f"the amichi protocol needs a user with {MONTH_DAYS} days of {day_records} records "
            "each: give it a longer trace or a lower --day-records, or use --protocol stream"
        )
    counts = {
        "events": len(events),
        "quarter hours with a fix": len(slots),
        "users without a month of complete days": slots["user"].n_unique()
        - kept["user"].n_unique(),
        "users": kept["user"].n_unique(),
        "quarter hours kept": len(kept),
        "of which filled in": kept["anchor"].count(),
    }
    settings = replace(settings, visits="cells")
    events = table.in_time_order(kept.select("user", "time", "lat", "lon", "utc_offset_min"))
    visits = with_a_third_scored(visits_in(events, settings)[0], early)
    counts["visits"] = len(visits)
    return Trial(
        events, settings, visits, counts, ("given",), per_user=True, hides_homes=False, early=early
    )


def _slots(events: pl.DataFrame) -> pl.DataFrame:
    """Return the first fix in each slot, moved to the centre of its cell, with its local day.

    `records` counts the fixes that the slot held.
    """
    lat, lon = pl.col("lat"), pl.col("lon")
    events = events.filter(lat.abs() <= 90, lon.abs() <= 180, (lat != 0) | (lon != 0))
    stated = pl.col("utc_offset_min") if "utc_offset_min" in events else pl.lit(None)
    slots = events.group_by("user", slot=pl.col("time") // SLOT_MS).agg(
        pl.col("time", "lat", "lon").first(), offset=stated.first(), records=pl.len()
    )
    placed = []
    for time_ms, at_lat, at_lon, offset in slots.select("time", lat, lon, "offset").iter_rows():
        centre = grid.centre_of(grid.cell_of(at_lat, at_lon, grid.PLACE_M), grid.PLACE_M)
        offset = localtime.utc_offset_min(*centre, time_ms) if offset is None else int(offset)
        placed.append((*centre, offset))
    schema = {"lat": pl.Float64, "lon": pl.Float64, "utc_offset_min": pl.Int64}
    slots = slots.drop("offset").with_columns(pl.DataFrame(placed, schema, orient="row"))
    return slots.with_columns(day=_local_ms() // DAY_MS).sort("user", "time")


def _local_ms() -> pl.Expr:
    return pl.col("time") + pl.col("utc_offset_min") * MINUTE_MS


def _filled(slots: pl.DataFrame) -> pl.DataFrame:
    """Return a record at the user's anchor for each empty slot in `ANCHOR_HOURS`.

    Only days on which the user has a fix are filled. An anchor is found from the whole trace.
    """
    windows = pl.DataFrame(
        [
            (anchor, clock_ms)
            for anchor, (start, end) in ANCHOR_HOURS.items()
            for clock_ms in range(start * HOUR_MS, end * HOUR_MS, SLOT_MS)
        ],
        ["anchor", "clock_ms"],
        orient="row",
    )
    anchors = (
        slots.with_columns(clock_ms=_local_ms() % DAY_MS // SLOT_MS * SLOT_MS)
        .join(windows, "clock_ms")
        .group_by("user", "anchor", "lat", "lon")
        .len()
        .sort("len", "lat", "lon")
        .unique(["user", "anchor"], keep="last")
    )
    days = slots.unique(["user", "day"], keep="first").select("user", "day", "utc_offset_min")
    time_ms = pl.col("day") * DAY_MS + pl.col("clock_ms") - pl.col("utc_offset_min") * MINUTE_MS
    return (
        days.join(anchors.join(windows, "anchor"), "user")
        .with_columns(time=time_ms, slot=time_ms // SLOT_MS, records=pl.lit(1, pl.UInt32))
        .join(slots, ["user", "slot"], "anti")
        .drop("len", "clock_ms")
    )


def _name(framework: str, threshold: float, side_m: int) -> str:
    return f"{framework}/{threshold:g}/{side_m}"


def variants() -> list[ModelHost]:
    """Return the extra models that `tables` needs.

    They are each framework at each threshold and zone size, and the Markov chain on which the
    location oracle is built.
    """
    hosts = {"chain/": ModelHost(Markov(), Settings())}
    for framework, threshold, side_m in product(FRAMEWORKS, THRESHOLDS, ZONE_SIDES_M):
        settings = Settings(zone_m=side_m, explore_threshold=threshold)
        hosts[_name(framework, threshold, side_m)] = ModelHost(Framework(framework), settings)
    for name, host in hosts.items():
        host.name = name  # With a slash in it, it cannot be the name of another model.
    return list(hosts.values())


def tables(rows: pl.DataFrame) -> Figures:
    """Return the comparisons of Amichi et al. (2021), from the forecasts of the `variants`.

    `purpose` scores the explore-or-return decision. `spatial` scores the first place if a return
    was forecast and the zone if an exploration was, beside two oracles that get every exploration
    right. `table_3` and `table_4` give the share of foreseen explorations that fell in the personal
    and in the joint zone. Every figure is a mean over users.
    """
    samples = {name: Sample(part, True) for (name,), part in rows.group_by("model")}
    every, in_zone = pl.col("user").is_not_null(), pl.col("zone_hit")
    right = pl.when(SAID_EXPLORE).then(in_zone).otherwise(TOP_HIT)
    area = pl.when(SAID_EXPLORE).then(AREA_KM2).otherwise(PLACE_KM2)

    def accuracy(name: str, right: pl.Expr, area: pl.Expr) -> Figures:
        sample = samples[name]
        return {"accuracy": sample.mean(right, every), "area_km2": sample.mean(area, every)}

    def located(name: str) -> metrics.Figure | None:
        return samples[name].figure(
            lambda a, b: a / b, [SAID_EXPLORE & in_zone, SAID_EXPLORE], EXPLORED
        )

    def label(framework: str, threshold: float) -> str:
        return f"{framework} ({threshold})" if threshold else framework

    cases = list(product(FRAMEWORKS, THRESHOLDS))
    spatial = {
        label(*case): {str(m): accuracy(_name(*case, m), right, area) for m in ZONE_SIDES_M}
        for case in cases
    }
    for name, hit in ("markov", TOP_HIT), ("location oracle", TOP_HIT | EXPLORED):
        spatial[name] = dict.fromkeys(
            map(str, ZONE_SIDES_M), accuracy("chain/", hit, pl.lit(PLACE_KM2))
        )
    spatial["zone oracle"] = {
        str(m): accuracy(_name("stmp-psp", 0, m), in_zone | EXPLORED, AREA_KM2)
        for m in ZONE_SIDES_M
    }
    return {
        "purpose": {
            label(framework[:4], threshold): {
                move: metrics.decision(samples[_name(framework, threshold, 1000)], every, explore)
                for move, explore in (("explorations", True), ("returns", False))
            }
            for framework, threshold in cases
            if framework.endswith("psp")
        },
        "spatial": spatial,
        **{
            title: {
                label(framework[:4], threshold): {
                    str(m): located(_name(framework, threshold, m)) for m in ZONE_SIDES_M
                }
                for framework, threshold in cases
                if framework.endswith(zones)
            }
            for title, zones in (("table_3", "psp"), ("table_4", "jsp"))
        },
    }
