"""Training a classifier with and without the unlabelled images, to learn whether they helped."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.dist import barrier

from mmconsistent.classification.distilling import FAST
from mmconsistent.classification.inference import map_images, probabilities_and_features
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.intervals import deal_blocks, jackknife_margin
from mmconsistent.engine.runner import StepRunner
from mmconsistent.reports.run_files import BASELINE_FOLDER
from mmconsistent.scoring.class_metrics import overall_scores
from mmconsistent.scoring.significance import Difference
from mmconsistent.workflows.forecast import Run
from mmconsistent.workflows.verdict import deliver, own_best


def labeled_only(recipe: Config) -> Config:
    """The same split, steps and labelled batches for the head, in a sub-folder of the run. It has no small model."""
    baseline = copy.deepcopy(recipe)
    baseline.batches.unlabeled = 0
    baseline.stages = {
        name: stage for name, stage in baseline.stages.items() if stage.get("model", {}).get("student") != FAST
    }
    baseline.work_dir = str(Path(recipe.work_dir, BASELINE_FOLDER))
    return baseline


def baseline_run(recipe: Config, data: TaskData) -> Run:
    return Run(labeled_only(recipe), is_baseline=True)


def train_and_compare(recipe: Config, make_runner: Callable[[Config], StepRunner]) -> StepRunner:
    """Train both ways. metrics.json gains ``comparison`` and ``verdict``, and best.pth becomes the better model."""
    (runner := make_runner(recipe)).train()
    (baseline := make_runner(labeled_only(recipe))).train()
    models = load_checkpoint(own_best(runner.folder)), load_checkpoint(baseline.folder.best)
    data: Any = runner.data
    score = runner.evaluator.main_score or "accuracy"
    difference = score_difference(score, data.val_set.labels, *(_answers(model, data) for model in models))
    barrier()  # every rank has read the files that are about to be replaced
    deliver(runner.folder, *models, difference, score)
    barrier()
    return runner


def score_difference(score: str, labels: np.ndarray, first: np.ndarray, second: np.ndarray) -> Difference:
    """The score of the answers ``first`` minus that of ``second``, all (N,), with a jackknife over blocks of images."""

    def without(block: int) -> float:
        kept = blocks != block
        return overall_scores(labels[kept], first[kept])[score] - overall_scores(labels[kept], second[kept])[score]

    blocks = deal_blocks(np.ones(len(labels), bool))
    value = without(-1)
    if len(labels) < 2:
        return Difference(value, None)
    margin = jackknife_margin([without(block) for block in np.unique(blocks)])
    return Difference(value, (max(value - margin, -1.0), min(value + margin, 1.0)))


def _answers(checkpoint: Checkpoint, data: Any) -> np.ndarray:
    model: Any = restore_model(checkpoint).to(current_device())
    model.encoder.remember_features()
    val, flips = data.val_set, checkpoint.meta.config["evaluator"].get("flips", False)
    found = map_images(
        lambda images: probabilities_and_features(model, images, flips), val.read, len(val), data.image_size
    )
    return found[0].argmax(axis=1)
