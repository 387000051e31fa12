"""This script trains the starting weights of outlooks, on simulated people alone.

    python -m scripts.pretrain_outlook

It overwrites the weights file in the package. The people are some of those whom the other two
scripts learn from, so that they check in, carry phones and drive vans.
"""

from importlib.resources import files

import numpy as np
import polars as pl

from roamcast.models.adaptive.network import untrained
from roamcast.models.adaptive.shared import STARTING_WEIGHTS
from roamcast.models.host import ModelHost
from roamcast.models.outlook.inference import OPTIONS, Networks
from roamcast.models.outlook.model import OutlookModel
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.traces import table
from scripts import pretrain, pretrain_enroute

USERS = 12  # This many people are taken from each city.


def events():
    """Return the event table of the first people of each city, in time order."""
    tables = []
    for n, script in enumerate((pretrain, pretrain_enroute)):
        script.CITIES = [(kind, USERS, scale) for kind, _, scale in script.CITIES]
        tables += [rows.with_columns(pl.col("user") + f"/{n}") for rows in script.cities()]
    return table.in_time_order(pl.concat(tables, how="diagonal"))


def main():
    """Train the networks from scratch, and save their averaged weights."""
    rng = np.random.default_rng(pretrain.SEED)
    networks = Networks(*(untrained(kind, rng) for kind in OPTIONS))
    model = OutlookModel(Settings(), networks)
    model.thinned_steps, model.check_in_share = 150_000, 0.3
    engine = Engine(Settings(), models=[], outlook=ModelHost(model, Settings()))
    visits = sum(len(output.visits) for output in run_engine(engine, events()))
    pretrain.save(networks, files("roamcast.models.outlook") / STARTING_WEIGHTS, visits)


if __name__ == "__main__":
    main()
