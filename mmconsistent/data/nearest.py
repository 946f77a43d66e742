"""Nearest neighbours among rows of small whole numbers, in time near linear in their count."""

from collections.abc import Iterator

import numpy as np

_LEAF = 2000  # rows that are all compared with each other
_TREES = 3
_PAIRS = 2**22  # distances held at a time
_EXACT_PAIRS = 10**8


def nearest(queries: np.ndarray, references: np.ndarray, count: int) -> np.ndarray:
    """(Q, min(count, R)) positions among the (R, D) references for each of the (Q, D) queries, the nearest first.

    Up to 10^8 pairs the result is exact. Beyond, only rows that random cuts leave together are compared, which finds
    nearly every close pair. All sums are exact, so every machine gets the same result.
    """
    count = min(count, len(references))
    found = np.zeros((len(queries), count), np.int64)
    distances = np.full(found.shape, np.inf)
    if not found.size:
        return found
    is_exact = len(queries) * len(references) <= _EXACT_PAIRS
    everything = np.arange(len(queries)), np.arange(len(references))
    for tree in range(1 if is_exact else _TREES):
        leaves = [everything] if is_exact else _leaves(queries, references, *everything, np.random.RandomState(tree))
        for own, others in leaves:
            columns = references[others].astype(np.float64)
            lengths = np.square(columns).sum(axis=1) * len(references) + others  # the position breaks ties
            for rows in np.array_split(own, 1 + len(own) * len(others) // _PAIRS):
                table = lengths - (2.0 * len(references) * queries[rows]) @ columns.T  # less each row's own length
                best = np.argpartition(table, count - 1, axis=1)[:, :count]
                is_known = (others[best][:, :, None] == found[rows][:, None]).any(axis=2) & (tree > 0)
                joined = np.hstack([distances[rows], np.where(is_known, np.inf, np.take_along_axis(table, best, 1))])
                order = np.argsort(joined, axis=1)[:, :count]
                found[rows] = np.take_along_axis(np.hstack([found[rows], others[best]]), order, 1)
                distances[rows] = np.take_along_axis(joined, order, 1)
    return found


def _leaves(
    queries: np.ndarray, references: np.ndarray, own: np.ndarray, others: np.ndarray, rng: np.random.RandomState
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Halves the references along the line between two of them, until few are left. The queries follow the cuts."""
    if len(others) <= _LEAF:
        yield own, others
        return
    direction = np.subtract(*references[rng.choice(others, 2, replace=False)], dtype=np.int64)
    places = np.einsum("nd,d->n", references[others], direction)
    order = np.argsort(places, kind="stable")
    half = len(others) // 2
    is_low = np.einsum("nd,d->n", queries[own], direction) < places[order[half]]
    yield from _leaves(queries, references, own[is_low], others[order[:half]], rng)
    yield from _leaves(queries, references, own[~is_low], others[order[half:]], rng)
