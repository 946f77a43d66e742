"""Making a training set harder on purpose, to compare methods."""

import numpy as np

# RandomState's stream never changes, so a benchmark's split does not either.


def long_tail(labels: np.ndarray, imbalance: float, seed: int = 0) -> np.ndarray:
    """Sorted positions to keep, so that class sizes fall geometrically from the largest to 1 / ``imbalance`` of it."""
    random = np.random.RandomState(seed)
    present, counts = np.unique(labels, return_counts=True)
    sizes = np.rint(counts.max() * np.geomspace(1, 1 / imbalance, len(present))).astype(int).clip(min=1)
    by_size = present[np.argsort(-counts, kind="stable")]
    kept = [
        random.permutation(np.flatnonzero(labels == label))[:size] for label, size in zip(by_size, sizes, strict=True)
    ]
    return np.sort(np.concatenate(kept))


def with_wrong_labels(labels: np.ndarray, share: float, class_count: int, seed: int = 0) -> np.ndarray:
    """A copy in which that share of the labels names another class, chosen uniformly."""
    random = np.random.RandomState(seed)
    wrong = random.permutation(len(labels))[: round(share * len(labels))]
    changed = labels.copy()
    changed[wrong] = (labels[wrong] + random.randint(1, class_count, len(wrong))) % class_count
    return changed
