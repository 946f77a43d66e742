"""What an earlier run means for the split of this one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Literal

from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.data.trained_images import TrainedImages

Purpose = Literal["new", "resume", "init", "score"]


@dataclass(frozen=True)
class SplitHistory:
    """The run is new, or resumes an earlier one, starts from its model, or only scores that model."""

    purpose: Purpose = "new"
    stored: StoredSplit | None = None  # from the earlier run's folder
    in_checkpoint: TrainedImages | None = None  # without the looks; for a checkpoint that has left its folder
    is_format_1: bool = False  # the earlier run, or if new then this one, follows ``format_1_splits``
    not_after: float = inf  # for drawing such a split again: unlabelled files from after this time were not in it
    recover: Callable[[], StoredSplit | None] = lambda: None  # slowly, from the data, where nothing is stored

    @cached_property
    def split(self) -> StoredSplit | None:
        """The earlier run's, if it can be known."""
        return self.stored or self.recover()

    @property
    def resumed(self) -> StoredSplit | None:
        return self.split if self.purpose == "resume" else None

    @property
    def trained(self) -> TrainedImages | None:
        return self.in_checkpoint if self.split is None else self.split.trained
