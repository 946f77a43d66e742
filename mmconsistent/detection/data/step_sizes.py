"""Sizes that are drawn for a whole step, so that every rank has nearly the same work."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.data.canvases import Canvases
from mmconsistent.data.samplers import GroupedBatches, keyed_rng
from mmconsistent.detection.data.views import ViewRecipe
from mmconsistent.inference.cutting import resized_sizes

STRATA = 8  # steps that together span a range of sizes, as the paper's eight GPUs do in one
_SAMPLED_STEPS, _SAMPLED_SIDES = 400, 51


def size_shares(seed: int, step: int, own_pass: int, passes: int) -> list[float]:
    """Where a pass's labelled, weak and strong views lie in their ranges of sizes. Each is uniform from 0 to 1.

    A step's passes span the labelled and the weak range, in opposite order, so that their work nearly evens out. The
    strong views are most of the work, and have one size; each round of steps spans their range.
    """
    turn, position = divmod(step, STRATA)
    of_round, of_step = keyed_rng(seed, "strong sizes", turn), keyed_rng(seed, "step sizes", step)
    strong = (of_round.permutation(STRATA) + of_round.random(STRATA))[position] / STRATA
    labeled = (of_step.permutation(passes)[own_pass] + of_step.random()) / passes
    return [labeled, 1 - labeled, strong]


def short_side_at(view: ViewRecipe, share: float) -> int:
    least, most = view.short_side
    return min(most, least + int(share * (most + 1 - least)))


def choose_canvases(sizes: np.ndarray, order: GroupedBatches, views: Sequence[ViewRecipe], count: int) -> Canvases:
    """For the views of a pool with these (N, 2) widths and heights, whose steps are the batches of ``order``."""
    steps = sizes[[order.batch(step) for step in range(_SAMPLED_STEPS)]]  # (steps, images, 2)
    is_wide = sizes[:, 0] > sizes[:, 1]
    needs = []
    for view in views:
        sides = np.linspace(min(view.short_side), max(view.short_side), _SAMPLED_SIDES).round()
        needs += [resized_sizes(steps, view.long_side, side).max(1) for side in sides]
        largest = resized_sizes(sizes, view.long_side, sides[-1])  # also of the shapes that the sample missed
        needs += [largest[kind].max(0) for kind in (is_wide, ~is_wide) if kind.any()]
    return Canvases(np.vstack(needs), count)
