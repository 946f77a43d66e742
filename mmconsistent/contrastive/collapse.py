"""Noticing that all images have come to look alike to the network."""

from collections.abc import Mapping

import torch
from torch import Tensor

from mmconsistent.contrastive.similarity import unit
from mmconsistent.engine.interfaces import Step

MIN_SPREAD = 1e-3  # at τ = 0.1, similarities then differ by about a hundredth
MIN_DIMENSIONS = 1.5
_GRACE_STEPS = 10  # an untrained network maps all images close together
_ADVICE = "Lower the learning rate, lengthen the warm-up, weaken the augmentation or start from pretrained weights."


@torch.no_grad()
def spread(rows: Tensor) -> Tensor:
    """The total variance of the unit-length rows: 0 if all are the same, and at most 1."""
    return unit(rows).var(dim=0, correction=0).sum()


@torch.no_grad()
def used_dimensions(rows: Tensor) -> Tensor:
    """(Σλ)² / Σλ² over the covariance's eigenvalues: k for unit rows spread evenly over k directions."""
    centred = unit(rows) - unit(rows).mean(dim=0)
    gram = centred @ centred.T if len(rows) < rows.shape[1] else centred.T @ centred
    return gram.trace().square() / gram.square().sum().clamp(min=1e-30)


def collapse_warnings(recent: Mapping[str, float], step: Step) -> list[str]:
    """From the log values ``embedding/spread``, ``embedding/dimensions`` and ``contrast/loss_if_collapsed``."""
    if step.index < _GRACE_STEPS:
        return []
    if recent.get("embedding/spread", 1.0) < MIN_SPREAD:
        return [f"The embeddings have collapsed: all images map to nearly one point. {_ADVICE}"]
    if recent.get("embedding/dimensions", MIN_DIMENSIONS) < MIN_DIMENSIONS:
        return [f"The embeddings have collapsed onto a line. {_ADVICE}"]
    plateau = recent.get("contrast/loss_if_collapsed")
    if plateau and step.index > step.total // 2 and abs(recent["loss"] / plateau - 1) < 0.002:
        return [f"The loss sits at ln(M − 1), the value of collapsed embeddings, so nothing is learned. {_ADVICE}"]
    return []
