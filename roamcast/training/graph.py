"""The hierarchical graph, from where locations are and when activities are done."""

import numpy as np
import polars as pl
import torch
from scipy import sparse
from scipy.spatial import KDTree

from roamcast.models.geo.grid import EARTH_RADIUS_M
from roamcast.models.hgarn.attention import Edges
from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import Graph
from roamcast.models.tables import Array

SAME_SPOT_M = 1.0


def on_sphere(places: pl.DataFrame) -> Array:
    """Metres in space, where a straight line across a city is as long as the way on the ground."""
    lat, lon = np.radians(places.select("lat", "lon").to_numpy().T)
    xyz = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    return np.asarray(EARTH_RADIUS_M * np.stack(xyz, 1))


def build(
    locations: pl.DataFrame, visits: pl.DataFrame, n_activities: int, config: Config
) -> Graph:
    """From `lat`, `lon` and `activity` of the locations after UNKNOWN, and numbered visits."""
    rows, every = np.arange(1, len(locations) + 1), np.arange(n_activities)
    near, nearby = _near_pairs(on_sphere(locations), config)
    one, other = _done_together(visits, n_activities)
    return Graph(
        _edges(near + 1, nearby + 1, len(locations) + 1),
        _edges(locations["activity"].to_numpy(), n_activities + rows, n_activities),
        _edges(np.append(one, every), np.append(other, n_activities + every), n_activities),
    )


def _edges(targets: Array, sources: Array, nodes: int) -> Edges:
    return Edges.between(torch.tensor(targets).long(), torch.tensor(sources), nodes)


def _near_pairs(xyz: Array, config: Config) -> tuple[Array, Array]:
    """(2)"""
    tree = KDTree(xyz)
    if config.neighbours is None:
        pairs = tree.sparse_distance_matrix(tree, config.radius_m, output_type="ndarray")
        pairs = pairs[pairs["v"] > SAME_SPOT_M]
        return pairs["i"], pairs["j"]
    metres, nearest = tree.query(xyz, config.neighbours + 1, distance_upper_bound=config.radius_m)
    linked = (metres > SAME_SPOT_M) & np.isfinite(metres)
    return linked.nonzero()[0], nearest[linked]


def _done_together(visits: pl.DataFrame, n_activities: int) -> tuple[Array, Array]:
    """(3-5), with a pair counted once for each user and hour slot."""
    done = visits.select(pl.struct("user", "hour").rank("dense"), "activity").unique().to_numpy()
    occasions = sparse.csr_array((np.ones(len(done)), tuple(done.T)), (len(done) + 1, n_activities))
    pairs = (occasions.T @ occasions).tocoo()
    distinct = pairs.row != pairs.col
    linked = distinct & (pairs.data > pairs.data[distinct].sum() / n_activities**2)
    return pairs.row[linked], pairs.col[linked]
