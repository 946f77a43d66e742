"""Soft labels from the distances to the class centroids."""

import numpy as np

from mmconsistent.classification.inference import unit_rows


def class_centroids(features: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """(C, D) the mean unit-length feature of each class. A class without samples lies infinitely far away."""
    centroids = np.full((class_count, features.shape[1]), np.inf, np.float32)
    for label in np.unique(labels):
        centroids[label] = unit_rows(features[labels == label]).mean(axis=0)
    return centroids


def inverse_distance_weights(features: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """(N, C) q_c ∝ 1 / (‖f − μ_c‖ + 1e-8)."""
    distances = np.stack([np.linalg.norm(features - centroid, axis=1) for centroid in centroids], axis=1)
    closeness = 1 / (distances + 1e-8)
    return closeness / closeness.sum(axis=1, keepdims=True)
