"""UNO's loss (Fini et al., ICCV 2021), and the inter- and intra-class constraints (Li et al., CVPR 2023).

Inputs are cosines. Shapes: V views, large ones first; H heads; B images; C known classes; K groups.
"""

from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from mmconsistent.openworld.divergences import mean_pairwise_symmetric_kl, symmetric_kl

TEMPERATURE = 0.1


@torch.no_grad()
def sinkhorn(cosines: Tensor, rounds: int = 3, epsilon: float = 0.05) -> Tensor:
    """(..., B, K) soft assignments whose rows sum to 1, and whose groups approach equal sizes."""
    logs = cosines.float() / epsilon
    for _ in range(rounds):  # normalising undoes every constant factor, so those are left out
        logs = logs.log_softmax(-2).log_softmax(-1)
    return logs.exp()


def joint_logits(known: Tensor, groups: Tensor) -> Tensor:
    """(V, H, B, C + K), from (V, B, C) and (V, H, B, K)."""
    return torch.cat([known[:, None].expand(-1, groups.shape[1], -1, -1), groups], 3).float() / TEMPERATURE


def swapped_cross_entropy(
    known: Tensor, groups: Tensor, labels: Tensor, large_views: int, assigned: Tensor | None = None
) -> Tensor:
    """(H,) each large view's target supervises every other view. ``labels`` (B,) is negative for no label.

    ``assigned`` (B,) gives the unlabelled images' groups, in place of Sinkhorn's groups of equal size.
    """
    log_probabilities, unlabeled = joint_logits(known, groups).log_softmax(3), labels < 0
    targets = torch.zeros_like(log_probabilities[:large_views])
    targets[:, :, ~unlabeled] = one_hot(labels[~unlabeled], targets.shape[3]).float()
    if assigned is None:
        shares = sinkhorn(groups[:large_views, :, unlabeled])
    else:
        shares = one_hot(assigned[unlabeled], groups.shape[3]).float()
    targets[:, :, unlabeled] = pad(shares, (known.shape[2], 0))
    other_views = (log_probabilities.sum(0) - log_probabilities[:large_views]) / (len(known) - 1)
    return -(targets * other_views).sum(3).mean((0, 2))


def inter_class_divergence(known: Tensor, groups: Tensor, labels: Tensor) -> Tensor:
    """How far labelled images' predictions lie from unlabelled ones'. Training raises it."""
    logits, unlabeled = joint_logits(known, groups), labels < 0
    if unlabeled.all() or not unlabeled.any():
        return logits.new_zeros(())
    return mean_pairwise_symmetric_kl(logits[:, :, ~unlabeled], logits[:, :, unlabeled]).mean()


def intra_class_divergence(known: Tensor, groups: Tensor, labels: Tensor) -> Tensor:
    """How far an image's views disagree, under the head of its own kind. Training lowers it."""
    total = known.new_zeros((), dtype=torch.float32)
    for cosines in (known[:, labels >= 0], groups[:, :, labels < 0]):
        if cosines.numel():
            pairs = [symmetric_kl(*views).mean() for views in combinations(cosines / TEMPERATURE, 2)]
            total = total + torch.stack(pairs).mean() / cosines.shape[-1]
    return total
