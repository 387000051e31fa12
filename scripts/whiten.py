"""This script makes the matrices that whiten the gradients of the `adaptive` model's networks.

    python -m scripts.whiten

It overwrites their file in the package. Each matrix follows from how a network's inputs rise and
fall together, among the simulated people of `pretrain.py`.
"""

from importlib.resources import files

import numba
import numpy as np
import polars as pl

from roamcast.models.adaptive import discoveries, leave, novelty, returns, zone
from roamcast.models.adaptive.inference import Networks
from roamcast.models.adaptive.model import STARTING_WEIGHTS, WHITENING
from roamcast.models.adaptive.network import AVERAGE, score, softmax
from roamcast.models.adaptive.situation import AT_ARRIVAL, AT_DEPARTURE, AT_GIVEN_TIME, situate
from roamcast.models.base import Model
from roamcast.models.context import packed_tables
from roamcast.models.crowd.crowd import CrowdTables
from roamcast.models.host import ModelHost
from roamcast.models.settings import Settings
from roamcast.replay import run_engine
from roamcast.stream.engine.core import Engine
from roamcast.traces import table
from scripts.pretrain import cities

FOLDER = files("roamcast.models.adaptive")
# A step is `GAIN` times as long in a direction in which the inputs hardly vary, and half of that
# where their mean square is `HALVED_AT`.
GAIN, HALVED_AT = 4.0, 0.1


@numba.njit(error_model="numpy")
def inputs_of(networks, places, visits, crowd, moment, start_ms, side_m):
    """Return the inputs of each network for one forecast, in the order of `Networks`."""
    now = situate(places, visits, moment, start_ms)
    own, options = returns.options(places, visits, crowd, now)
    listed = score(networks.returns[AVERAGE], options.view(np.float32))
    others = novelty.options(places, visits, crowd, now, own)
    unlisted = score(networks.novelty[AVERAGE], others.view(np.float32))
    rows, public = discoveries.options(places, visits, crowd, now, own)
    new = score(networks.discoveries[AVERAGE], public.view(np.float32))
    _, centred = zone.options(visits, crowd, now, rows, softmax(new.scores), side_m)
    squares = score(networks.zone[AVERAGE], centred.view(np.float32))
    times = leave.options(visits, situate(places, visits, AT_ARRIVAL, start_ms))
    spans = score(networks.leave[AVERAGE], times.view(np.float32))
    return listed.inputs, unlisted.inputs, new.inputs, squares.inputs, spans.inputs


class Observer(Model):
    """Sums the products of each network's inputs, at one moment of every move in rotation."""

    def __init__(self):
        self.networks = Networks(**np.load(str(FOLDER / STARTING_WEIGHTS)))
        self.products, self.options = [0.0] * 5, [0] * 5

    def learn_one(self, context, arrival):
        history, crowd = packed_tables(context)
        live = AT_DEPARTURE if history.left_ms else AT_ARRIVAL
        moment = (AT_ARRIVAL, live, AT_GIVEN_TIME)[history.n_visits % 3]
        tables = (
            history.places.rows,
            history.visits.rows,
            CrowdTables(*crowd.tables_from(history.key)),
        )
        found = inputs_of(self.networks, *tables, moment, arrival.since_ms, context.zone_m)
        for i, inputs in enumerate(found):
            self.products[i] += (inputs.T @ inputs).astype(float)
            self.options[i] += len(inputs)


def whitening(mean_products):
    squares, directions = np.linalg.eigh(mean_products)
    gains = GAIN * HALVED_AT / (HALVED_AT + squares)
    return ((directions * gains) @ directions.T).astype(np.float32)


def main():
    observer, settings = Observer(), Settings()
    engine = Engine(settings, models=[ModelHost(observer, settings)], plan=lambda *_: ())
    events = table.in_time_order(pl.concat(cities(), how="diagonal"))
    visits = sum(len(output.visits) for output in run_engine(engine, events))
    means = map(np.divide, observer.products, observer.options, strict=True)
    np.savez(str(FOLDER / WHITENING), **Networks(*map(whitening, means))._asdict())
    print(f"{FOLDER / WHITENING}: made from {visits:,} visits")


if __name__ == "__main__":
    main()
