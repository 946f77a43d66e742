"""When the unlabelled images come into play."""

from dataclasses import dataclass

from mmconsistent.engine.units import Steps


@dataclass(frozen=True)
class UnlabeledSchedule:
    """The config's ``model.unlabeled``. The batches follow it too, and load no view before it is used.

    Attributes:
        weight: The weight of the unlabelled loss, from ``start_step`` on. Before that it is 0.
        teacher_start_step: From here the teacher labels images, which fills the score queues before they matter.
    """

    weight: float = 2.0
    start_step: Steps = 0
    teacher_start_step: Steps = 0

    def weight_at(self, step: int) -> float:
        return self.weight if step >= self.start_step else 0.0

    def teacher_runs(self, step: int) -> bool:
        return self.weight > 0 and step >= min(self.teacher_start_step, self.start_step)
