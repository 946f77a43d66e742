"""What a contrastive classifier asks of its pre-training method."""

from abc import ABC, abstractmethod

from torch import nn

from mmconsistent.engine.interfaces import LogValues, MicroBatch, Step


class ContrastiveMethod(nn.Module, ABC):
    """Built with ``network``, which maps pixels to embeddings, their ``width``, and ``class_count``.

    The classifier owns the network, so a method gets it in each call and keeps no reference.
    """

    has_targets = False  # whether it takes the objective "targeted"

    def begin_stage(self, network: nn.Module, train_size: int, resumed: bool, targeted: bool) -> None:
        """Called before each stage that contrasts."""

    @abstractmethod
    def accumulate_gradients(self, network: nn.Module, micro_batches: list[MicroBatch], step: Step) -> LogValues: ...
