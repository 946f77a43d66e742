"""What a run costs, and how many steps fit into a number of hours, found by timing a short trial."""

import copy
import tempfile
import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from mmengine.config import Config
from mmengine.hooks import Hook

from mmconsistent.engine.distributed import gather_lists
from mmconsistent.engine.loop import LoopSettings
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.scaling import scale_schedule
from mmconsistent.engine.stages import total_steps
from mmconsistent.errors import UserError

TRIAL_STEPS = 20
LEAST_STEPS = 20
MARGIN = 0.9


class _Stopwatch(Hook):
    def __init__(self) -> None:
        self.durations: list[float] = []  # of each step, loading included; a stage's first counts as set-up
        self.step_ended = self.validating = 0.0

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        previous, self.step_ended = self.step_ended, time.monotonic()
        if runner.train_loop.step.index > 0:
            self.durations.append(self.step_ended - previous)

    def after_val_epoch(self, runner: Any, **_: Any) -> None:
        self.validating = time.monotonic() - self.step_ended


class Cost(NamedTuple):
    """In seconds."""

    per_step: float
    fixed: float


def measure_cost(recipe: Config) -> Cost:
    trial, stopwatch = copy.deepcopy(recipe), _Stopwatch()
    scale_schedule(trial, TRIAL_STEPS)  # the same mix of stages and phases as the real run
    trial.merge_from_dict({"resume": False, "custom_hooks": [], "vis_backends": []})  # it must leave no trace
    with tempfile.TemporaryDirectory() as trial.work_dir:
        started = time.monotonic()
        runner = StepRunner(trial, log_level="ERROR")
        runner.register_hook(stopwatch)
        runner.train()
    per_step, fixed = fmean(stopwatch.durations), time.monotonic() - started - sum(stopwatch.durations)
    settings = LoopSettings(**recipe.train_cfg)
    if steps := total_steps(recipe):  # the interval is scaled with the run, so the number of validations stays
        return Cost(per_step, fixed + stopwatch.validating * steps / settings.val_interval)
    return Cost(per_step + stopwatch.validating / settings.val_interval, fixed)


def steps_within(hours: float, recipes: Sequence[Config], started: float) -> int:
    """The steps that each of the recipes can take, in turn, and end ``hours`` after the monotonic time ``started``."""
    print("Timing a few steps to fit the budget.", flush=True)
    costs = [measure_cost(recipe) for recipe in recipes]
    per_step = sum(cost.per_step for cost in costs)
    spent = time.monotonic() - started + sum(cost.fixed for cost in costs)
    steps = min(gather_lists([int(MARGIN * (3600 * hours - spent) / per_step)]))
    if steps < LEAST_STEPS:
        needed = (spent + LEAST_STEPS * per_step / MARGIN) / 3600
        raise UserError(
            f"--hours {hours:g} leaves no time to train. Give more than {needed:.3f}, or a smaller --image-size."
        )
    return steps
