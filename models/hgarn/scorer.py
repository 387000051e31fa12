"""The scorer runs a trained HGARN on one new visit at a time for each user.

The graph and the encoders' input weights are folded into tables beforehand. A visit then costs
table look-ups for each of the two encoders, and three matrix products: one for each encoder and one
for the decoder. The letters in shapes are explained in `model.py`.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from roamcast.models.hgarn.model import (
    ACTIVITY_INPUTS,
    HGARN,
    LOCATION_INPUTS,
    NOTHING,
    PLACE,
    UNKNOWN,
    location_of,
    rows_of,
)

GRAPH_CHUNK = 8192  # The graph is encoded for this many locations at a time.


class Ranking(NamedTuple):
    """A ranking holds each user's likeliest next places and activity, with their probabilities."""

    places: Tensor  # [B, k]. A number beyond the locations is a place of that user's alone.
    p: Tensor  # [B, k]. It is negative where no place is left that may be shown.
    activity: Tensor  # [B]. The likeliest activity other than UNKNOWN.
    activity_p: Tensor  # [B]. The probability of that activity.


class Scorer:
    """A scorer advances users' LSTM states and ranks their next places, in batches.

    On CUDA its weights are in half precision by default. States and probabilities are always in
    single precision.
    """

    @torch.no_grad()
    def __init__(
        self, model: HGARN, public: Tensor, device: str | None = None, half: bool | None = None
    ) -> None:
        """Fold the model's weights, and put the model into evaluation mode.

        `public` marks the locations that may be shown to anyone. `device` defaults to CUDA if there
        is one, and `half` overrides the choice of precision.
        """
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._on_gpu = self.device.type == "cuda"
        self._dtype = torch.half if (self._on_gpu if half is None else half) else torch.float
        self.config, self.n_locations = model.config, model.n_locations
        self._n_activities = model.n_activities
        model.eval()

        chunks = [model.tables(part) for part in torch.arange(model.n_locations).split(GRAPH_CHUNK)]
        tables = {
            name: torch.cat([chunk[name] for chunk in chunks]) if "location" in name else table
            for name, table in chunks[0].items()
        }
        self._gates: list[dict[str, Tensor]] = []
        recurrent = []
        for encoder, names in (
            (model.location_encoder, LOCATION_INPUTS),
            (model.activity_encoder, ACTIVITY_INPUTS),
        ):
            w_x, w_h, b_x, b_h = encoder.parameters()
            read = [name for name in names if name in tables]
            gates = {"user": b_x + b_h}
            for name, w in zip(read, w_x.split([tables[n].shape[1] for n in read], 1), strict=True):
                by = name.removesuffix("_graph")
                gates[by] = gates.get(by, 0) + tables[name] @ w.T
            self._gates.append({by: self._placed(table) for by, table in gates.items()})
            recurrent.append(w_h.T)
        self._recurrent = self._placed(torch.stack(recurrent))

        # The decoder is linear, so decoding the identity and a row of zeros reveals the one matrix
        # and the bias to which its layers amount.
        width = 2 * model.config.hidden
        decoded = torch.cat(model.decode(torch.cat([torch.eye(width), torch.zeros(1, width)])), 1)
        # Tensor cores need a width that is a multiple of 8.
        decoded = F.pad(decoded, (0, -decoded.shape[1] % 8))
        self._decoder, self._bias = (
            self._placed(decoded[:-1] - decoded[-1]),
            self._placed(decoded[-1]),
        )
        self._recall, self._discovery = (
            part and copy.deepcopy(part).to(self.device) for part in (model.recall, model.discovery)
        )
        self._public = (public & (torch.arange(len(public)) != UNKNOWN)).to(self.device)

    def _placed(self, weights: Tensor) -> Tensor:
        """Return the weights on the scorer's device and in its precision."""
        return weights.to(self.device, self._dtype).contiguous()

    def send(self, tensor: Tensor) -> Tensor:
        """Copy a tensor to the GPU, if one is used. Pinned memory saves waiting for the copy."""
        return tensor.pin_memory().to(self.device, non_blocking=True) if self._on_gpu else tensor

    def fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Copy tensors from the device to the CPU, and wait once for them all."""
        fetched = [tensor.to("cpu", non_blocking=self._on_gpu) for tensor in tensors]
        if self._on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        return fetched

    @torch.inference_mode()
    def step(self, users: Tensor, visits: Tensor, state: Tensor) -> Tensor:
        """Return the state [4, B, hidden] after one more visit [B, 4] by each of `users` [B]."""
        rows = rows_of(users, location_of(visits[:, PLACE], self.n_locations), visits)
        gates = torch.bmm(state[::2].to(self._dtype), self._recurrent).float()
        for of_encoder, tables in zip(gates, self._gates, strict=True):
            for by, table in tables.items():
                of_encoder += table.index_select(0, rows[by])
        i, f, g, o = gates.chunk(4, -1)
        c = f.sigmoid() * state[1::2] + i.sigmoid() * g.tanh()
        return torch.stack([o.sigmoid() * c.tanh(), c], 1).flatten(0, 1)

    @torch.inference_mode()
    def rank(self, state: Tensor, window: Tensor, k: int) -> Ranking:
        """Return each user's top `k` among the public locations and the places in their window.

        `window` is [B, W, 4]. A place in it that is not a location must have a number below the
        number of locations plus W.
        """
        n, h = self.n_locations, torch.cat([state[0], state[2]], 1)
        logits = torch.addmm(self._bias, h.to(self._dtype), self._decoder)
        p = logits[:, :n] + self._discovery(h, window) if self._discovery else logits[:, :n]
        p = p.softmax(1, torch.float)
        activities = logits[:, n : n + self._n_activities].softmax(1, torch.float)
        activities[:, UNKNOWN] = 0

        places = window[..., PLACE]
        locations = location_of(places, n)
        own = p.gather(1, locations)
        recalled = None
        if self._recall:
            recalled = self._recall(h, window, own.clamp(min=1e-30).log()).exp()
            p, own = p * recalled[:, -1:], own * recalled[:, -1:]
        scores = p.new_full((len(p), n + places.shape[1]), -1)
        scores[:, :n] = p.where(self._public, -1)
        places = places.where(places != NOTHING, UNKNOWN)
        scores.scatter_(1, places, own * (places < n))
        if recalled is not None:
            scores.scatter_add_(1, places, recalled[:, :-1])
        scores[:, UNKNOWN] = -1
        p, best = scores.topk(min(k, scores.shape[1]))
        activity_p, activity = activities.max(1)
        return Ranking(best, p, activity, activity_p)
