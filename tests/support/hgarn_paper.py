"""HGARN the plain way: the dense graph on every call, and each sample's whole history replayed.

It reads the weights of our model, so it is both the baseline for speed and a check on the answers.
"""

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

from roamcast.models.hgarn.model import ACTIVITY, PLACE


def adjacency(edges, size):
    matrix = torch.zeros(size, size, dtype=torch.bool)
    matrix[torch.repeat_interleave(edges.offsets.diff()), edges.sources.long()] = True
    return matrix


def attention(block, x, linked):
    heads = []
    projected = block.project(block.dropout(x)).chunk(len(block.as_target), 1)
    for h, as_target, as_source in zip(projected, block.as_target, block.as_source, strict=True):
        scores = F.leaky_relu((h @ as_target)[:, None] + (h @ as_source)[None, :], 0.2)
        weights = block.dropout(scores.where(linked, -1e30).softmax(1))
        heads.append(F.elu(weights @ h * linked.any(1, keepdim=True)))
    return block.join(block.dropout(torch.cat(heads, 1)))


class Dense:
    def __init__(self, model):
        self.model = model
        locations, activities = model.n_locations, model.n_activities
        sizes = locations, activities + locations, 2 * activities
        self.a_l, self.a_lc, self.a_c = map(adjacency, model.graph[:3], sizes, strict=True)

    def __call__(self, users, histories):
        """The logits of each history's next location and activity."""
        m, e, n = self.model, self.model.embeddings, self.model.n_activities
        h_l = attention(m.gat_l, e["location"], self.a_l)
        twins = attention(m.gat_lc, torch.cat([e["activity"], e["location"]]), self.a_lc)[:n]
        h_c = attention(m.gat_c, torch.cat([e["activity"], twins]), self.a_c)[:n]

        rows = [F.pad(v, (0, 1), value=user) for user, v in zip(users, histories, strict=True)]
        packed = pack_sequence(rows, enforce_sorted=False)
        place, activity, hour, weekday, user = packed.data.T
        who_and_when = [e["user"][user], e["hour"][hour], e["weekday"][weekday]]
        x_l = torch.cat([*who_and_when, e["location"][place], h_c[activity], h_l[place]], 1)
        x_c = torch.cat([*who_and_when, e["activity"][activity], h_c[activity]], 1)
        last = [
            encoder(packed._replace(data=m.dropout(x)))[1][0][0]
            for encoder, x in ((m.location_encoder, x_l), (m.activity_encoder, x_c))
        ]
        return m.decode(torch.cat(last, 1))

    def loss(self, users, histories, targets):
        """Cross-entropy with MaHec labels, written out in full."""
        total, w = 0, self.model.config.confidence
        for logits, column in zip(self(users, histories), (PLACE, ACTIVITY), strict=True):
            labels = torch.zeros_like(logits)
            for label, history, target in zip(labels, histories, targets[:, column], strict=True):
                others = history[history[:, column] != target, column]
                label += (1 - w) * others.bincount(minlength=len(label)) / max(len(others), 1)
                label[target] = 1 - label.sum()
            total += F.cross_entropy(logits, labels)
        return total
