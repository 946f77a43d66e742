"""Scoring a checkpoint outside a run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import is_main_process

from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.config import check_top_level
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.earlier_run import data_after, trained_images
from mmconsistent.engine.loading import using_workers
from mmconsistent.engine.registry import EVALUATORS, build
from mmconsistent.engine.scaling import scale_sizes
from mmconsistent.engine.tasks import task_of


def was_trained_on(checkpoint: Checkpoint, paths: Sequence[str]) -> np.ndarray:
    """(N,) bool, as far as the checkpoint knows."""
    trained = trained_images(checkpoint)
    return np.zeros(len(paths), bool) if trained is None else trained.has_seen(paths, surely=True)


def adopt_trained_settings(config: Config, checkpoint: Checkpoint, image_size: int | None = None) -> None:
    """Give the config the checkpoint's model, fold and image size, so that it is scored as it was trained."""
    trained, task = checkpoint.meta.config, task_of(config.model)
    task.check_scorable(config.model, checkpoint.meta)
    scale_sizes(config, trained["data"]["image_size"])
    task.adopt_trained(config, trained)
    if image_size is not None:
        scale_sizes(config, image_size)
    config.model = trained["model"]


@torch.no_grad()
def score_checkpoint(config: Config, checkpoint: Checkpoint, out: Path | None = None) -> dict[str, Any]:
    """Scores and details of the config's model, with the checkpoint's weights and classes, on its validation set.

    ``out`` is for a task that finds boxes, whose evaluator writes them there.
    """
    check_top_level(config)
    data = data_after(checkpoint, "score", {**config.data, "classes": checkpoint.meta.classes})
    model = restore_model(checkpoint, config.model).to(current_device())
    evaluator = build(EVALUATORS, config.evaluator, data=data)
    with using_workers(config.train_cfg.get("workers")):
        evaluation = evaluator.evaluate(model)
    written = evaluator.write_results(out) if out and is_main_process() else {}
    return {"split": data.describe_val(), **evaluation.scores, **evaluation.details, **written}
