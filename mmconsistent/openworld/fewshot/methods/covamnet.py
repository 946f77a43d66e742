"""CovaMNet (Li et al., AAAI 2019): a class is the covariance of its descriptors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from mmconsistent.engine.registry import MODELS
from mmconsistent.openworld.fewshot.gaussians import covariance
from mmconsistent.openworld.fewshot.methods.base import FewShotMethod, Sizes


def covariance_similarities(queries: Tensor, support: Sequence[Tensor]) -> Tensor:
    """(Q, N, m) xᵀ Σ x for each position, once each of a query's channels has unit length."""
    scaled = normalize(queries, dim=1)
    return torch.stack([(scaled @ covariance(examples.flatten(0, 1)) * scaled).sum(2) for examples in support], 1)


@MODELS.register_module()
class CovaMNet(FewShotMethod):
    """A learned weight for each position ties the model to one image size."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.dropout, self.weigh = nn.Dropout(0.5), nn.Linear(sizes.positions, 1, bias=False)

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        # The paper's LeakyReLU is left out, since no similarity is negative.
        return self.weigh(self.dropout(covariance_similarities(queries, support)))[..., 0]
