"""This module trains and validates HGARN, in passes that read each user's visits once.

The loss is that of the HGARN paper (Tang et al., 2022), to which equation numbers refer. It uses
that paper's MaHec labels, which give part of their weight to the user's earlier visits. The letters
in shapes are explained in `model.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import ACTIVITY, HGARN, NOTHING, PLACE, UNKNOWN, location_of

MAX_GRADIENT = 5.0  # The norm of the gradient is clipped to this.


@dataclass(frozen=True)
class Sequences:
    """All users' visits lie end to end, with user i + 1 at `visits[starts[i]:starts[i + 1]]`."""

    visits: Tensor  # [n, 4]. Each row is a place, an activity, an hour slot and a weekday.
    starts: Tensor
    held_out: Tensor  # [n]. It marks each user's latest visits, which are kept for validation.
    ends_week: Tensor  # [n]. It marks the last visit of a week. The paper trains on only these.

    def of_interest(self, config: Config) -> Tensor:
        """Mark the visits that a model is meant to forecast. No user's first is among them."""
        moves = torch.ones_like(self.held_out).index_fill(0, self.starts[:-1], False)
        if config.explorative:
            moves &= self._is_first(self.visits[:, PLACE]) & self._is_first(
                self.visits[:, ACTIVITY]
            )
        return moves

    def taught(self, config: Config, closing: bool = False) -> Tensor:
        """Mark the visits that a model is trained on. With `closing`, held-out ones are too."""
        steps = self.ends_week | config.every_step
        return self.of_interest(config) & steps & (~self.held_out | closing)

    def _is_first(self, values: Tensor) -> Tensor:
        """Mark the visits at which a user has each of `values` for the first time."""
        pairs = torch.repeat_interleave(self.starts.diff()) * (values.max() + 1) + values
        firsts = torch.from_numpy(np.unique(pairs, return_index=True)[1])
        return torch.zeros_like(self.held_out).index_fill(0, firsts, True)


class Batch(NamedTuple):
    """A batch holds the next chunk of visits of each of some users."""

    users: Tensor  # [B]. The number of each user.
    at: Tensor  # [T, B]. The positions in `Sequences.visits` of the visits that are read.
    wanted: Tensor  # [T, B]. Whether the visit that follows each of those is to be forecast.


