"""Classification losses on target distributions."""

import numpy as np
import torch
from torch import Tensor


def focal_loss(logits: Tensor, targets: Tensor, *, gamma: float = 2.0, class_weights: Tensor | None = None) -> Tensor:
    """Softmax focal loss (Lin et al. 2017): the mean of −Σ_c α_c · y_c · (1 − p_c)^γ · ln p_c. γ = 0 is cross-entropy.

    Args:
        logits: (B, C).
        targets: (B, C) distributions y.
        class_weights: (C,) α.
    """
    log_probabilities = logits.float().log_softmax(dim=1)
    terms = -targets * log_probabilities
    if gamma:
        misses = -torch.expm1(log_probabilities)  # 1 − p
        terms = terms * misses.clamp(min=1e-12) ** gamma  # at 0, a power below 1 has no gradient
    if class_weights is not None:
        terms = terms * class_weights
    return terms.sum(dim=1).mean()


def inverse_frequency_weights(counts: np.ndarray) -> np.ndarray:
    """α_c = n / (C · n_c), over the classes that have images."""
    return np.where(counts > 0, counts.sum() / (np.count_nonzero(counts) * np.maximum(counts, 1)), 0.0)


def prior_shift(natural_shares: Tensor, sampled_shares: Tensor) -> Tensor:
    """ln π − ln π′: added to the logits, it undoes balanced training. It is 0 for a class without images."""
    return torch.where(natural_shares > 0, (natural_shares / sampled_shares).log(), 0.0)
