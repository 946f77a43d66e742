"""SMOTE (Chawla et al. 2002): new features between neighbours of one class."""

from typing import NamedTuple

import numpy as np


class Blends(NamedTuple):
    """Samples f_i + λ · (f_j − f_i), kept as positions, since wide features would fill the memory."""

    first: np.ndarray  # (N,) i
    second: np.ndarray  # (N,) j
    amounts: np.ndarray  # (N,) λ

    def features(self, real: np.ndarray, rows: np.ndarray) -> np.ndarray:
        start = real[self.first[rows]]
        return start + self.amounts[rows, None] * (real[self.second[rows]] - start)


def smote(
    features: np.ndarray,
    labels: np.ndarray,
    wanted_counts: np.ndarray,
    rng: np.random.Generator,
    *,
    neighbours: int = 5,
) -> Blends:
    """The real samples, followed by as many synthetic ones as bring each class up to its wanted count.

    A class with one sample is duplicated, and one without any stays empty.
    """
    from sklearn.neighbors import NearestNeighbors

    first, second = [np.arange(len(labels))], [np.arange(len(labels))]
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        if (missing := wanted_counts[label] - len(members)) <= 0:
            continue
        nearest = np.zeros((1, 1), np.int64)
        if len(members) > 1:
            search = NearestNeighbors(n_neighbors=min(neighbours, len(members) - 1)).fit(features[members])
            nearest = search.kneighbors(return_distance=False)  # (n, k), without the sample itself
        starts = rng.integers(len(members), size=missing)
        first.append(members[starts])
        second.append(members[nearest[starts, rng.integers(nearest.shape[1], size=missing)]])
    return Blends(np.concatenate(first), np.concatenate(second), rng.random(sum(map(len, first)), np.float32))
