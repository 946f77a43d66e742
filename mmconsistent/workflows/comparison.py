"""Training a detector with and without the unlabelled images, to learn whether they helped."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import barrier
from mmengine.hooks import Hook

from mmconsistent.detection.teaching.learner import MAIN
from mmconsistent.detection.teaching.schedule import UnlabeledSchedule
from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.stages import Stage
from mmconsistent.reports.run_files import BASELINE_FOLDER
from mmconsistent.scoring.significance import map_difference
from mmconsistent.workflows.forecast import Run
from mmconsistent.workflows.head_start import HeadStart, have_same_steps
from mmconsistent.workflows.verdict import deliver, own_best, publish

SETTLING = 0.1  # of the steps with the unlabelled loss; until then the moving average has hardly felt it


def labeled_only(recipe: Config) -> Config:
    """The same split, steps, labelled batches and EMA, in a sub-folder of the run."""
    baseline = copy.deepcopy(recipe)
    drop_unlabeled(baseline)
    baseline.work_dir = str(Path(recipe.work_dir, BASELINE_FOLDER))
    return baseline


def baseline_run(recipe: Config, data: TaskData) -> Run:
    """The labelled-only run for the forecast, from the step at which its head start will leave it."""
    baseline, stages = Run(labeled_only(recipe), is_baseline=True), Run(recipe).stages(data)
    lessons = _first_lessons_of(stages, recipe.model, started_trained=bool(recipe.get("load_from")))
    return replace(baseline, first_step=lessons.start) if have_same_steps(stages, baseline.stages(data)) else baseline


def drop_unlabeled(recipe: Config) -> None:
    """Stages whose student is never scored go too, since it was trained only to teach."""
    stages = recipe.get("stages") or {}
    students = {name: stage.get("model", {}).get("student", MAIN) for name, stage in stages.items()}
    scored = {MAIN, *(students[name] for name, stage in stages.items() if stage.get("evaluate", True))}
    for name, student in students.items():
        if student not in scored:
            del stages[name]
            recipe.model.other_detectors.pop(student, None)
    for part in (recipe, *stages.values()):
        if "unlabeled" in part.get("batches", {}):
            part["batches"]["unlabeled"] = 0
        if part is recipe or "unlabeled" in part.get("model", {}):
            part["model"]["unlabeled"] = {**(part["model"].get("unlabeled") or {}), "weight": 0.0}


def train_and_compare(recipe: Config, make_runner: Callable[[Config], StepRunner]) -> StepRunner:
    """Train both ways. metrics.json gains ``comparison`` and ``verdict``, and best.pth becomes the better model.

    A model from before the unlabelled loss is a labelled-only model. So it cannot stand for the run with unlabelled
    images, while the baseline may offer its best from any step. The baseline goes on from the last such model.
    ``make_runner`` gives both runs one split.
    """
    runner = make_runner(recipe)
    runner.register_hook(_ForgetUntaughtBest())
    runner.register_hook(head_start := HeadStart(labeled_only(recipe), _untaught_steps))
    runner.train()
    if (taught_after := _taught_after(runner)) is None or runner.iter <= taught_after:
        publish(runner.folder, {"verdict": "The run ended before the unlabelled loss began, so nothing is compared."})
        return runner
    baseline = make_runner(head_start.recipe())
    baseline.train()

    own = load_checkpoint(own_best(runner.folder))
    if own.meta.step <= taught_after:  # a run that was not started by this comparison kept an earlier one
        own = load_checkpoint(runner.folder.checkpoints()[0])
        own.updater = None
    evaluator: Any = runner.evaluator
    models = own, load_checkpoint(baseline.folder.best)
    detections = [evaluator.detect_all(restore_model(model).to(current_device()).predictor) for model in models]
    difference = map_difference(evaluator.data.val, *detections)
    barrier()  # every rank has read the files that are about to be replaced
    deliver(runner.folder, *models, difference)
    barrier()
    return runner


class _ForgetUntaughtBest(Hook):
    def before_val_epoch(self, runner: Any) -> None:
        if runner.best and runner.best["step"] <= (_taught_after(runner) or 0) < runner.iter:
            runner.best = None


def _untaught_steps(runner: StepRunner) -> int:
    """The steps before the unlabelled loss begins; 0 if it never does, since nothing is compared then."""
    return steps.start if (steps := _first_lessons(runner)) else 0


def _taught_after(runner: StepRunner) -> int | None:
    """The step after which the model has learnt from unlabelled images; None if it never does."""
    return steps.start + int(SETTLING * len(steps)) if (steps := _first_lessons(runner)) else None


def _first_lessons(runner: StepRunner) -> range:
    return _first_lessons_of(runner.train_loop.stages, runner.settings["model"], bool(runner.model.started_trained))


def _first_lessons_of(stages: Sequence[Stage], model: Mapping[str, Any], started_trained: bool) -> range:
    """The steps with the unlabelled loss, in the first stage that has any."""
    for stage in stages:
        own, usual = (settings.get("unlabeled") or {} for settings in (stage.model_settings, model))
        schedule = UnlabeledSchedule(**{**usual, **own})
        starts_at_once = started_trained and stage.model_settings.get("student", MAIN) == MAIN
        steps = stage.steps[0 if starts_at_once else schedule.start_step :]
        if schedule.weight > 0 and steps:
            return steps
    return range(0)
