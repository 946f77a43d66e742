"""TSC's class targets: points spread evenly over the sphere, and the class that each one belongs to."""

import torch
from torch import Tensor

from mmconsistent.contrastive.similarity import unit


def uniform_targets(count: int, width: int, *, temperature: float = 0.07, steps: int = 10_000) -> Tensor:
    """(C, d) unit vectors that minimise mean_i ln Σ_j exp(tᵢ·tⱼ / τ). They are the same at every call.

    For C ≤ d + 1 that is the regular simplex, built directly. Otherwise Adam runs to the end in float64: the term
    j = i swamps the rest, so float32 can neither follow nor rank the iterates.
    """
    if count <= width + 1:
        corners = torch.eye(count, dtype=torch.float64) - 1 / count
        basis = torch.linalg.qr(corners[:, :-1]).Q  # (C, C − 1): orthonormal, of the corners' span
        return torch.nn.functional.pad(unit(corners @ basis), (0, width + 1 - count)).float()
    points = torch.randn(count, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.Adam([points.requires_grad_()], lr=1e-3, eps=1e-16)  # the gradients are far below 1e-8
    with torch.enable_grad():
        for _ in range(steps):
            optimizer.zero_grad()
            targets = unit(points)
            (targets @ targets.T / temperature).logsumexp(dim=1).mean().backward()
            optimizer.step()
    return unit(points.detach()).float()


def move_centres(centres: Tensor, features: Tensor, labels: Tensor, *, keep: float = 0.9) -> Tensor:
    """(C, d) unit(keep · centre + (1 − keep) · the unit mean of the class's unit features). Absent classes stay.

    A centre of zeros has not met its class yet, and so jumps to the first mean.
    """
    sums = torch.nn.functional.one_hot(labels, len(centres)).T.to(centres) @ unit(features)
    return unit(keep * centres + (1 - keep) * unit(sums))


def match_targets(centres: Tensor, targets: Tensor) -> Tensor:
    """(C,) the target of each class: the permutation σ that maximises Σ_c centre_c · target_σ(c)."""
    from scipy.optimize import linear_sum_assignment

    _, chosen = linear_sum_assignment((centres @ targets.T).nan_to_num().cpu().numpy(), maximize=True)
    return torch.from_numpy(chosen).to(centres.device)
