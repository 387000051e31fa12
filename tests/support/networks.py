"""Random graphs, networks and visits of any size. Needs only torch and NumPy."""

import torch

from roamcast.models.hgarn.attention import Edges
from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import HGARN, HOUR_SLOTS, WEEKDAYS, Graph
from roamcast.models.hgarn.training import Sequences

TINY = Config(embedding=8, user=3, hour=3, weekday=2, graph=5, head=4, hidden=12, window=6)


def graph(locations, activities, neighbours):
    """The first location is UNKNOWN, and has no neighbour."""
    near = torch.randint(1, locations, (2, locations * neighbours)).unique(dim=1)
    each = torch.arange(locations)
    known, every = torch.arange(1, locations), torch.arange(activities)
    together = (torch.rand(activities, activities) < 0.25).nonzero().T
    with_twins = torch.cat([together, torch.stack([every, activities + every])], 1)
    return Graph(
        Edges.between(*near, locations),
        Edges.between(known % activities, activities + known, activities),
        Edges.between(*with_twins, activities),
        Edges.between(each.repeat(2), torch.cat([each % 3, 3 + each % activities]), locations),
    )


def network(config=TINY, users=5, locations=30, activities=7, neighbours=4):
    torch.manual_seed(0)
    model = HGARN(config, users + 1, graph(locations, activities, neighbours))
    with torch.no_grad():
        for parameter in model.parameters():  # so that no mistake hides behind a zero
            parameter += torch.randn_like(parameter) / parameter.shape[-1]
    return model


def visits(model, *shape):
    bounds = model.n_locations, model.n_activities, HOUR_SLOTS, WEEKDAYS
    return torch.stack([torch.randint(1, bound, shape) for bound in bounds], -1)


def sequences(model, lengths, week=5):
    """The last visit of each user is held out."""
    starts = torch.tensor([0, *lengths]).cumsum(0)
    left = torch.cat([torch.arange(n).flip(0) for n in lengths])
    return Sequences(visits(model, sum(lengths)), starts, left == 0, left % week == 1)
