"""Timing a few steps of each stage of a recipe, on a model that is then thrown away."""

import copy
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from mmengine.config import Config

from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.loading import using_workers
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.whole_set import first_batches_only

TIMED_STEPS = 3


class Seconds(NamedTuple):
    """Work is cheaper the second time where the maps of a frozen backbone are stored."""

    fresh: float
    repeated: float


class StageCost(NamedTuple):
    set_up: float
    steps: dict[float, Seconds]  # of a step, by the share of the stage at which its phase begins
    validation: Seconds


def rehearse(recipe: Config, data: TaskData, saved: Path | None = None) -> dict[str, StageCost]:
    """The cost of each stage that is still to run, by name. ``saved`` is the checkpoint that a run resumes from."""
    trial = copy.deepcopy(recipe)
    trial.merge_from_dict({"resume": bool(saved), "custom_hooks": [], "vis_backends": []})  # it must leave no trace
    trial.load_from = str(saved) if saved else trial.get("load_from")
    with tempfile.TemporaryDirectory() as trial.work_dir:
        runner = StepRunner(trial, log_level="ERROR", data=data)
        try:
            runner.load_or_resume()
            stages = [stage for stage in runner.train_loop.stages if stage.steps.stop > runner.iter]
            with using_workers(runner.train_loop.settings.workers):
                return {stage.name: _stage_cost(runner, stage.steps) for stage in stages}
        finally:
            runner.folder.release()


def _stage_cost(runner: StepRunner, steps: range) -> StageCost:
    runner.train_loop.iter = steps.start
    set_up = _seconds(runner.begin_stage)
    step_costs = {}
    for start in (start for start in runner.train_loop.stage.source.phases() if start < len(steps)):
        step_costs[start / len(steps)] = Seconds(*(_step_seconds(runner, steps[start]) for _ in range(2)))
    return StageCost(set_up, step_costs, Seconds(_seconds(runner.evaluate), _seconds(runner.evaluate)))


def _step_seconds(runner: StepRunner, first_step: int) -> float:
    loop, durations = runner.train_loop, []
    loop.iter, ended = first_step, time.monotonic()
    runner.call_hook("before_train")
    with closing(loop.stage_batches()) as batches:
        for micro_batches in islice(batches, 1 + TIMED_STEPS):
            runner.take_step(micro_batches)
            previous, ended = ended, time.monotonic()
            durations.append(ended - previous)
    return fmean(durations[1:] or durations)  # the first step starts the workers and warms the kernels


def _seconds(work: Callable[[], object]) -> float:
    started = time.monotonic()
    with first_batches_only() as sampling:
        work()
    return time.monotonic() - started + sampling.skipped_seconds
