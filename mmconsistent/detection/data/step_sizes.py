"""One size for all the views of a kind in a step, so that every rank has the same work."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.data.canvases import Canvases
from mmconsistent.data.samplers import GroupedBatches, keyed_rng
from mmconsistent.detection.data.views import ViewRecipe
from mmconsistent.inference.cutting import resized_sizes

STRATA = 8  # steps that together span a range of sizes, as the paper's eight GPUs do in one
_SAMPLED_STEPS, _SAMPLED_SIDES = 400, 51


def short_side_at(view: ViewRecipe, seed: int, key: int, step: int) -> int:
    """Every side in the view's range is equally likely, and each round of steps draws once from each part of it."""
    turn, position = divmod(step, STRATA)
    rng = keyed_rng(seed, "step sizes", key, turn)
    share = (rng.permutation(STRATA) + rng.random(STRATA))[position] / STRATA
    least, most = view.short_side
    return least + int(share * (most + 1 - least))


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
