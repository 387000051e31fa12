"""This script trains the starting weights of the forecasts on the way, on simulated people alone.

    python -m scripts.pretrain_enroute

It overwrites the weights file in the package. Each simulated city has another size and another
kind of device, and their events are interleaved, so that the weights favour none of them.
"""

from importlib.resources import files
from itertools import cycle

import numpy as np
import polars as pl

from roamcast.models.adaptive.network import untrained
from roamcast.models.adaptive.shared import STARTING_WEIGHTS
from roamcast.models.enroute.inference import OPTIONS, Networks
from roamcast.models.enroute.model import EnrouteModel
from roamcast.models.host import ModelHost
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.simulation.devices import reports_of
from roamcast.stream.engine.core import Engine
from roamcast.traces import table
from scripts.pretrain import DAYS, SEED, SIDES_M, patchy, save, scaled, unsettled

# Each city has its device, its number of people, and the scale of its distances.
CITIES = [
    *(("steady", 60, 1), ("steady", 40, 0.3), ("tunnels", 20, 2)),
    *(("traccar-client", 50, 1), ("traccar-client", 40, 0.3), ("traccar-client", 20, 3)),
    *(("owntracks-ios", 50, 1), ("ignition", 50, 2), ("noisy", 20, 1)),
]


def with_drop_offs(life, rng):
    """Return the life, with every visit to some of its places too short to be a stay.

    Trips then take indirect ways, and some lead back to where they began.
    """
    name, stays, noise = life
    share, is_brief = rng.uniform(0, 0.4), {}
    for i in range(1, len(stays) - 1):
        (spot, since_s, until_s), following = stays[i], stays[i + 1]
        if is_brief.setdefault(
            spot, spot.category not in ("home", "office") and rng.random() < share
        ):
            stays[i] = stays[i]._replace(until_s=since_s + rng.uniform(30, 300))
            way_s = following.since_s - until_s
            stays[i + 1] = following._replace(since_s=stays[i].until_s + way_s)
    return name, stays, noise


def cities():
    """Yield an event table for each city, with ids apart from the others'."""
    for city, (device, users, scale) in enumerate(CITIES):
        rng = np.random.default_rng([SEED, city])
        lives = simulate.lives(users, DAYS, SEED + city)
        lives = (with_drop_offs(unsettled(scaled(life, scale), rng), rng) for life in lives)
        rows = pl.concat(
            patchy(reports_of(life, device), rng, 2 * DAY_MS, rng.uniform(0.1, 0.9))
            for life in lives
        )
        yield rows.drop("category", strict=False).with_columns(pl.col("user") + f"@{city}")


def main():
    """Train the networks from scratch on all the cities, and save their averaged weights."""
    rng = np.random.default_rng(SEED)
    networks = Networks(*(untrained(kind, rng) for kind in OPTIONS))
    hosts = [ModelHost(EnrouteModel(networks), Settings(zone_m=side_m)) for side_m in SIDES_M]
    engine, visits = Engine(Settings(), models=[], enroute=hosts[0]), 0
    events = table.in_time_order(pl.concat(cities(), how="diagonal"))
    for part, host in zip(events.iter_slices(len(events) // 400), cycle(hosts)):
        engine.enroute = host
        visits += sum(len(output.visits) for output in run_engine(engine, part))
    save(networks, files("roamcast.models.enroute") / STARTING_WEIGHTS, visits)


if __name__ == "__main__":
    main()
