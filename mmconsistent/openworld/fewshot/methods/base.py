"""What a few-shot method is. Shapes: Q queries, N classes, K examples of a class, m positions, d channels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import cross_entropy


class Sizes(NamedTuple):
    positions: int
    channels: int
    training_classes: int


class Described(NamedTuple):
    """A training episode as descriptors."""

    queries: Tensor  # (Q, m, d)
    support: Tensor  # (N, K, m, d)
    labels: Tensor  # (Q,) rows of the support
    base_labels: Tensor  # (N × K + Q,) the training classes of the support, then of the queries


class FewShotMethod(nn.Module, ABC):
    """Register a subclass in ``MODELS``, and name it as a config's ``model.method``. It is built with ``sizes``."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()

    @abstractmethod
    def forward(self, queries: Tensor, support: Sequence[Tensor]) -> Tensor:
        """(Q, N) logits, from (Q, m, d) queries and each class's (K, m, d) examples. K may differ between classes."""

    def loss(self, episode: Described, logits: Tensor) -> Tensor:
        return cross_entropy(logits, episode.labels)
