"""A class as the mean of its examples."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mmconsistent.engine.registry import MODELS
from mmconsistent.openworld.fewshot.methods.base import FewShotMethod

COSINE_SCALE = 20  # changes the probabilities, never the answer


@MODELS.register_module()
class ProtoNet(FewShotMethod):
    """Snell et al., NeurIPS 2017: minus the squared distance between whole feature maps."""

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        return torch.stack([-(queries - examples.mean(0)).square().sum((1, 2)) for examples in support], 1)


def nearest_mean_scores(queries: Tensor, support: Sequence[Tensor]) -> Tensor:
    """(Q, N) scaled cosines between average-pooled features and each class's mean direction."""
    means = torch.stack([normalize(examples.mean(1), dim=1).mean(0) for examples in support])
    return COSINE_SCALE * normalize(queries.mean(1), dim=1) @ normalize(means, dim=1).T


@MODELS.register_module()
class NearestClassMean(FewShotMethod):
    """The yardstick, which needs no episodic training."""

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        return nearest_mean_scores(queries, support)
