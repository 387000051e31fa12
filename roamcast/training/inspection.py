"""This module shows what a trained HGARN has learned, as tables."""

import polars as pl
import torch

from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn.folder import Trained


@torch.no_grad()
def attention_between_activities(trained: Trained) -> pl.DataFrame:
    """Return how much each activity attends to each of its neighbours, with a column per head.

    These are the weights of GAT_C in the HGARN paper (Tang et al., 2022). An activity's weights sum
    to less than 1, because the rest goes to its twin, the node that sums up its locations. Raises
    RoamcastError if the model has no activity graph.
    """
    model, names = trained.model, pl.Series(trained.vocabulary.activities)
    if not model.config.activity_graph:
        raise RoamcastError(
            "this model was trained without the activity graph: "
            "train one with neither --without hgat nor --without agat"
        )
    target, source, weights, _ = model.gat_c.attend(*model.activity_layer())
    between = source < model.n_activities
    return pl.DataFrame(
        {
            "activity": names.gather(target[between].numpy()),
            "attends_to": names.gather(source[between].numpy()),
            **{f"head_{i}": head.numpy() for i, head in enumerate(weights[between].T, 1)},
        }
    ).sort("activity", "attends_to")
