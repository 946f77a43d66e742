"""The asymmetric distribution measure (Li et al., IJCAI 2020): the KL divergence from a query to a class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import UserError
from mmconsistent.openworld.fewshot.gaussians import Gaussian, fit_gaussian, gaussian_kl
from mmconsistent.openworld.fewshot.methods.base import FewShotMethod, Sizes
from mmconsistent.openworld.fewshot.methods.dn4 import dn4_scores


def kl_scores(queries: Tensor, support: Sequence[Tensor], contrastive: bool = False) -> Tensor:
    """(Q, N) −KL(query ‖ class); plus KL(query ‖ all other classes) if ``contrastive``."""
    own, pools = fit_gaussian(queries[:, None]), [examples.flatten(0, 1) for examples in support]
    scores = -gaussian_kl(own, _fit_each(pools))
    if contrastive:
        scores += gaussian_kl(own, _fit_each([torch.cat(pools[:c] + pools[c + 1 :]) for c in range(len(pools))]))
    return scores.to(queries.dtype)


def _fit_each(pools: Sequence[Tensor]) -> Gaussian:
    return Gaussian(*map(torch.stack, zip(*map(fit_gaussian, pools), strict=True)))


@MODELS.register_module()
class KLMeasure(FewShotMethod):
    """The divergence alone. ``contrastive`` is the paper's contrastive measure strategy (CMS)."""

    def __init__(self, sizes: Sizes, contrastive: bool = False) -> None:
        super().__init__(sizes)
        self.contrastive = contrastive

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        return kl_scores(queries, support, self.contrastive)


@MODELS.register_module()
class ADM(FewShotMethod):
    """A learned sum of the divergence and DN4's score, each after batch norm.

    Args:
        slots: As released, normalise each of this many class slots apart, which fixes the number of ways. None shares
            the norm among the classes, so that any number works and their order does not matter.
    """

    def __init__(self, sizes: Sizes, neighbours: int = 1, slots: int | None = None) -> None:
        super().__init__(sizes)
        self.neighbours, self.slots = neighbours, slots
        self.norm, self.weights = nn.BatchNorm1d(2 * (slots or 1)), nn.Parameter(torch.ones(2, 1))

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        if self.slots not in (None, len(support)):
            raise UserError(f"This ADM has {self.slots} slots, so it cannot tell {len(support)} classes apart.")
        both = torch.stack([kl_scores(queries, support), dn4_scores(queries, support, self.neighbours)], 1)  # (Q, 2, N)
        return (self.norm(both.flatten(1) if self.slots else both).view_as(both) * self.weights).sum(1)
