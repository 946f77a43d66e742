"""Joining every rank's embeddings without cutting them off from their gradients."""

from typing import Any

import torch
import torch.distributed as dist
from mmengine.dist import get_rank, get_world_size
from torch import Tensor

from mmconsistent.engine.distributed import gather_rows


def own_rows(rows: Tensor) -> slice:
    """Where this rank's rows lie among those of all ranks. It is a collective."""
    counts = gather_rows(torch.tensor([len(rows)], device=rows.device)).tolist()
    start = sum(counts[: get_rank()])
    return slice(start, start + len(rows))


def gather_with_gradient(rows: Tensor) -> Tensor:
    """Every rank's (n, ...) rows in rank order; n may differ. Every rank must also run the backward pass."""
    return rows if get_world_size() == 1 else _Gather.apply(rows)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        context.own = own_rows(rows)
        return gather_rows(rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        """These rows are in every rank's loss, so their gradient is the sum of all the ranks'."""
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total[context.own]
