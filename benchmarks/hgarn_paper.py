"""This benchmark trains and scores HGARN as the authors of its paper did (Tang et al., 2022).

    python -m benchmarks.hgarn_paper foursquare-nyc.parquet [--explorative] [--epochs N]

There is no validation set and no privacy rule, and the vocabulary includes the test sessions. The
authors score each of 80 epochs on a random draw of the test samples, and report the best. This
prints that figure beside the honest one, which is the last epoch's on all the test samples.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
import torch

from roamcast.evaluation import hgarn_protocol
from roamcast.models.hgarn import training
from roamcast.models.hgarn.config import PAPER, PAPER_EXPLORATIVE
from roamcast.models.hgarn.model import HGARN, PLACE, location_of
from roamcast.models.settings import Settings
from roamcast.traces.hints import Hints
from roamcast.traces.read import read_frame
from roamcast.training import dataset

EPOCHS, BATCH = 80, 64
DEPTHS = np.array([1, 5, 10, 20])
DRAWS = 200  # The authors' choice of an epoch is repeated this often, and averaged.
# The authors keep only the explorative samples that one pass of random draws reaches: 1 - 1/e.
EXPLORATIVE_SHARE = 0.63


@torch.no_grad()
def hits_of(model, data):
    """Return whether each test sample's place is among the first of each of `DEPTHS`."""
    samples = data.held_out & data.ends_week & data.of_interest(model.config)
    plan = training.batches(data, samples, model.config, np.random.default_rng(0))
    ranks = []
    for said in training.forecasts(model.eval(), data, plan):
        place = said.target[:, PLACE, None]
        true = said.locations.gather(1, location_of(place, model.n_locations))
        rank = (said.locations >= true).sum(1)
        ranks.append(rank.where(place[:, 0] < model.n_locations, model.n_locations))
    return torch.cat(ranks).cpu().numpy()[:, None] <= DEPTHS


def as_reported(hits, explorative, rng):
    """Return the recalls that the authors would report, given each epoch's hits.

    A shorter run's last epoch stands for those after it, in which the learning rate is near zero.
    """
    kept = np.flatnonzero(rng.random(len(hits[0])) < (EXPLORATIVE_SHARE if explorative else 1))
    recalls = []
    for of_epoch in hits + hits[-1:] * (EPOCHS - len(hits)):
        size = min(BATCH, len(kept))
        drawn = [rng.choice(kept, size, replace=False) for _ in range(len(kept) // size)]
        recalls.append(of_epoch[np.concatenate(drawn)].mean(0))
    return max(recalls, key=lambda recall: recall[1 if explorative else 0])


def train(config, data, users, graph, epochs):
    """Train a model, and print its recalls after each epoch and then as they would be reported."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    model = HGARN(config, users, graph).to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer, hits = training.optimizer_for(model), []
    np.set_printoptions(precision=3, floatmode="fixed")
    for epoch in range(epochs):
        training.train_epoch(model, optimizer, data, epoch, 0)
        hits.append(hits_of(model, data))
        print(f"epoch {epoch + 1}: recall at {DEPTHS} is {hits[-1].mean(0)}", flush=True)
    rng = np.random.default_rng(0)
    reported = np.array([as_reported(hits, config.explorative, rng) for _ in range(DRAWS)])
    print(f"The last epoch, on all {len(hits[0]):,} samples: {hits[-1].mean(0)}")
    print(f"The best of {EPOCHS} random draws: {reported.mean(0)}, give or take {reported.std(0)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--explorative", action="store_true", help="Reproduce Table 4, not 2.")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    options = parser.parse_args()
    config = PAPER_EXPLORATIVE if options.explorative else PAPER
    events, _ = read_frame(pl.read_parquet(options.file), Hints())
    visits = hgarn_protocol.trial(events, Settings()).visits
    numbered = dataset.number(visits, config, "", held_out=pl.col("held_out"))
    users = len(numbered.vocabulary.users)
    train(config, numbered.sequences, users, numbered.graph, options.epochs)
