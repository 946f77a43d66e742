"""Baseline++ (Chen et al., ICLR 2019): an ordinary cosine classifier, fitted anew to each support set."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from mmconsistent.engine.registry import MODELS
from mmconsistent.openworld.fewshot.methods.base import Described, FewShotMethod, Sizes


@MODELS.register_module()
class BaselinePlusPlus(FewShotMethod):
    """Training ignores the episode's structure, and classifies all its images among the training classes.

    Args:
        scale: Multiplies the cosines.
        updates, rate: The full-batch gradient steps that move a new classifier on from the class means.
    """

    def __init__(self, sizes: Sizes, scale: float = 10.0, updates: int = 20, rate: float = 0.1) -> None:
        super().__init__(sizes)
        self.scale, self.updates, self.rate = scale, updates, rate
        self.base_weights = nn.Parameter(0.01 * torch.randn(sizes.training_classes, sizes.positions * sizes.channels))

    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        return self._cosines(queries, self._fit([examples.detach() for examples in support]))

    def loss(self, episode: Described, logits: Tensor) -> Tensor:
        images = torch.cat([episode.support.flatten(0, 1), episode.queries])
        return cross_entropy(self._cosines(images, self.base_weights), episode.base_labels)

    @torch.enable_grad()
    def _fit(self, support: list[Tensor]) -> Tensor:
        examples = torch.cat(support)
        labels = torch.cat([torch.full((len(own),), label, device=own.device) for label, own in enumerate(support)])
        weights = normalize(torch.stack([normalize(own.flatten(1)).mean(0) for own in support]))
        for _ in range(self.updates):
            (gradient,) = torch.autograd.grad(
                cross_entropy(self._cosines(examples, weights.requires_grad_()), labels), weights
            )
            weights = weights.detach() - self.rate * gradient
        return weights

    def _cosines(self, descriptors: Tensor, weights: Tensor) -> Tensor:
        return self.scale * normalize(descriptors.flatten(1)) @ normalize(weights).T
