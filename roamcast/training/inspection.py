"""What a trained HGARN has learned, as tables."""

import polars as pl
import torch

from roamcast.models.errors import RoamcastError
from roamcast.models.hgarn.folder import Trained


@torch.no_grad()
def attention_between_activities(trained: Trained) -> pl.DataFrame:
    """GAT_C's weights, a column for each head. The rest of an activity's goes to its twin."""
    model, names = trained.model, pl.Series(trained.vocabulary.activities)
    if not model.config.activity_graph:
        raise RoamcastError("this model was trained without the activity graph")
    target, source, weights, _ = model.gat_c.attend(*model.activity_layer())
    between = source < model.n_activities
    return pl.DataFrame(
        {
            "activity": names.gather(target[between].numpy()),
            "attends_to": names.gather(source[between].numpy()),
            **{f"head_{i}": head.numpy() for i, head in enumerate(weights[between].T, 1)},
        }
    ).sort("activity", "attends_to")
