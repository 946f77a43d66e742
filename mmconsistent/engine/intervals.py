"""95% intervals: how far a score could move on other validation images of the same kind."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit  # the quantiles of scipy.stats, which takes a second to import

BLOCKS = 20
_Z = float(ndtri(0.975))


def deal_blocks(scored: np.ndarray) -> np.ndarray:
    """(N,) the jackknife's block of each image. Those under the mask ``scored`` are dealt first, to every block."""
    return np.argsort(np.argsort(~scored, kind="stable")) % min(BLOCKS, int(scored.sum()))


def jackknife_margin(without_each: Sequence[float] | np.ndarray) -> float:
    """Half the interval's width, from the score without each of at least two blocks of images."""
    freedom = len(without_each) - 1
    return float(stdtrit(freedom, 0.975) * np.sqrt(freedom * np.var(without_each)))


def share_interval(share: float, trials: float) -> list[float]:
    """Wilson's interval, which stays between 0 and 1 and has a width at both ends."""
    weight = _Z**2 / trials
    margin = np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    return [float(np.clip((share + weight / 2 + side * margin) / (1 + weight), 0, 1)) for side in (-1, 1)]


def score_interval(score: float, without_each: Sequence[float] | np.ndarray, trials: int) -> list[float]:
    """Wilson's interval for as many trials as would give the jackknife's margin.

    Where the blocks all agree, as with no mistake at all, they show no margin, and ``trials`` is taken.
    """
    score = min(max(score, 0.0), 1.0)
    margin, variance = jackknife_margin(without_each), score * (1 - score)
    return share_interval(score, variance * (_Z / margin) ** 2 if min(margin, variance) > 1e-9 else trials)
