"""How many steps fit into a number of hours, found by timing a short trial."""

import copy
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook

from mmconsistent.engine.distributed import gather_lists
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.recipes import scale_schedule

TRIAL_STEPS = 20
LEAST_STEPS = 20
MARGIN = 0.9


class _Stopwatch(Hook):
    def __init__(self) -> None:
        self.marks: list[float] = []  # the end of each step

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        self.marks.append(time.monotonic())

    def after_val_epoch(self, runner: Any, **_: Any) -> None:
        self.validated = time.monotonic()


def steps_within(hours: float, recipes: Sequence[Config], started: float) -> int:
    """The steps that each of the recipes can take, in turn, and end ``hours`` after the monotonic time ``started``."""
    per_step, fixed = 0.0, 0.0
    for recipe in recipes:
        trial, stopwatch = copy.deepcopy(recipe), _Stopwatch()
        scale_schedule(trial, TRIAL_STEPS)  # the same mix of stages and phases as the real run
        trial.resume = False
        with tempfile.TemporaryDirectory() as trial.work_dir:
            trial_started = time.monotonic()
            runner = StepRunner(trial, log_level="ERROR")
            runner.register_hook(stopwatch)
            runner.train()
        stepping = stopwatch.marks[-1] - stopwatch.marks[0]  # the first step counts as set-up
        validating = stopwatch.validated - stopwatch.marks[-1]
        per_step += stepping / (TRIAL_STEPS - 1)
        fixed += time.monotonic() - trial_started - stepping
        if recipe.train_cfg.get("max_iters"):  # its interval is scaled with the run
            fixed += validating * recipe.train_cfg.max_iters / recipe.train_cfg.val_interval
        else:
            per_step += validating / recipe.train_cfg.val_interval
    spent = time.monotonic() - started + fixed
    steps = min(gather_lists([int(MARGIN * (3600 * hours - spent) / per_step)]))
    if steps < LEAST_STEPS:
        needed = (spent + LEAST_STEPS * per_step / MARGIN) / 3600
        raise UserError(
            f"--hours {hours:g} leaves no time to train. Give more than {needed:.3f}, or a smaller --image-size."
        )
    return steps
