"""The focal loss with α = 0.25 and γ = 2. It works on logits, so a saturated sigmoid keeps its gradient."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

ALPHA = 0.25
_LARGEST_LOGIT = 80.0  # sigmoid(−x) underflows float32 above 87


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each logit's loss if its class is present, and if it is not."""
    probabilities, minus_log_absent = logits.sigmoid(), softplus(logits)
    as_object = ALPHA * (1 - probabilities).square() * (minus_log_absent - logits)
    return as_object, (1 - ALPHA) * probabilities.square() * minus_log_absent


def focal_costs(logits: Tensor, labels: Tensor) -> Tensor:
    """(..., M, K) each cell's loss over all classes, were it an object of each label. From (..., K, C) logits.

    It is the assigner's largest cost, so it has no gradient, works in place and avoids softplus, slow on a CPU.
    """

    def of_labels(values: Tensor) -> Tensor:
        if labels.ndim == 1:  # faster on a CPU
            return values.index_select(0, labels)
        return values.gather(1, labels[..., None].expand(-1, -1, values.shape[2]))

    by_class = logits.mT.clone(memory_format=torch.contiguous_format).clamp_(max=_LARGEST_LOGIT)  # (..., C, K)
    own_logits = of_labels(by_class)
    absent = by_class.neg_().sigmoid_()
    own_absent, log_absent = of_labels(absent), absent.log()
    as_object = own_logits.add_(of_labels(log_absent)).mul_(own_absent.square_()).mul_(-ALPHA)
    background = absent.sub_(1).square_().mul_(log_absent)  # to be multiplied by α − 1
    as_object.add_(of_labels(background), alpha=1 - ALPHA)
    return as_object.sub_(background.sum(-2, keepdim=True), alpha=1 - ALPHA)


def focal_loss_sum(logits: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
    """The sum over (B, N, C) logits, in the ``counted`` (B, N) cells. ``labels`` (B, N) is -1 for background."""
    all_as_background = (1 - ALPHA) * (logits.sigmoid().square() * softplus(logits)).sum(2)
    as_object, as_background = focal_terms(logits.gather(2, labels.clamp(min=0)[..., None])[..., 0])
    return ((all_as_background + (as_object - as_background) * (labels >= 0)) * counted).sum()
