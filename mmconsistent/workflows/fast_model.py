"""``fast.pth``: the small model of a run that trained several, in a file of its own."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from mmengine.dist import barrier, is_main_process

from mmconsistent.classification.classifier import weights_below
from mmconsistent.classification.distilling import FAST
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, restore_model, save_checkpoint
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.runner import StepRunner
from mmconsistent.reports.run_files import BASELINE_FOLDER
from mmconsistent.workflows.verdict import publish

FAST_FILE = "fast.pth"
TIMED_IMAGES = 5
TIMED_SECONDS = 10  # a tiled photo takes far longer, and one is enough


def deliver_fast_model(runner: StepRunner) -> None:
    """Write the best small model that the run or its baseline has, and publish each file's score and speed."""
    student, alone = _small_detector() if runner.task.finds_boxes else (FAST, fast_alone)
    score = runner.evaluator.main_score or runner.score_names[0]
    best = load_checkpoint(runner.folder.best)
    folders = runner.folder, RunFolder(runner.folder.path / BASELINE_FOLDER)
    finished = [load_checkpoint(path) for folder in folders for path in folder.checkpoints()[:1]]
    # A classifier's best.pth is chosen by its large model, so it holds no better small one than the last step's.
    candidates = [best, *finished] if runner.task.finds_boxes else finished
    trained = [alone(one) for one in candidates if student in one.meta.facts.get("students", ())]
    if not trained:  # a hook ended the run early
        return
    scored = [_scored(one, runner) for one in trained]
    fast, results = max(scored, key=lambda one: one.meta.scores[score]), {}
    # The verdict is about the best model, and the unlabelled images may do far more for the small one.
    if len(finished) == 2 and all(student in one.meta.facts.get("students", ())[1:] for one in finished):
        last_scores = (one.meta.scores[score] for one in scored[-2:])
        results["fast_comparison"] = dict(zip(("with_unlabeled", "labeled_only"), last_scores, strict=True))
    barrier()
    if is_main_process():
        save_checkpoint(runner.folder.path / FAST_FILE, fast)
        models = {
            name: {score: one.meta.scores[score], "seconds_an_image": _seconds_an_image(one, runner)}
            for name, one in {"best.pth": best, FAST_FILE: fast}.items()
        }
        publish(runner.folder, {"models": models, **results})
    barrier()


def fast_alone(checkpoint: Checkpoint) -> Checkpoint:
    """The small model of a ``DistillingClassifier``, as a plain ``Classifier``."""
    config = checkpoint.meta.config
    model = {"type": "Classifier", **config["model"]["fast"], "restore_prior": False}
    own = replace(checkpoint.meta, config=config | {"model": model}, facts={}, scores={})
    return replace(checkpoint, meta=own, weights=weights_below("fast.", checkpoint.weights), updater=None)


def _small_detector() -> tuple[str, Callable[[Checkpoint], Checkpoint]]:
    """Its name as a student, and what takes it out of a checkpoint. A classifier's run does not import detection."""
    from mmconsistent.detection.inference.alone import detector_alone
    from mmconsistent.detection.teaching.learner import MAIN

    return MAIN, partial(detector_alone, name=MAIN)


def _scored(checkpoint: Checkpoint, runner: StepRunner) -> Checkpoint:
    if checkpoint.meta.scores:
        return checkpoint
    evaluation = runner.evaluator.evaluate(restore_model(checkpoint).to(current_device()))
    return replace(checkpoint, meta=replace(checkpoint.meta, scores=evaluation.scores, details=evaluation.details))


def _seconds_an_image(checkpoint: Checkpoint, runner: StepRunner) -> float:
    """Reading included."""
    data: Any = runner.data
    predictor = runner.task.predictor([checkpoint], threshold=None, flips=False, image_size=None)
    if runner.task.finds_boxes:
        return _median_seconds(lambda index: predictor.detect([predictor.read(data.val.paths[index])]), len(data.val))
    val = data.val_set
    return _median_seconds(lambda index: predictor.probabilities([val.read(index, 2 * data.image_size)]), len(val))


def _median_seconds(predict: Callable[[int], object], images: int) -> float:
    durations = []
    for index in range(min(images, TIMED_IMAGES)):
        started = time.perf_counter()
        predict(index)
        durations.append(time.perf_counter() - started)
        if sum(durations) > TIMED_SECONDS:
            break
    return round(median(durations), 4)
