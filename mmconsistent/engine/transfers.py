"""Copies that keep a GPU busy. A plain copy to or from it makes the host wait until all queued work is done."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device, without a wait. CUDA promises that only for pinned memory."""
    if tensor.is_cpu and device.type != "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target. torch fuses such copies only within one type."""
    by_type = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        by_type[target.dtype].append((target, source))
    for pairs in by_type.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
