"""The folded scorer against the network, on the CPU and on CUDA if there is one.

Needs only torch, NumPy and safetensors: python -m unittest -v tests.test_scorer
"""

import unittest
from dataclasses import replace

import numpy as np
import torch
from torch.testing import assert_close

from roamcast.models.hgarn import training
from roamcast.models.hgarn.config import PAPER, WITHOUT
from roamcast.models.hgarn.model import PLACE, UNKNOWN
from roamcast.models.hgarn.scorer import Scorer
from tests.support import networks

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
USERS, VISITS = 5, 20


def whole_sequences(model, data):
    """What training says of each user's last visit, reading all before it at once."""
    model.config = replace(model.config, chunk=VISITS)
    plan = training.batches(data, data.held_out, model.config, np.random.default_rng(0))
    with torch.no_grad():
        (said,) = training.forecasts(model.eval(), data, plan)
    return said


def step_by_step(scorer, data, window, k):
    users = scorer.send(torch.arange(1, USERS + 1))
    state = torch.zeros(4, USERS, scorer.config.hidden)
    for visits in data.visits.view(USERS, VISITS, 4).unbind(1)[:-1]:
        (state,) = scorer.fetch(scorer.step(users, scorer.send(visits), scorer.send(state)))
    return scorer.fetch(*scorer.rank(scorer.send(state), scorer.send(window), k))


class Parity(unittest.TestCase):
    def assert_parity(self, config, device, half):
        model = networks.network(config, USERS)
        data = networks.sequences(model, [VISITS] * USERS)
        if config.recall:
            data.visits[VISITS - 3 :: VISITS, PLACE] = model.n_locations + 2  # the user's alone
        said, everywhere = whole_sequences(model, data), torch.ones(model.n_locations, dtype=bool)
        scorer = Scorer(model, everywhere, device, half)
        places, p, activity, activity_p = step_by_step(scorer, data, said.window, 10)

        tolerance = {"rtol": 2e-2 if half else 1e-4, "atol": 0}
        each = [
            said._replace(target=torch.full_like(said.target, place)).log_likelihood().exp()
            for place in range(model.n_locations)
        ]
        expected = torch.stack([*each, *[torch.zeros(USERS)] * 3], 1)
        own = torch.full_like(said.target, model.n_locations + 2)
        expected[:, -1] = said._replace(target=own).log_likelihood().exp() * config.recall
        expected[:, UNKNOWN] = 0
        assert_close(p, expected.topk(10).values, **tolerance)
        assert_close(p, expected.gather(1, places), **tolerance)
        activities = said.activities.exp()
        assert_close(activity_p, activities[:, 1:].amax(1), **tolerance)
        assert_close(activity_p, activities.gather(1, activity[:, None])[:, 0], **tolerance)

    def test_steps_equal_whole_sequences(self):
        configs = {name: replace(networks.TINY, **part) for name, part in WITHOUT.items()}
        for name, config in {"nothing": networks.TINY, **configs}.items():
            for device in DEVICES:
                with self.subTest(without=name, device=device):
                    self.assert_parity(config, device, half=False)

    def test_half_precision_is_close(self):
        for config in networks.TINY, PAPER:
            for device in DEVICES:
                with self.subTest(hidden=config.hidden, device=device):
                    self.assert_parity(config, device, half=True)

    def test_others_private_places_are_masked_before_the_top_is_taken(self):
        model = networks.network(users=USERS)
        data = networks.sequences(model, [VISITS] * USERS)
        window, public = whole_sequences(model, data).window, torch.arange(model.n_locations) < 4
        for device in DEVICES:
            places, p, *_ = step_by_step(Scorer(model, public, device), data, window, 10)
            for named, chances, own in zip(places, p, window[..., PLACE], strict=True):
                self.assertEqual(set(named[chances >= 0].tolist()), {1, 2, 3, *own.tolist()})
