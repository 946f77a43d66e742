"""Divergences between predictions, given as logits."""

from torch import Tensor


def symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    """½ [KL(p ‖ q) + KL(q ‖ p)] over the last dimension."""
    log_p, log_q = first.float().log_softmax(-1), second.float().log_softmax(-1)
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(-1) / 2


def mean_pairwise_symmetric_kl(first: Tensor, second: Tensor) -> Tensor:
    """The mean over all pairs of a row of (..., A, C) and a row of (..., B, C), without forming the pairs."""
    log_p, log_q = first.float().log_softmax(-1), second.float().log_softmax(-1)
    own = (log_p.exp() * log_p).mean(-2) + (log_q.exp() * log_q).mean(-2)
    crossed = log_p.exp().mean(-2) * log_q.mean(-2) + log_q.exp().mean(-2) * log_p.mean(-2)
    return (own - crossed).sum(-1) / 2
