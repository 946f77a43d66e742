"""CovaMNet (Li et al., AAAI 2019): a class is the covariance of its descriptors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from mmconsistent.engine.registry import MODELS
from mmconsistent.openworld.fewshot.gaussians import covariance
from mmconsistent.openworld.fewshot.methods.base import FewShotMethod, Sizes


def covariance_similarities(queries: Tensor, support: Sequence[Tensor], unit_covariance: bool = False) -> Tensor:
    """(Q, N, m) xᵀ Σ x for each position, once each of a query's channels has unit length."""
    scaled = normalize(queries, dim=1)
    covariances = torch.stack([covariance(examples.flatten(0, 1)) for examples in support])
    if unit_covariance:
        covariances = normalize(covariances.flatten(1)).view_as(covariances)
    return torch.stack([(scaled @ own * scaled).sum(2) for own in covariances], 1)


@MODELS.register_module()
class CovaMNet(FewShotMethod):
    """A learned weight for each position ties the model to one image size.

    Args:
        unit_covariance: Scale each class's covariance to a Frobenius norm of 1. The paper does not, so there a class
            whose descriptors vary more scores higher for every query.
    """

    def __init__(self, sizes: Sizes, unit_covariance: bool = True) -> None:
        super().__init__(sizes)
        self.unit_covariance = unit_covariance
        self.dropout, self.weigh = nn.Dropout(0.5), nn.Linear(sizes.positions, 1, bias=False)
        if unit_covariance:  # the similarities of a query then sum to at most d, whatever the number of positions
            nn.init.ones_(self.weigh.weight)

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        # The paper's LeakyReLU is left out, since no similarity is negative.
        return self.weigh(self.dropout(covariance_similarities(queries, support, self.unit_covariance)))[..., 0]
