"""The k-positive contrastive loss (Kang et al., ICLR 2021) and its targeted form (Li et al., CVPR 2022).

N queries v meet their own keys ṽ and a queue of Q earlier keys, whose label −1 marks a pure negative. With
g(i, u) = ln Σ_w exp(vᵢ·w / τ) − vᵢ·u / τ over the candidates w, an anchor's positives are its own key and at most k
queue entries of its class, drawn anew at each call. k = 0 takes all of them.
"""

import torch
from torch import Tensor

from mmconsistent.contrastive.similarity import check_labels, check_temperature, draw_at_most, full_precision, unit
from mmconsistent.engine.checks import check_choice

TSC_FORMS = ("paper", "released")


def kcl_loss(
    queries: Tensor,
    keys: Tensor,
    labels: Tensor,
    queue: Tensor,
    queue_labels: Tensor,
    *,
    k: int = 6,
    temperature: float = 0.07,
) -> Tensor:
    """The mean over the anchors of the mean of g over their positives. Shapes: (N, D), (N, D), (N,), (Q, D), (Q,)."""
    surprises = _surprises(queries, keys, queue, temperature)
    total, count = _sum_over_positives(surprises, queries, labels, queue_labels, k)
    return (total / count).mean()


def tsc_loss(
    queries: Tensor,
    keys: Tensor,
    labels: Tensor,
    queue: Tensor,
    queue_labels: Tensor,
    class_targets: Tensor,
    *,
    k: int = 6,
    temperature: float = 0.07,
    target_weight: float = 0.2,
    form: str = "paper",
) -> Tensor:
    """KCL with all targets among the candidates, plus λ · g(i, the target of i's class).

    Args:
        class_targets: (C, D), in the order of the classes that they are assigned to.
        form: "paper" adds the target's term to the mean over the positives. "released" divides it by their number
            too, as the authors' ImageNet code does, which makes it 7 times weaker at k = 6.
    """
    check_choice("TSC's form", form, TSC_FORMS)
    surprises = _surprises(queries, keys, torch.cat([queue, class_targets]), temperature)
    total, count = _sum_over_positives(surprises, queries, labels, queue_labels, k)
    pull = target_weight * surprises.gather(1, 1 + len(queue) + labels[:, None])[:, 0]
    return (total / count + pull if form == "paper" else (total + pull) / (count + 1)).mean()


def _surprises(queries: Tensor, keys: Tensor, shared: Tensor, temperature: float) -> Tensor:
    """(N, 1 + S) g for the own key, then for each of the candidates that all anchors share."""
    check_temperature(temperature)
    with full_precision(queries):
        queries = unit(queries)
        logits = torch.cat([(queries * unit(keys)).sum(dim=1, keepdim=True), queries @ unit(shared).T], dim=1)
        return -(logits / temperature).log_softmax(dim=1)


def _sum_over_positives(
    surprises: Tensor, queries: Tensor, labels: Tensor, queue_labels: Tensor, k: int
) -> tuple[Tensor, Tensor]:
    check_labels(queries, labels)
    drawn = draw_at_most(labels[:, None] == queue_labels, k)  # (N, Q)
    return surprises[:, 0] + (surprises[:, 1 : 1 + len(queue_labels)] * drawn).sum(dim=1), 1 + drawn.sum(dim=1)
