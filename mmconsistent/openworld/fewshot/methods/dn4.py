"""DN4 (Li et al., CVPR 2019): each local descriptor of a query votes by its nearest neighbours in a class."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import UserError
from mmconsistent.openworld.fewshot.methods.base import FewShotMethod, Sizes

MAX_SIMILARITIES = 2**24  # held at once


def dn4_scores(queries: Tensor, support: Sequence[Tensor], neighbours: int) -> Tensor:
    """(Q, N): the sum of each descriptor's ``neighbours`` highest cosines with a class's whole pool."""
    descriptors, scores = normalize(queries, dim=2).flatten(0, 1), []
    for examples in support:
        pool = normalize(examples.flatten(0, 1), dim=1)
        if not 1 <= neighbours <= len(pool):
            raise UserError(f"DN4 looks for {neighbours} neighbours, but a class has {len(pool)} descriptors.")
        chunks = descriptors.split(max(1, MAX_SIMILARITIES // len(pool)))
        votes = torch.cat([(chunk @ pool.T).topk(neighbours, sorted=False).values.sum(1) for chunk in chunks])
        scores.append(votes.view(queries.shape[:2]).sum(1))
    return torch.stack(scores, 1)


@MODELS.register_module()
class DN4(FewShotMethod):
    def __init__(self, sizes: Sizes, neighbours: int = 3) -> None:
        super().__init__(sizes)
        self.neighbours = neighbours

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        return dn4_scores(queries, support, self.neighbours)
