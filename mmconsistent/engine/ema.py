"""The teacher as an exponential moving average of the student."""

from typing import Any

import torch
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.registry import HOOKS
from torch import nn

from mmconsistent.engine.transfers import copy_all
from mmconsistent.engine.units import Decay
from mmconsistent.errors import UserError

DEFAULT_DECAY = 0.9995


def check_decay(decay: float, name: str) -> float:
    if not 0 <= decay < 1:
        raise UserError(f"{name} is the teacher's share, from 0 to below 1; got {decay}.")
    return decay


def ema_decay(step: int, decay: float) -> float:
    """The teacher's share before a 0-based step: a copy at step 0, then a running mean until ``decay`` is reached."""
    return min(decay, step / (step + 1))


@torch.no_grad()
def update_ema(teacher: nn.Module, student: nn.Module, decay: float) -> None:
    """teacher ← decay · teacher + (1 − decay) · student, buffers included, in fused calls. Counters are copied."""
    averaged, averaged_from, copied, copied_from = [], [], [], []
    teacher_tensors = [*teacher.parameters(), *teacher.buffers()]
    for own, other in zip(teacher_tensors, [*student.parameters(), *student.buffers()], strict=True):
        if own is other:  # frozen, and shared
            continue
        if own.is_floating_point() and decay > 0:
            averaged.append(own)
            averaged_from.append(other)
        else:
            copied.append(own)
            copied_from.append(other)
    if averaged:
        torch._foreach_lerp_(averaged, averaged_from, 1 - decay)
    copy_all(copied, copied_from)


@HOOKS.register_module()
class EMATeacherHook(Hook):
    """Moves ``model.teacher`` towards ``model.student`` after every step, on this runner or MMEngine's own.

    The teacher that step t uses is the paper's. Updating at the end of step t − 1, instead of at the start of
    step t, lets the last step reach the teacher that is scored.

    A model with ``move_teacher`` knows which student is training, and its own decay.

    Args:
        decay: The teacher's share, in place of the model's. MMDetection's ``MeanTeacherHook`` calls 1 − decay its
            momentum.
    """

    def __init__(self, decay: Decay | None = None) -> None:
        self.decay = None if decay is None else check_decay(decay, "EMATeacherHook's decay")

    def before_train(self, runner: Any) -> None:
        if runner.iter == 0:
            update_ema(_model(runner).teacher, _model(runner).student, 0)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        model = _model(runner)
        if hasattr(model, "move_teacher"):
            model.move_teacher(self.decay)
        else:
            decay = DEFAULT_DECAY if self.decay is None else self.decay
            update_ema(model.teacher, model.student, ema_decay(runner.iter + 1, decay))


def _model(runner: Any) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model
