"""HGARN's sizes and how it is trained: our defaults, the paper's, and its ablations."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Config:
    embedding: int = 64  # d, of a location or an activity
    user: int = 20
    hour: int = 20
    weekday: int = 10
    graph: int = 32  # d^g
    heads: int = 2
    head: int = 16
    hidden: int = 128

    location_graph: bool = True
    activity_graph: bool = True
    radius_m: float = 1000.0  # D^h
    neighbours: int | None = 16  # the nearest within that radius, or all of them
    residual: float = 0.6  # λ_r
    confidence: float = 0.8  # w^c
    recall: bool = True  # not in the paper: see `Recall`
    window: int = 128  # how many visits MaHec and recall look back on
    local_time: bool = True

    every_step: bool = True  # a loss at every visit, or only at the last of each week
    batch: int = 64  # about this many users...
    chunk: int = 8  # ...and this many visits of each
    rate: float = 4e-3
    rate_decay: float = 0.8  # each epoch
    weight_decay: float = 0.1
    decoupled: bool = True  # as in AdamW, rather than an L2 loss
    dropout: float = 0.2
    strangers: float = 0.04  # the share of users who are trained on as if they were unknown
    closing_pass: bool = True  # whether the validation visits are learned too, in the end


PAPER = Config(
    embedding=200,
    graph=50,
    hidden=600,
    neighbours=None,
    recall=False,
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

WITHOUT: dict[str, dict[str, Any]] = {
    "hgat": {"location_graph": False, "activity_graph": False},
    "agat": {"activity_graph": False},
    "residual": {"residual": 0.0},
    "mahec": {"confidence": 1.0},
    "recall": {"recall": False},
}
