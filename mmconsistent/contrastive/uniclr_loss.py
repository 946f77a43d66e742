"""UniCLR's three losses (Li et al., arXiv 2211.14516), as in the authors' release.

Row i of ``queries`` and of ``keys``, both (N, d), come from two views of image i. Each loss makes the rows unit
length and works in float32, also under autocast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mmconsistent.contrastive.similarity import check_temperature, full_precision, unit
from mmconsistent.errors import UserError

_RIDGE = 0.01


def symmetric_loss(affinity: Tensor) -> Tensor:
    """‖A − Aᵀ‖_F. Its gradient at a symmetric A is 0."""
    return torch.linalg.vector_norm(affinity - affinity.T)


def sim_affinity(queries: Tensor, keys: Tensor, *, temperature: float = 1.0, symmetry_weight: float = 0.01) -> Tensor:
    """Cross-entropy towards the diagonal of A = q kᵀ / τ, plus γ · the symmetric loss."""
    with full_precision(queries):
        queries, keys = _unit_pairs(queries, keys)
        return _affinity_loss(queries @ keys.T, temperature, symmetry_weight)


def sim_whitening(
    queries: Tensor,
    keys: Tensor,
    *,
    temperature: float = 1.0,
    symmetry_weight: float = 0.01,
    divide_by_batch: bool = True,
) -> Tensor:
    """``sim_affinity`` between whitened rows. Gradients pass through the whitening.

    Args:
        divide_by_batch: Divide the affinities by N, as the release does. The effective temperature then depends on N.
    """
    with full_precision(queries):
        left, right = _whitened_factors(*_unit_pairs(queries, keys), detach_statistics=False)
        return _affinity_loss(left @ right.T / (len(left) if divide_by_batch else 1), temperature, symmetry_weight)


def sim_trace(queries: Tensor, keys: Tensor) -> Tensor:
    """Minus the mean inner product of the whitened pairs. It has no negatives, and holds the whitening constant."""
    with full_precision(queries):
        left, right = _whitened_factors(*_unit_pairs(queries, keys), detach_statistics=True)
        return -(left * right).sum(dim=1).mean()


def _unit_pairs(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    if queries.ndim != 2 or queries.shape != keys.shape or len(queries) < 2:
        raise UserError(
            f"UniCLR needs two (N, d) matrices with N ≥ 2; got {tuple(queries.shape)}, {tuple(keys.shape)}."
        )
    return unit(queries), unit(keys)


def _affinity_loss(similarities: Tensor, temperature: float, symmetry_weight: float) -> Tensor:
    check_temperature(temperature)
    affinity = similarities / temperature
    diagonal = torch.arange(len(affinity), device=affinity.device)
    return F.cross_entropy(affinity, diagonal) + symmetry_weight * symmetric_loss(affinity)


def _whitened_factors(queries: Tensor, keys: Tensor, detach_statistics: bool) -> tuple[Tensor, Tensor]:
    """(q − μ) and (k − μ) Σ⁻¹, both (N, d), with μ and Σ from all 2N rows."""
    rows = torch.cat([queries, keys])
    rows = rows.detach() if detach_statistics else rows
    mean = rows.mean(dim=0)
    covariance = rows.T.cov() + _RIDGE * torch.eye(rows.shape[1], device=rows.device)
    # The _ex form does not raise on NaN, so an overflow under float16 skips the step instead of ending the run.
    factor = torch.linalg.cholesky_ex(covariance).L
    return queries - mean, torch.cholesky_solve((keys - mean).T, factor).T