def batches(
    data: Sequences, targets: Tensor, config: Config, rng: np.random.Generator
) -> list[Batch]:
    """Plan one pass, which reads each user's visits as far as their last target.

    `targets` marks the visits that are to be forecast. A user's chunks stay in order, but are
    spread over the whole pass. If they were read in one go, the model would forget the user again
    before the next pass came to them.
    """
    positions = torch.where(targets, torch.arange(len(targets)), 0).numpy()
    starts = data.starts[:-1].numpy()
    lengths = np.maximum(np.maximum.reduceat(positions, starts) - starts, 0)
    chunks = -(-lengths // config.chunk)
    user = np.repeat(np.arange(len(chunks)), chunks)
    chunk = np.arange(len(user)) - (chunks.cumsum() - chunks)[user]
    # Each turn becomes a batch. There are enough of them that no user is in one twice.
    turns = max(len(user) // config.batch, chunks.max())
    turn = (chunk * turns + rng.integers(max(turns, 1), size=len(chunks))[user]) // chunks[user]

    step = chunk * config.chunk + np.arange(config.chunk)[:, None]
    live = step < lengths[user]
    at = torch.from_numpy(starts[user] + step * live)
    wanted = torch.from_numpy(live) & targets[at + 1]
    parts = torch.from_numpy(turn.argsort(kind="stable")).split(np.bincount(turn).tolist())
    users = torch.from_numpy(user + 1)
    return [Batch(users[part], at[:, part], wanted[:, part]) for part in parts if len(part)]


def mahec_loss(log_p: Tensor, target: Tensor, history: Tensor, known: Tensor, w: float) -> Tensor:
    """Return each forecast's cross-entropy (equation 22) against its MaHec label (equation 19).

    The label has the weight `w` on the target. The rest is on the other items of `history` [N, W],
    in proportion to their counts. If there is no other item, all the weight is on the target.
    `known` marks the items of `history` that are not padding.
    """
    others = known & (history != target[:, None])
    n = others.sum(1)
    on_target = log_p.gather(1, target[:, None])[:, 0]
    on_others = (log_p.gather(1, history) * others).sum(1) / n.clamp(min=1)
    return -torch.where(n > 0, w * on_target + (1 - w) * on_others, on_target)


class Forecasts(NamedTuple):
    """These are a batch's forecasts, each with the visits before it and the visit that came."""

    window: Tensor  # [N, W, 4]. The visits that led up to each forecast.
    locations: Tensor  # The decoder's log-probability of each location.
    activities: Tensor  # The decoder's log-probability of each activity.
    recalled: Tensor | None  # The log-probabilities from `Recall`, if the model has it.
    target: Tensor  # [N, 4]. The visit that really came next.

    def log_likelihood(self) -> Tensor:
        """Return the log-probability of each true next place, by recall and decoder together."""
        place, n = self.target[:, PLACE, None], self.locations.shape[1]
        decoded = self.locations.gather(1, location_of(place, n))
        if self.recalled is None:
            return decoded[:, 0]
        repeats = self.window[..., PLACE] == place
        # The decoder's UNKNOWN stands for a place that cannot be named, so it earns no credit for a
        # place that is in the window.
        decoded = decoded.masked_fill((place >= n) & repeats.any(1, keepdim=True), -1e4)
        ways = torch.cat([torch.where(repeats, 0, -1e4), decoded], 1)
        return (self.recalled + ways).logsumexp(1)

    def loss(self, config: Config) -> Tensor:
        """Return each forecast's MaHec loss on location and activity together (equation 23).

        If the model has recall, the negative log-likelihood of the place is added. With discovery,
        that replaces the MaHec loss on location, whose labels favour the places that it rules out.
        """
        known, w = self.window[..., PLACE] != NOTHING, config.confidence
        target, history = self.target[:, ACTIVITY], self.window[..., ACTIVITY]
        loss = mahec_loss(self.activities, target, history, known, w)
        if not config.discovery:
            n = self.locations.shape[1]
            target, history = (location_of(v[..., PLACE], n) for v in (self.target, self.window))
            loss = loss + mahec_loss(self.locations, target, history, known, w)
        return loss - self.log_likelihood() if config.recall else loss


def forecasts(
    model: HGARN, data: Sequences, plan: list[Batch], strangers: Tensor | None = None
) -> Iterator[Forecasts]:
    """Run the model over the batches of a `plan`, and yield the forecasts of each.

    A user's LSTM state is carried from one batch to the next, but its gradient is not. `strangers`
    marks the users who are passed to the model as UNKNOWN.
    """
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
        locations, activities = model.decode(h)
        if model.discovery:
            locations = locations + model.discovery(h, window)
        locations, activities = locations.log_softmax(-1), activities.log_softmax(-1)
        decoded = locations.gather(1, location_of(window[..., PLACE], model.n_locations))
        recalled = model.recall(h, window, decoded) if model.recall else None
        yield Forecasts(window, locations, activities, recalled, target)


def optimizer_for(model: HGARN) -> torch.optim.Adam:
    """Return an Adam optimiser with the learning rate and weight decay of the model's config."""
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
    """Train the model for one pass over the data. This reseeds PyTorch for the whole process.

    All randomness comes from `seed` and `epoch`, so a resumed run equals an uninterrupted one. With
    `closing`, the validation visits are learned too. `advance` is called after each batch with the
    percentage of the pass that it made up.
    """
    config, rng = model.config, np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**62)))
    plan = batches(data, data.taught(config, closing), config, rng)
    data, strangers = _with_strangers(data, model, rng)
    for group in optimizer.param_groups:
        group["lr"] = config.rate * config.rate_decay**epoch
    model.train()
    for said in forecasts(model, data, plan, strangers):
        if len(said.target):
            optimizer.zero_grad()
            said.loss(config).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT)
            optimizer.step()
        advance(100 / len(plan))


@torch.no_grad()
def validate(model: HGARN, data: Sequences) -> float:
    """Return the mean negative log-probability of the places that were held out."""
    model.eval()
    targets = data.held_out & data.of_interest(model.config)
    plan = batches(data, targets, model.config, np.random.default_rng(0))
    return (
        -torch.cat([said.log_likelihood() for said in forecasts(model, data, plan)]).mean().item()
    )


def _with_strangers(
    data: Sequences, model: HGARN, rng: np.random.Generator
) -> tuple[Sequences, Tensor]:
    """Pick users to train on as if they were unknown, so that the model can serve newcomers.

    Return a copy of the data, and a mask of those users. In the copy, half of them have their
    places hidden too, and half of that half have their activities hidden as well.
    """
    draws = torch.from_numpy(rng.random(len(data.starts)))
    share, visits = model.config.strangers, data.visits.clone()
    each_visit = draws[1:].repeat_interleave(data.starts.diff())
    visits[each_visit < share / 2, PLACE] += model.n_locations
    visits[each_visit < share / 4, ACTIVITY] = UNKNOWN
    return Sequences(visits, data.starts, data.held_out, data.ends_week), draws < share
