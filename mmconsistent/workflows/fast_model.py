"""``fast.pth``: the small main detector of a run that trained several, in a file of its own."""

import time
from dataclasses import replace
from statistics import median
from typing import Any

from mmengine.dist import barrier, is_main_process

from mmconsistent.detection.inference.alone import detector_alone
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.detection.teaching.learner import MAIN
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, restore_model, save_checkpoint
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.run_folder import RunFolder
from mmconsistent.engine.runner import StepRunner
from mmconsistent.reports.run_files import BASELINE_FOLDER
from mmconsistent.workflows.comparison import publish

FAST_FILE = "fast.pth"
TIMED_IMAGES = 5


def deliver_fast_model(runner: StepRunner) -> None:
    """Write the best main detector that the run or its baseline has, and publish each file's score and speed."""
    best = load_checkpoint(runner.folder.best)
    folders = runner.folder, RunFolder(runner.folder.path / BASELINE_FOLDER)
    finished = [load_checkpoint(path) for folder in folders for path in folder.checkpoints()[:1]]
    trained = [detector_alone(one, MAIN) for one in (best, *finished) if MAIN in one.meta.facts.get("students", ())]
    if not trained:  # a hook ended the run early
        return
    fast = max((_scored(one, runner) for one in trained), key=lambda one: one.meta.scores["mAP"])
    barrier()
    if is_main_process():
        save_checkpoint(runner.folder.path / FAST_FILE, fast)
        data: Any = runner.data
        files = {"best.pth": best, FAST_FILE: fast}
        publish(runner.folder, {"models": {name: _described(one, data.val.paths) for name, one in files.items()}})
    barrier()


def _scored(checkpoint: Checkpoint, runner: StepRunner) -> Checkpoint:
    if checkpoint.meta.scores:
        return checkpoint
    evaluation = runner.evaluator.evaluate(restore_model(checkpoint).to(current_device()))
    return replace(checkpoint, meta=replace(checkpoint.meta, scores=evaluation.scores, details=evaluation.details))


def _described(checkpoint: Checkpoint, paths: Any) -> dict[str, float]:
    predictor, durations = DetectorPredictor(checkpoint), []
    for path in paths[:TIMED_IMAGES]:
        started = time.perf_counter()
        predictor.detect([predictor.read(path)])
        durations.append(time.perf_counter() - started)
    return {"mAP": checkpoint.meta.scores["mAP"], "seconds_an_image": round(median(durations), 4)}
