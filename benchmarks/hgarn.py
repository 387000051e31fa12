"""This benchmark times HGARN's scoring and training beside a plain implementation.

    python -m benchmarks.hgarn [--gpu]

The plain implementation computes the dense graph on every call and replays each user's whole
history. It has the sizes of the HGARN paper (Tang et al., 2022), and roamcast's is timed at those
sizes and at its defaults. Weights and visits are random, and there are as many users, locations and
visits as in Foursquare NYC. Only torch, NumPy and safetensors are needed.
"""

import argparse
import ctypes
import sys
import time
from itertools import product
from statistics import median

import torch

from roamcast.models.hgarn import training
from roamcast.models.hgarn.config import PAPER, Config
from roamcast.models.hgarn.scorer import Scorer
from tests.support import networks
from tests.support.hgarn_paper import Dense

USERS, LOCATIONS, ACTIVITIES, NEIGHBOURS = 1065, 4635, 308, 135
# With this many visits, and this many in a week, there are 14,600 training samples, each with a
# history of about 80 visits, as in Foursquare NYC.
TRAINING_VISITS, WEEK = 108_787, 7
TESTED_HISTORY = 145
SIZES = {"the paper's sizes": PAPER, "default sizes": Config()}
BATCH, GPU_BATCH = 64, 4096
DENSE_STEPS = 3
# These are glibc's numbers for two parameters of `mallopt`.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def nyc(config):
    model = networks.network(config, USERS, LOCATIONS, ACTIVITIES, config.neighbours or NEIGHBOURS)
    spread = (0.7 * torch.randn(USERS)).exp()
    lengths = (spread * TRAINING_VISITS / spread.sum()).round().long().tolist()
    return model, networks.sequences(model, lengths, WEEK)


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def scoring_s(model, batch, device, repeats=50, resident=False):
    """Return the median seconds that a batch takes to step once and rank its top ten places.

    Unless `resident`, this includes sending the users' states to the device and fetching them back.
    """
    scorer = Scorer(model, torch.ones(LOCATIONS, dtype=torch.bool), device)
    given = (
        torch.randint(1, USERS, (batch,)),
        networks.visits(model, batch, model.config.window).int(),
        torch.randn(4, batch, model.config.hidden),
    )
    sent = list(map(scorer.send, given))

    def score():
        users, window, state = sent if resident else map(scorer.send, given)
        window = window.long()
        state = scorer.step(users, window[:, -1], state)
        scorer.fetch(*scorer.rank(state, window, 10), *([] if resident else [state]))

    return seconds(score, repeats)


def epoch_s(model, data):
    optimizer = training.optimizer_for(model)
    return seconds(lambda: training.train_epoch(model, optimizer, data, 0, 0))


def dense_scoring_s(model):
    dense, histories = Dense(model.eval()), networks.visits(model, BATCH, TESTED_HISTORY)
    with torch.inference_mode():
        return seconds(lambda: dense(range(BATCH), histories)[0].topk(10), DENSE_STEPS)


def dense_epoch_s(model, data):
    """Return the seconds of an epoch of the plain implementation, from a few steps' median."""
    dense, optimizer = Dense(model.train()), training.optimizer_for(model)
    samples = (data.ends_week & ~data.held_out).nonzero()[:, 0]
    samples = samples[~torch.isin(samples, data.starts)]

    def step():
        at = samples[torch.randperm(len(samples))[:BATCH]]
        users = torch.bucketize(at, data.starts, right=True)
        histories = [data.visits[a:b] for a, b in zip(data.starts[users - 1], at, strict=True)]
        optimizer.zero_grad()
        dense.loss(users.tolist(), histories, data.visits[at]).backward()
        optimizer.step()

    return seconds(step, DENSE_STEPS) * len(samples) / BATCH


def on_one_core():
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    ours = {}
    for name, config in SIZES.items():
        model, data = nyc(config)
        ours[name] = scoring_s(model, BATCH, "cpu"), epoch_s(model, data)
    # Only the plain implementation is allowed to keep freed memory, without which it is far slower.
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    model, data = nyc(PAPER)
    plain = dense_scoring_s(model), dense_epoch_s(model, data)
    for name, (batch_s, pass_s) in {"the plain way": plain, **ours}.items():
        print(f"{name:18}{1000 * batch_s / BATCH:8.3f} ms a forecast{pass_s:9,.0f} s an epoch")
    scoring, epoch = (a / b for a, b in zip(plain, ours["the paper's sizes"], strict=True))
    print(f"at the paper's sizes, scoring is {scoring:.0f}× as fast and training {epoch:.0f}×")


def on_gpu():
    print(torch.cuda.get_device_name())
    for name, config in SIZES.items():
        for batch, resident in product((BATCH, GPU_BATCH), (True, False)):
            batch_s = scoring_s(nyc(config)[0], batch, "cuda", 200, resident)
            print(
                f"{name:18} batch {batch:5}, states on the {'GPU ' if resident else 'host'}"
                f"{1000 * batch_s:8.3f} ms{batch / batch_s:12,.0f}/s"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="Time the scorer on CUDA instead.")
    on_gpu() if parser.parse_args().gpu else on_one_core()
