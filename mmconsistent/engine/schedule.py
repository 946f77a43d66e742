"""The learning rate as a function of the step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mmconsistent.engine.idle_settings import check_idle
from mmconsistent.engine.units import Steps


@dataclass(frozen=True)
class LRSchedule:
    """A linear warm-up, then a constant rate, a cosine, or drops at milestones.

    Attributes:
        warmup_steps: Length of the warm-up.
        warmup_share: The same, as a share of the stage. The longer of the two counts.
        warmup_start: The factor at step 0. None gives (step + 1) / warm-up.
        cosine_floor: The factor that a cosine reaches at the end of the stage. None for no cosine.
        milestone_steps: The rate is multiplied by ``gamma`` from each of these steps on.
        milestone_shares: More milestones, as shares of the stage.
    """

    warmup_steps: Steps = 0
    warmup_share: float = 0.0
    warmup_start: float | None = None
    cosine_floor: float | None = None
    milestone_steps: Sequence[Steps] = ()
    milestone_shares: Sequence[float] = ()
    gamma: float = 0.1

    def __post_init__(self) -> None:
        if not self.milestone_steps and not self.milestone_shares:
            check_idle("in lr_schedule without milestones", gamma=(self.gamma, LRSchedule.gamma))

    def factor(self, step: int, total: int) -> float:
        """The share of the peak rate at a 0-based step of a stage of ``total`` steps."""
        warmup = max(self.warmup_steps, round(self.warmup_share * total))
        if step < warmup:
            if self.warmup_start is None:
                return (step + 1) / warmup
            return self.warmup_start + (1 - self.warmup_start) * step / warmup
        milestones = [*self.milestone_steps, *(round(share * total) for share in self.milestone_shares)]
        factor = self.gamma ** sum(step >= milestone for milestone in milestones)
        if self.cosine_floor is not None:
            progress = min(1.0, (step - warmup) / max(1, total - warmup))
            factor *= self.cosine_floor + (1 - self.cosine_floor) * (1 + math.cos(math.pi * progress)) / 2
        return factor
