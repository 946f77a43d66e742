"""Groups of any sizes, found by cutting the graph that joins each image to its nearest neighbours."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.cluster import spectral_clustering
from sklearn.neighbors import NearestNeighbors

from mmconsistent.classification.inference import unit_rows
from mmconsistent.errors import UserError

NEIGHBOURS = 10


class Graph(NamedTuple):
    neighbours: np.ndarray  # (N, k) rows of the features
    groups: np.ndarray  # (N,)


def damp_nuisance(features: np.ndarray, known: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N, D) unit rows, shrunk along the directions in which the (M, D) ``known`` features vary within a class.

    Those directions, such as blur or viewpoint, are unlikely to tell new classes apart either.
    """
    residuals = unit_rows(known).astype(np.float64)
    for label in np.unique(labels):
        residuals[labels == label] -= residuals[labels == label].mean(0)
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    # The mean variance is added so that a direction in which the known classes never vary is not blown up.
    scales = (1 + variances / max(variances.mean(), 1e-12)) ** -0.5
    return unit_rows(unit_rows(features) @ (directions * scales)).astype(np.float32)


def cut_graph(features: np.ndarray, count: int) -> Graph:
    """``count`` groups of (N, D) unit rows, by spectral clustering. Copies of a row count once."""
    distinct, first, row_of = np.unique(features, axis=0, return_index=True, return_inverse=True)
    if len(distinct) <= count:
        raise UserError(f"{len(distinct)} different unlabelled images are too few for {count} groups.")
    links = int(np.clip(len(distinct) // (2 * count), 1, NEIGHBOURS))  # at most half of an average group
    nearest = NearestNeighbors(n_neighbors=links).fit(distinct).kneighbors(return_distance=False)
    edges = csr_matrix((np.ones(nearest.size), nearest.ravel(), range(0, nearest.size + 1, links)), (len(nearest),) * 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of a graph in pieces, or one so small that it is solved exactly
        groups = spectral_clustering(
            edges + edges.T, n_clusters=count, eigen_solver="lobpcg", assign_labels="cluster_qr", random_state=0
        )
    return Graph(first[nearest][row_of.ravel()], groups[row_of.ravel()])
