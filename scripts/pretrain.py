"""This script trains the starting weights of the `adaptive` model, on simulated people alone.

    python -m scripts.pretrain

It overwrites the weights file in the package. Real traces are patchy in many ways, so each
simulated city is recorded in a different way. The cities' events are interleaved, so that the
weights favour none of them. A `life` is one person's name, stays and random generator, as
`simulate.lives` yields them. Run `whiten.py` afterwards, which reads the new weights.
"""

from importlib.resources import files
from itertools import cycle

import numpy as np
import polars as pl

from roamcast.models.adaptive.inference import OPTIONS, Networks
from roamcast.models.adaptive.model import STARTING_WEIGHTS, Adaptive
from roamcast.models.adaptive.network import AVERAGE, LATEST
from roamcast.models.host import ModelHost
from roamcast.models.settings import Settings
from roamcast.models.units import DAY_MS, HOUR_MS
from roamcast.replay import run_engine
from roamcast.simulation import simulate
from roamcast.simulation.city import Stay
from roamcast.simulation.roads import DAY_S, Spot
from roamcast.stream.engine.core import Engine
from roamcast.traces import table

SEED = 1_000_000  # This seed is far from any that a demo, test or benchmark would use.
DAYS = 120
SIDES_M = (1000, 800, 1000, 2000, 1000, 4000)  # Training cycles through these sides of the zone.
# The count of training steps that is saved with the weights, in place of the true one. It sets how
# fast they go on learning.
STEPS = 2000


def check_ins(life, rng):
    """Record a life as check-ins, with gaps of days in which the person loses interest.

    People check in at some kinds of place more than at others, and half of them never at home.
    """
    stays = simulate.stays_of(life).drop("until")
    keen = {name: rng.beta(0.9, 1.1) for name in sorted(set(stays["category"]))}
    keen["home"] *= rng.random() < 0.5
    told = rng.random(len(stays)) < stays["category"].replace_strict(keen).to_numpy()
    return patchy(stays.filter(told), rng, 2 * DAY_MS, rng.uniform(0.4, 1))


def known_stays(life, rng):
    """Record a life as stays with a known end, of which a few days are missing."""
    return patchy(simulate.stays_of(life), rng, DAY_MS, 0.95)


def phone(life, rng):
    """Record a life as a phone would, with a fix every 4, 10 or 20 minutes and some gaps."""
    fixes = simulate.fixes_of(life, rng.choice([240, 600, 1200])).drop("category")
    return patchy(fixes, rng, 6 * HOUR_MS, rng.uniform(0.8, 1))


def logger(life, rng):
    """Record a life as a GPS logger would that is on for some trips and has no signal indoors."""
    fixes = simulate.fixes_of(life, 120)
    outdoors = pl.col("category").is_null()
    fixes = fixes.filter(outdoors | outdoors.shift(1) | outdoors.shift(-1)).drop("category")
    return patchy(fixes, rng, 12 * HOUR_MS, rng.uniform(0.3, 0.9))


def unsettled(life, rng):
    """Return the life, in which by chance the person travels, moves house or changes jobs.

    Such changes teach the weights to let go of a habit.
    """
    name, stays, noise = life
    if rng.random() < 0.3:
        from_s, away_m = (
            rng.uniform(10, DAYS) * DAY_S,
            rng.choice([-1, 1]) * 10 ** rng.uniform(4.5, 6),
        )
        to_s = from_s + rng.choice([2, 4, 7, 14, DAYS]) * DAY_S
        for i, (spot, since_s, until_s) in enumerate(stays):
            if from_s < since_s < to_s:
                there = spot._replace(name=f"{spot.name}-{name}", north_m=spot.north_m + away_m)
                stays[i] = Stay(there, since_s, until_s)
    for category in ("home", "office"):
        if rng.random() < 0.25:
            from_s, (east_m, north_m) = rng.uniform(20, DAYS) * DAY_S, rng.normal(0, 2500, 2)
            for i, (spot, since_s, until_s) in enumerate(stays):
                if spot.category == category and since_s > from_s:
                    at = spot.east_m + east_m, spot.north_m + north_m
                    stays[i] = Stay(Spot(f"new-{category}-{name}", category, *at), since_s, until_s)
    return name, stays, noise


def scaled(life, scale):
    """Return the life with all distances scaled, as if the city were a campus or a county."""
    name, stays, noise = life
    spots = (s._replace(east_m=s.east_m * scale, north_m=s.north_m * scale) for s, _, _ in stays)
    return name, [stay._replace(spot=spot) for stay, spot in zip(stays, spots, strict=True)], noise


def patchy(rows, rng, spell_ms, share):
    """Keep a random `share` of the periods of length `spell_ms`, from a random day onwards."""
    spells = ((rows["time"] - simulate.START_MS) // spell_ms).to_numpy()
    kept = rng.random(spells.max(initial=0) + 1) < share
    return rows.filter(kept[spells] & (spells * spell_ms >= rng.integers(DAYS - 20) * DAY_MS))


# Each city has the function that records it, its number of people, and the scale of its distances.
CITIES = [
    *((check_ins, 500, 1), (check_ins, 150, 0.3), (check_ins, 60, 0.08)),
    *((known_stays, 50, 1), (known_stays, 25, 0.1), (known_stays, 25, 4)),
    *((phone, 120, 1), (phone, 40, 0.3), (phone, 25, 0.15)),
    *((logger, 250, 1), (logger, 80, 0.4)),
]


def cities():
    """Yield an event table for each city, with ids and longitudes apart from the others'."""
    for city, (record, users, scale) in enumerate(CITIES):
        rng = np.random.default_rng([SEED, city])
        lives = simulate.lives(users, DAYS, SEED + city)
        rows = pl.concat(record(unsettled(scaled(life, scale), rng), rng) for life in lives)
        names = pl.col("^(user|place)$") + f"@{city}"
        yield rows.with_columns(names, pl.col("lon") + 5 * city)


def main():
    """Train the networks from scratch on all the cities, and save their averaged weights."""
    networks = Networks.untrained(SEED)
    # Pretraining learns from every move, and its gradients are not whitened.
    unchanged = Networks(*(np.eye(len(kind), dtype=np.float32) for kind in OPTIONS))
    engine, visits = Engine(Settings()), 0
    events = table.in_time_order(pl.concat(cities(), how="diagonal"))
    for part, side_m in zip(events.iter_slices(len(events) // 400), cycle(SIDES_M)):
        engine.models = [
            ModelHost(Adaptive(networks, unchanged, least_share=1), Settings(zone_m=side_m))
        ]
        visits += sum(len(output.visits) for output in run_engine(engine, part))
    save(networks, files("roamcast.models.adaptive") / STARTING_WEIGHTS, visits)


def save(networks, path, visits):
    """Write the networks' averaged weights to a file, and say how many visits taught them."""
    for network in networks:
        network[LATEST] = network[AVERAGE]
        network[:, -1] = STEPS
    np.savez(str(path), **networks._asdict())
    print(f"{path}: learned from {visits:,} visits")


if __name__ == "__main__":
    main()
