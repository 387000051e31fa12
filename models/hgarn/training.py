"""Passes over users' sequences, each visit read once, with MaHec labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import ACTIVITY, HGARN, NOTHING, PLACE, UNKNOWN, location_of

MAX_GRADIENT = 5.0


@dataclass(frozen=True)
class Sequences:
    """Every user's visits, end to end. User i + 1 has `visits[starts[i]:starts[i + 1]]`."""

    visits: Tensor  # [n, 4]
    starts: Tensor
    held_out: Tensor  # [n]: the last of each user's, kept for validation
    ends_week: Tensor  # [n]: the paper learns to forecast only these


class Batch(NamedTuple):
    """The next chunk of each of some users."""

    users: Tensor  # [B]
    at: Tensor  # [T, B]: positions of the visits that are read
    wanted: Tensor  # [T, B]: whether the visit after that is forecast


def batches(
    data: Sequences, targets: Tensor, config: Config, rng: np.random.Generator
) -> list[Batch]:
    """Each user's sequence as far as their last target, in chunks spread over the whole pass.

    Read in one go, a user would be forgotten again before their next turn came.
    """
    positions = torch.where(targets, torch.arange(len(targets)), 0).numpy()
    starts = data.starts[:-1].numpy()
    lengths = np.maximum(np.maximum.reduceat(positions, starts) - starts, 0)
    chunks = -(-lengths // config.chunk)
    user = np.repeat(np.arange(len(chunks)), chunks)
    chunk = np.arange(len(user)) - (chunks.cumsum() - chunks)[user]
    turns = max(len(user) // config.batch, chunks.max())  # so no user comes twice in a turn
    turn = (chunk * turns + rng.integers(max(turns, 1), size=len(chunks))[user]) // chunks[user]

    step = chunk * config.chunk + np.arange(config.chunk)[:, None]
    live = step < lengths[user]
    at = torch.from_numpy(starts[user] + step * live)
    wanted = torch.from_numpy(live) & targets[at + 1]
    parts = torch.from_numpy(turn.argsort(kind="stable")).split(np.bincount(turn).tolist())
    users = torch.from_numpy(user + 1)
    return [Batch(users[part], at[:, part], wanted[:, part]) for part in parts if len(part)]


def mahec_loss(log_p: Tensor, target: Tensor, history: Tensor, known: Tensor, w: float) -> Tensor:
    """Cross-entropy (22) with a label (19) that has `w` on the target, and the rest on the other
    items of the history [N, W] in proportion to their counts. With no other, all is on the target.
    """
    others = known & (history != target[:, None])
    n = others.sum(1)
    on_target = log_p.gather(1, target[:, None])[:, 0]
    on_others = (log_p.gather(1, history) * others).sum(1) / n.clamp(min=1)
    return -torch.where(n > 0, w * on_target + (1 - w) * on_others, on_target)


class Forecasts(NamedTuple):
    """For some visits: what led up to each, what the model said, and what came."""

    window: Tensor  # [N, W, 4]
    locations: Tensor  # log-probabilities, as the next two are
    activities: Tensor
    recalled: Tensor | None
    target: Tensor  # [N, 4]

    def log_likelihood(self) -> Tensor:
        """Of the next place, by recall and by the decoder together."""
        place, n = self.target[:, PLACE, None], self.locations.shape[1]
        decoded = self.locations.gather(1, location_of(place, n))
        if self.recalled is None:
            return decoded[:, 0]
        repeats = self.window[..., PLACE] == place
        # The decoder's UNKNOWN is a place that nobody can name, so not one in the window.
        decoded = decoded.masked_fill((place >= n) & repeats.any(1, keepdim=True), -1e4)
        ways = torch.cat([torch.where(repeats, 0, -1e4), decoded], 1)
        return (self.recalled + ways).logsumexp(1)

    def loss(self, confidence: float) -> Tensor:
        """(23), and with recall the likelihood too."""
        n, known = self.locations.shape[1], self.window[..., PLACE] != NOTHING
        target, history = (location_of(v[..., PLACE], n) for v in (self.target, self.window))
        loss = mahec_loss(self.locations, target, history, known, confidence)
        target, history = self.target[:, ACTIVITY], self.window[..., ACTIVITY]
        loss = loss + mahec_loss(self.activities, target, history, known, confidence)
        return loss if self.recalled is None else loss - self.log_likelihood()


def forecasts(
    model: HGARN, data: Sequences, plan: list[Batch], strangers: Tensor | None = None
) -> Iterator[Forecasts]:
    """Batch by batch. `strangers` marks the users whose names the model is not told."""
    config, device = model.config, model.mlp_c.weight.device
    back = torch.arange(1 - config.window, 1)
    states = torch.zeros(4, len(data.starts), config.hidden, device=device)
    for users, at, wanted in plan:
        told = users if strangers is None else users.masked_fill(strangers[users], UNKNOWN)
        h, state = model(told.to(device), data.visits[at].to(device), states[:, users])
        states[:, users], first = state.detach(), data.starts[users - 1]
        h, past = h[wanted.to(device)], at[wanted][:, None] + back
        begun = past >= first.expand_as(at)[wanted][:, None]
        window = data.visits[past.clamp(min=0)] * begun[..., None]
        window[..., PLACE].masked_fill_(~begun, NOTHING)
        window, target = window.to(device), data.visits[at[wanted] + 1].to(device)
        locations, activities = (logits.log_softmax(-1) for logits in model.decode(h))
        decoded = locations.gather(1, location_of(window[..., PLACE], model.n_locations))
        recalled = model.recall(h, window, decoded) if model.recall else None
        yield Forecasts(window, locations, activities, recalled, target)


def optimizer_for(model: HGARN) -> torch.optim.Adam:
    config = model.config
    return torch.optim.Adam(
        model.parameters(),
        config.rate,
        weight_decay=config.weight_decay,
        decoupled_weight_decay=config.decoupled,
        fused=True,
    )


def train_epoch(
    model: HGARN,
    optimizer: torch.optim.Adam,
    data: Sequences,
    epoch: int,
    seed: int,
    *,
    closing: bool = False,
    advance: Callable[[float], None] = lambda per_cent: None,
) -> None:
    """All its chance comes from the seed and the epoch, so a resumed run is the same run."""
    config, rng = model.config, np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**62)))
    targets = (~data.held_out | closing) & (data.ends_week | config.every_step)
    plan = batches(data, targets, config, rng)
    data, strangers = _with_strangers(data, model, rng)
    for group in optimizer.param_groups:
        group["lr"] = config.rate * config.rate_decay**epoch
    model.train()
    for said in forecasts(model, data, plan, strangers):
        if len(said.target):
            optimizer.zero_grad()
            said.loss(config.confidence).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
            optimizer.step()
        advance(100 / len(plan))


@torch.no_grad()
def validate(model: HGARN, data: Sequences) -> float:
    """The mean negative log-probability of the places that were held out."""
    model.eval()
    plan = batches(data, data.held_out, model.config, np.random.default_rng(0))
    return (
        -torch.cat([said.log_likelihood() for said in forecasts(model, data, plan)]).mean().item()
    )


def _with_strangers(
    data: Sequences, model: HGARN, rng: np.random.Generator
) -> tuple[Sequences, Tensor]:
    """Hide some users' names; of half of those, their places; of half again, their activities."""
    draws = torch.from_numpy(rng.random(len(data.starts)))
    share, visits = model.config.strangers, data.visits.clone()
    each_visit = draws[1:].repeat_interleave(data.starts.diff())
    visits[each_visit < share / 2, PLACE] += model.n_locations
    visits[each_visit < share / 4, ACTIVITY] = UNKNOWN
    return Sequences(visits, data.starts, data.held_out, data.ends_week), draws < share
