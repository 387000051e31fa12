"""This module holds HGARN's sizes and training settings.

`Config()` has roamcast's defaults, and `PAPER` has those of the HGARN paper (Tang et al., 2022).
Symbols such as d and λ_r are that paper's.
"""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Config:
    """A config sets the sizes of the network, which parts it has, and how it is trained.

    Attributes:
        embedding: The width of a location's or an activity's embedding (d).
        user: The width of a user's embedding.
        hour: The width of an hour slot's embedding.
        weekday: The width of a weekday's embedding.
        graph: The width of a location's or an activity's representation in the graph (d^g).
        heads: The number of attention heads.
        head: The width of each attention head.
        hidden: The width of each LSTM encoder's state.
        location_graph: Whether the network has the graph's layer of locations.
        activity_graph: Whether the network has the graph's two layers of activities.
        radius_m: The distance within which two locations may be neighbours (D^h).
        neighbours: How many of the nearest locations in that radius are linked, or None for all.
        residual: The weight of the decoder's short cut from the location encoder (λ_r).
        confidence: The share of a MaHec label that is on the true target (w^c). See `mahec_loss`.
        recall: Whether the network has `Recall`, which is not in the paper.
        discovery: Whether the network has `Discovery`, which is not in it either, and needs recall.
        window: How many of a user's latest visits those two and the MaHec labels look back on.
        local_time: Whether hour slots and weekdays are in local time, rather than in UTC.
        every_step: Whether there is a loss at every visit, or only at the last of each week.
        explorative: Whether there is a loss only at visits to a new place of a new activity.
        batch: About how many users a batch holds.
        chunk: How many visits of each user a batch holds.
        rate: The learning rate in the first epoch.
        rate_decay: The factor by which the learning rate is multiplied after each epoch.
        weight_decay: The strength of weight decay.
        decoupled: Whether weight decay is applied as in AdamW, rather than as an L2 loss.
        dropout: The probability of dropout in training.
        strangers: The share of users who are trained on as if they were unknown, in each epoch.
        closing_pass: Whether training ends with a pass that includes the validation visits.
    """

    embedding: int = 64
    user: int = 20
    hour: int = 20
    weekday: int = 10
    graph: int = 32
    heads: int = 2
    head: int = 16
    hidden: int = 128

    location_graph: bool = True
    activity_graph: bool = True
    radius_m: float = 1000.0
    neighbours: int | None = 16
    residual: float = 0.6
    confidence: float = 0.8
    recall: bool = True
    discovery: bool = True
    window: int = 128
    local_time: bool = True

    every_step: bool = True
    explorative: bool = False
    batch: int = 64
    chunk: int = 8
    rate: float = 4e-3
    rate_decay: float = 0.8
    weight_decay: float = 0.1
    decoupled: bool = True
    dropout: float = 0.2
    strangers: float = 0.04
    closing_pass: bool = True

    def __post_init__(self) -> None:
        if self.discovery and not self.recall:
            raise ValueError("discovery leaves returns to recall, and so cannot do without it")


PAPER = Config(
    embedding=200,
    graph=50,
    hidden=600,
    neighbours=None,
    recall=False,
    discovery=False,
    window=512,
    local_time=False,
    every_step=False,
    batch=32,
    chunk=16,
    rate=2e-4,
    weight_decay=1e-4,
    decoupled=False,
    dropout=0.1,
    strangers=0.0,
    closing_pass=False,
)
# The paper trains a model of its own for its explorative setting. These are its values for NYC.
PAPER_EXPLORATIVE = replace(
    PAPER, explorative=True, radius_m=100.0, confidence=0.9, residual=1.0, heads=1, dropout=0.6
)

# The ablations that `--without` can name, each with the settings that it changes.
WITHOUT: dict[str, dict[str, Any]] = {
    "hgat": {"location_graph": False, "activity_graph": False},
    "agat": {"activity_graph": False},
    "residual": {"residual": 0.0},
    "mahec": {"confidence": 1.0},
    "recall": {"recall": False, "discovery": False},
    "discovery": {"discovery": False},
}
