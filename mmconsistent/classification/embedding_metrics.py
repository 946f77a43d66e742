"""How well features separate the classes. Distances are Euclidean, between the features as they are given."""

from typing import Any

import numpy as np

from mmconsistent.classification.inference import unit_rows


def silhouettes(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(N,) (b − a) / max(a, b). It is 0 for the only member of a class, and for all if there is one class."""
    from sklearn.metrics import silhouette_samples

    if not 2 <= len(np.unique(labels)) < len(labels):
        return np.zeros(len(labels))
    return silhouette_samples(features, labels)


def centroid_metrics(features: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """The mean distance to the own centroid, and the distances between the centroids of the classes present."""
    from sklearn.metrics import pairwise_distances

    present, class_of = np.unique(labels, return_inverse=True)
    centroids = np.stack([features[labels == label].mean(axis=0) for label in present])
    return {
        "distance_to_centroid": float(np.linalg.norm(features - centroids[class_of], axis=1).mean()),
        "centroid_distances": pairwise_distances(centroids.astype(np.float64)).round(4).tolist(),
    }


def tsc_metrics(
    features: np.ndarray, labels: np.ndarray, *, neighbours: int = 10, class_distances: np.ndarray | None = None
) -> dict[str, float]:
    """The four metrics of Li et al. (CVPR 2022), on unit-length features, over the classes present.

    Args:
        neighbours: How many of the nearest other classes the last two look at.
        class_distances: (C, C) distances in meaning, such as path lengths in a taxonomy.

    Returns:
        ``alignment`` (lower is better), ``uniformity`` and ``neighbourhood_uniformity`` (higher), and with
        ``class_distances`` also ``reasonability`` (lower). A single class has only the first.
    """
    from sklearn.metrics import pairwise_distances

    present = np.unique(labels)
    groups = [features[labels == label].astype(np.float64) for label in present]
    metrics = {"alignment": float(np.mean([pairwise_distances(group).mean() for group in groups]))}
    if len(present) < 2:
        return metrics
    distances = pairwise_distances(unit_rows(np.stack([group.sum(axis=0) for group in groups])))
    np.fill_diagonal(distances, np.inf)
    nearest = distances.argsort(axis=1, kind="stable")[:, : min(neighbours, len(present) - 1)]
    metrics["uniformity"] = float(distances[~np.eye(len(present), dtype=bool)].mean())
    metrics["neighbourhood_uniformity"] = float(np.take_along_axis(distances, nearest, axis=1).mean())
    if class_distances is not None:
        metrics["reasonability"] = float(class_distances[present[:, None], present[nearest]].mean())
    return metrics
