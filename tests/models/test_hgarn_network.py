"""HGARN's network and its training, against the transcription in tests/support/hgarn_paper.py."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from roamcast.models.hgarn import training
from roamcast.models.hgarn.config import WITHOUT
from roamcast.models.hgarn.model import NOTHING, PLACE, UNKNOWN
from tests.support import hgarn_paper, networks

RNG = np.random.default_rng


def test_sparse_attention_equals_dense_attention_and_so_do_its_gradients():
    model = networks.network().eval()
    block, x, edges = model.gat_l, model.embeddings["location"], model.graph.locations
    nodes = torch.tensor([17, 0, 3, 29])
    sparse = block(x, edges, nodes)
    plain = hgarn_paper.attention(block, x, hgarn_paper.adjacency(edges, len(x)))[nodes]
    assert_close(sparse, plain)
    weights = [x, *block.parameters()]
    assert_close(*(torch.autograd.grad(y.square().sum(), weights) for y in (sparse, plain)))


def test_one_pass_in_chunks_has_the_loss_of_replaying_each_sample():
    model = networks.network(replace(networks.TINY, **WITHOUT["recall"], window=64, batch=2)).eval()
    data = networks.sequences(model, [3, 40, 17, 8, 25])
    plan = training.batches(data, data.ends_week, model.config, RNG(0))
    losses = [said.loss(model.config) for said in training.forecasts(model, data, plan)]

    at = data.ends_week.nonzero()[:, 0]
    at = at[~torch.isin(at, data.starts)]
    users = torch.bucketize(at, data.starts, right=True)
    histories = [data.visits[a:b] for a, b in zip(data.starts[users - 1], at, strict=True)]
    plain = hgarn_paper.Dense(model).loss(users.tolist(), histories, data.visits[at])
    assert_close(torch.cat(losses).mean(), plain)


@pytest.mark.parametrize("without", [{}, *WITHOUT.values()], ids=["whole", *WITHOUT])
def test_every_parameter_gets_a_gradient(without):
    model = networks.network(replace(networks.TINY, **without))
    data = networks.sequences(model, [30] * 5)
    plan = training.batches(data, ~data.held_out, model.config, RNG(0))
    for said in training.forecasts(model, data, plan):
        said.loss(model.config).sum().backward()
    assert not [name for name, p in model.named_parameters() if not p.grad.abs().max() > 1e-6]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(1, 5), st.integers(0, 9))
def test_a_pass_reads_each_visit_once_and_in_order(lengths, batch, seed):
    data = networks.sequences(networks.network(), lengths)
    everything = torch.ones_like(data.held_out)
    plan = training.batches(data, everything, replace(networks.TINY, batch=batch), RNG(seed))
    read = {user: [] for user in range(1, len(lengths) + 1)}
    for users, at, wanted in plan:
        assert len(users.unique()) == len(users)
        for user, positions, live in zip(users.tolist(), at.T, wanted.T, strict=True):
            read[user] += positions[live].tolist()
    for user, positions in read.items():
        assert positions == list(range(data.starts[user - 1], data.starts[user] - 1))


def test_held_out_visits_do_not_move_the_weights():
    weights = []
    for place in 3, 4:
        model = networks.network()
        data = networks.sequences(model, [30] * 5)
        data.visits[data.held_out] = place
        training.train_epoch(model, training.optimizer_for(model), data, 0, 0)
        weights.append(model.state_dict())
    assert_close(*weights, rtol=0, atol=0)


def test_discovery_scores_each_location_by_the_visits_to_its_groups():
    model = networks.network()
    part, h, window = model.discovery, torch.randn(1, 24), networks.visits(model, 1, 6)
    window[0, :, PLACE] = torch.tensor([NOTHING, 4, 7, 99, 4, 11])  # Only its user knows place 99.
    visited, weights = [4, 7, UNKNOWN, 4, 11], part.weigh(h).view(3, -1).T
    expected = torch.zeros(model.n_locations)
    for location, groups in enumerate(part.groups):
        for kind, (for_any, for_more, for_latest) in enumerate(weights):
            alike = part.groups[visited, kind] == groups[kind]
            if alike.any():
                expected[location] += (
                    for_any + for_more * alike.sum().log() + for_latest * alike[-1]
                )
    scores, is_new = part(h, window)[0], ~torch.isin(torch.arange(30), torch.tensor([4, 7, 11]))
    assert_close(scores[is_new], expected[is_new])
    assert scores.softmax(0)[~is_new].sum() < 1e-9


def test_an_explorative_model_is_for_new_places_of_new_activities():
    data = networks.sequences(networks.network(), [4, 2])
    data.visits[:, :2] = torch.tensor([[1, 1], [2, 1], [1, 2], [3, 3], [3, 3], [1, 1]])
    marked = data.of_interest(replace(networks.TINY, explorative=True))
    assert marked.tolist() == [False, False, False, True, False, True]
