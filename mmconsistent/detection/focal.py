"""The focal loss with α = 0.25 and γ = 2. It works on logits, so a saturated sigmoid keeps its gradient."""

from torch import Tensor
from torch.nn.functional import softplus

ALPHA = 0.25


def focal_terms(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each logit's loss if its class is present, and if it is not."""
    probabilities, minus_log_absent = logits.sigmoid(), softplus(logits)
    as_object = ALPHA * (1 - probabilities).square() * (minus_log_absent - logits)
    return as_object, (1 - ALPHA) * probabilities.square() * minus_log_absent


def focal_loss_sum(logits: Tensor, labels: Tensor, counted: Tensor) -> Tensor:
    """The sum over (B, N, C) logits, in the ``counted`` (B, N) cells. ``labels`` (B, N) is -1 for background."""
    all_as_background = (1 - ALPHA) * (logits.sigmoid().square() * softplus(logits)).sum(2)
    as_object, as_background = focal_terms(logits.gather(2, labels.clamp(min=0)[..., None])[..., 0])
    return ((all_as_background + (as_object - as_background) * (labels >= 0)) * counted).sum()
