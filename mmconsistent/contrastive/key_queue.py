"""The latest keys of all ranks, with their labels."""

import torch
from torch import Tensor, nn

from mmconsistent.contrastive.similarity import unit


class KeyQueue(nn.Module):
    """First in, first out. It starts with random unit vectors of label −1, which are negatives only."""

    keys: Tensor
    labels: Tensor
    length: Tensor
    position: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", unit(torch.randn(size, width)))
        self.register_buffer("labels", torch.full((size,), -1))
        self.register_buffer("length", torch.tensor(size))  # the slots in use
        self.register_buffer("position", torch.tensor(0))

    def shorten(self, length: int) -> None:
        self.length.clamp_(max=length)
        self.position.remainder_(self.length)

    def contents(self) -> tuple[Tensor, Tensor]:
        length = int(self.length)
        return self.keys[:length], self.labels[:length]

    def push(self, keys: Tensor, labels: Tensor) -> None:
        """The write position wraps round, so the length need not be a multiple of the batch."""
        length = int(self.length)
        keys, labels = keys[-length:], labels[-length:]
        slots = (self.position + torch.arange(len(keys), device=keys.device)) % length
        self.keys[slots], self.labels[slots] = unit(keys), labels
        self.position.add_(len(keys)).remainder_(length)
