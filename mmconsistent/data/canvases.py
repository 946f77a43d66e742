"""A few padded sizes that serve all batches, since a GPU's libraries plan anew for each size that they meet."""

import numpy as np

CELL = 32  # every network pads to a multiple of about this
_ROUNDS = 4


class Canvases:
    """Up to ``count`` sizes, chosen so that the (M, 2) sizes in ``needs`` get the least padding.

    It is all in whole numbers, so that every machine chooses alike.
    """

    def __init__(self, needs: np.ndarray, count: int) -> None:
        cells, weights = np.unique(-(-needs // CELL), axis=0, return_counts=True)
        candidates = np.vstack([cells, cells.max(0)])
        areas = candidates.prod(1)[:, None]
        too_small = 1 + areas.max() * len(needs)  # more than any choice that holds everything
        costs = np.where((candidates[:, None] >= cells).all(2), areas * weights, too_small)  # (candidates, cells)
        chosen = [len(candidates) - 1] * count
        for position in _ROUNDS * list(range(count)):  # each in turn gives way to what best complements the others
            others = costs[chosen[:position] + chosen[position + 1 :]].min(0, initial=too_small)
            chosen[position] = int(np.minimum(costs, others).sum(1).argmin())
        self.sizes = CELL * candidates[sorted(set(chosen), key=lambda row: (areas[row, 0], row))]  # smallest first

    def holding(self, need: np.ndarray) -> tuple[int, int]:
        """The smallest that is at least ``need`` both ways, or else ``need`` itself."""
        first, second = next(iter(self.sizes[(self.sizes >= need).all(1)]), need).tolist()
        return first, second
