"""Defensive few-shot learning (Li et al., TPAMI 2023): training against small perturbations of the queries.

Pixels run from 0 to 255, and ε is a share of that range.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mmconsistent.engine.checks import check_choice, check_range
from mmconsistent.openworld.divergences import symmetric_kl
from mmconsistent.openworld.fewshot.gaussians import fit_gaussian, gaussian_kl, task_conditioned_distance

ATTACKS = ("fgsm", "pgd")
PGD_STEPS = 10


@torch.enable_grad()
def perturb(
    classify: Callable[[Tensor], Tensor],
    images: Tensor,
    labels: Tensor,
    attack: str,
    epsilon: float,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The images, moved up the cross-entropy of ``classify``'s logits. No parameter gets a gradient."""
    images, radius = images.float(), 255 * epsilon
    lowest, highest = (images - radius).clamp(min=0), (images + radius).clamp(max=255)
    moved, steps = images, [radius]
    if attack == "pgd":
        noise = 2 * torch.rand(images.shape, generator=generator).to(images) - 1
        # The paper's step is one grey level. Above its ε of 0.02, ten of those could not cross the allowed range.
        moved, steps = (images + radius * noise).clamp(lowest, highest), [max(1, 2 * radius / PGD_STEPS)] * PGD_STEPS
    for step in steps:
        moved = moved.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(_uphill(classify(moved), labels), moved)
        moved = (moved.detach() + step * gradient.sign()).clamp(lowest, highest)
    return moved


def _uphill(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds against the label. They rise with the cross-entropy, whose gradient is 0 for a sure answer."""
    others = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
    return (others - logits.gather(1, labels[:, None])[:, 0]).sum()


def harmonic_mean(clean: float, attacked: float) -> float:
    """The paper's F₁ of two accuracies."""
    return 2 * clean * attacked / (clean + attacked) if clean + attacked else 0.0


@dataclass(frozen=True)
class Defence:
    """A config's ``model.defence``. With no regulariser it is plain adversarial training.

    Attributes:
        max_epsilon: Each episode draws its ε from 0 to this.
        kld, tcd: The weights of the two distances between a query's clean and perturbed descriptors.
        skl: The weight of the symmetric divergence between its two predictions.
    """

    attack: str = "fgsm"
    max_epsilon: float = 0.02
    kld: float = 0.0
    tcd: float = 0.0
    skl: float = 0.0

    def __post_init__(self) -> None:
        check_choice("defence.attack", self.attack, ATTACKS)
        for name in ("max_epsilon", "kld", "tcd", "skl"):
            check_range(f"defence.{name}", getattr(self, name), 0)

    def regulariser(
        self, clean: Tensor, attacked: Tensor, support: Tensor, clean_logits: Tensor, attacked_logits: Tensor
    ) -> Tensor:
        """λ · R, averaged over the (Q, m, d) queries. ``support`` is (N, K, m, d)."""
        total = 2 * self.skl * symmetric_kl(clean_logits, attacked_logits)
        if self.kld or self.tcd:
            before, after = fit_gaussian(clean), fit_gaussian(attacked)
            if self.kld:
                total = total + self.kld * gaussian_kl(after, before)
            if self.tcd:
                total = total + self.tcd * task_conditioned_distance(before, after, fit_gaussian(support.flatten(0, 2)))
        return total.mean().float()
