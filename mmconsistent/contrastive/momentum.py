"""A slowly moving copy of a network, which embeds the keys."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from mmconsistent.engine.ema import update_ema


class MomentumCopy(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(False)

    def follow(self, network: nn.Module, momentum: float) -> None:
        """θ_copy ← m · θ_copy + (1 − m) · θ. Each layer also takes the original's mode, though it has no gradient."""
        update_ema(self.network, network, momentum)
        for own, other in zip(self.network.modules(), network.modules(), strict=True):
            own.training = other.training

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)
