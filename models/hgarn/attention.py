"""This module implements sparse graph attention, which costs only as much as the edges it uses."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from roamcast.models.hgarn.config import Config


class Edges(NamedTuple):
    """Edges say that node i attends to the nodes `sources[offsets[i]:offsets[i + 1]]`."""

    offsets: Tensor
    sources: Tensor

    @classmethod
    def between(cls, targets: Tensor, sources: Tensor, nodes: int) -> Self:
        """Build the edges by which each target attends to its source. Targets are below `nodes`."""
        counts = torch.bincount(targets, minlength=nodes)
        return cls(F.pad(counts.cumsum(0), (1, 0)), sources[targets.argsort(stable=True)].int())

    def into(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the target and the source of each edge into one of `nodes`.

        A target is given as its position in `nodes`. Both results are on the device of `nodes`.
        """
        device, nodes = nodes.device, nodes.cpu()
        first = self.offsets[nodes]
        counts = self.offsets[nodes + 1] - first
        target = torch.repeat_interleave(counts)
        skipped = first - (counts.cumsum(0) - counts)
        at = torch.arange(len(target)) + skipped[target]
        return target.to(device), self.sources[at].to(device, torch.long)


class GraphAttention(nn.Module):
    """This multi-head graph attention layer is GAT(·) in the HGARN paper (Tang et al., 2022).

    For a node with no neighbour, the output is just the bias of the last linear layer.
    """

    def __init__(self, config: Config, outputs: int) -> None:
        super().__init__()
        self.project = nn.Linear(config.embedding, config.heads * config.head, bias=False)
        self.as_target = nn.Parameter(torch.empty(config.heads, config.head))
        self.as_source = nn.Parameter(torch.empty(config.heads, config.head))
        self.join = nn.Linear(config.heads * config.head, outputs)
        self.dropout = nn.Dropout(config.dropout)
        for weight in (self.project.weight, self.as_target, self.as_source):
            nn.init.xavier_uniform_(weight, gain=2**0.5)

    def forward(self, x: Tensor, edges: Edges, nodes: Tensor) -> Tensor:
        """Return a row of outputs for each of `nodes`, given the features `x` of every node."""
        target, _, weights, values = self.attend(x, edges, nodes)
        messages = self.dropout(weights)[..., None] * values
        heads = values.new_zeros(len(nodes), *values.shape[1:]).index_add(0, target, messages)
        joined: Tensor = self.join(self.dropout(F.elu(heads).flatten(1)))
        return joined

    def attend(
        self, x: Tensor, edges: Edges, nodes: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the target, source, weights and values of each edge into one of `nodes`.

        A target is given as its position in `nodes`. The weights are [edges, heads], and sum to 1
        for each target and head. The values are [edges, heads, head].
        """
        target, source = edges.into(nodes)
        h = self.project(self.dropout(x)).unflatten(1, self.as_target.shape)
        asking, offering = (h[nodes] * self.as_target).sum(-1), (h * self.as_source).sum(-1)
        scores = F.leaky_relu(
            asking.index_select(0, target) + offering.index_select(0, source), 0.2
        )
        each_head = target[:, None].expand_as(scores)
        with torch.no_grad():
            highest = torch.full_like(asking, -torch.inf).scatter_reduce(
                0, each_head, scores, "amax"
            )
        weights = (scores - highest[target]).exp()
        totals = torch.zeros_like(asking).index_add(0, target, weights)
        return target, source, weights / totals.index_select(0, target), h.index_select(0, source)
