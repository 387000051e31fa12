"""This module builds HGARN's graph from where locations are and when activities are done.

Equation numbers refer to the HGARN paper (Tang et al., 2022).
"""

import numpy as np
import polars as pl
import torch
from scipy import sparse
from scipy.spatial import KDTree

from roamcast.models.geo import grid
from roamcast.models.hgarn.attention import Edges
from roamcast.models.hgarn.config import Config
from roamcast.models.hgarn.model import Graph
from roamcast.models.tables import Array

SAME_SPOT_M = 1.0  # Locations this close are not linked, so none is linked to itself.
GROUP_SIDES_M = (300, 1200, 5000, 40_000)  # Locations in one grid cell of each side are a group.


def on_sphere(places: pl.DataFrame) -> Array:
    """Convert `lat` and `lon` to three-dimensional coordinates in metres, a row for each place.

    Across a city, the straight line between two such points is as long as the way over the ground.
    """
    lat, lon = np.radians(places.select("lat", "lon").to_numpy().T)
    xyz = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    return np.asarray(grid.EARTH_RADIUS_M * np.stack(xyz, 1))


def build(
    locations: pl.DataFrame, visits: pl.DataFrame, n_activities: int, config: Config
) -> Graph:
    """Return the layers of the graph.

    `locations` has the `lat`, `lon` and `activity` number of each location in order, without
    UNKNOWN. `visits` has `user`, the `hour` slot and the `activity` number. `n_activities` counts
    UNKNOWN too.
    """
    rows, every = np.arange(1, len(locations) + 1), np.arange(n_activities)
    near, nearby = _near_pairs(on_sphere(locations), config)
    one, other = _done_together(visits, n_activities)
    return Graph(
        _edges(near + 1, nearby + 1, len(locations) + 1),
        _edges(locations["activity"].to_numpy(), n_activities + rows, n_activities),
        _edges(np.append(one, every), np.append(other, n_activities + every), n_activities),
        _groups(locations),
    )


def _groups(locations: pl.DataFrame) -> Edges:
    """Link each location to its groups, as `Discovery` describes. UNKNOWN's are its alone."""
    points = locations.select("lat", "lon").rows()
    cells = [[grid.cell_of(lat, lon, side_m) for lat, lon in points] for side_m in GROUP_SIDES_M]
    kinds, first = [], 0
    for keys in (locations["activity"], *cells):
        numbers = np.append(0, np.unique(np.asarray(keys), return_inverse=True)[1] + 1)
        kinds.append(first + numbers)
        first += numbers.max() + 1
    rows = np.arange(len(points) + 1)
    return _edges(np.tile(rows, len(kinds)), np.concatenate(kinds), len(rows))


def _edges(targets: Array, sources: Array, nodes: int) -> Edges:
    return Edges.between(torch.tensor(targets).long(), torch.tensor(sources), nodes)


def _near_pairs(xyz: Array, config: Config) -> tuple[Array, Array]:
    """Return the pairs of locations that are neighbours, as two arrays of rows (equation 2)."""
    tree = KDTree(xyz)
    if config.neighbours is None:
        pairs = tree.sparse_distance_matrix(tree, config.radius_m, output_type="ndarray")
        pairs = pairs[pairs["v"] > SAME_SPOT_M]
        return pairs["i"], pairs["j"]
    metres, nearest = tree.query(xyz, config.neighbours + 1, distance_upper_bound=config.radius_m)
    linked = (metres > SAME_SPOT_M) & np.isfinite(metres)
    return linked.nonzero()[0], nearest[linked]


def _done_together(visits: pl.DataFrame, n_activities: int) -> tuple[Array, Array]:
    """Return the pairs of activities that share an hour slot more often than the mean pair does.

    This is equations 3 to 5, with a pair counted once for each user and hour slot.
    """
    done = visits.select(pl.struct("user", "hour").rank("dense"), "activity").unique().to_numpy()
    occasions = sparse.csr_array((np.ones(len(done)), tuple(done.T)), (len(done) + 1, n_activities))
    pairs = (occasions.T @ occasions).tocoo()
    distinct = pairs.row != pairs.col
    linked = distinct & (pairs.data > pairs.data[distinct].sum() / n_activities**2)
    return pairs.row[linked], pairs.col[linked]
