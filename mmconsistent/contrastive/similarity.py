"""What the contrastive losses share."""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F
from torch import Tensor

from mmconsistent.errors import UserError


def unit(rows: Tensor) -> Tensor:
    """Rows of length 1, in float32 or better."""
    return F.normalize(rows.to(torch.promote_types(rows.dtype, torch.float32)), dim=-1)


def full_precision(like: Tensor) -> AbstractContextManager:
    """Autocast off: exp(1 / τ) overflows float16 for τ < 0.09."""
    return torch.autocast(like.device.type, enabled=False)


def check_temperature(temperature: float) -> None:
    if not isinstance(temperature, int | float) or not temperature > 0:
        raise UserError(f"The temperature must be above 0, not {temperature!r}.")


def check_labels(embeddings: Tensor, labels: Tensor) -> None:
    if embeddings.ndim != 2 or labels.shape != embeddings.shape[:1] or labels.is_floating_point():
        raise UserError(
            f"Expected embeddings (M, D) and one integer label each, but got {tuple(embeddings.shape)} and "
            f"{labels.dtype} {tuple(labels.shape)}. Soft labels, such as MixUp's, have no positives."
        )


def draw_at_most(allowed: Tensor, count: int) -> Tensor:
    """Of each row's true entries, ``count`` drawn uniformly without replacement. As in KCL's code, 0 keeps all."""
    if count == 0 or count >= allowed.shape[1]:
        return allowed
    drawn = (torch.rand(allowed.shape, device=allowed.device) + 2 * allowed).topk(count, dim=1).indices
    return torch.zeros_like(allowed).scatter_(1, drawn, True) & allowed
