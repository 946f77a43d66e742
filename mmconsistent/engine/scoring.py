"""Scoring a checkpoint outside a run."""

from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.config import check_top_level
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.loading import using_workers
from mmconsistent.engine.registry import DATA, EVALUATORS, build
from mmconsistent.engine.scaling import scale_sizes
from mmconsistent.engine.tasks import task_of


def adopt_trained_settings(config: Config, checkpoint: Checkpoint, image_size: int | None = None) -> None:
    """Give the config the checkpoint's model, fold and image size, so that it is scored as it was trained."""
    trained, task = checkpoint.meta.config, task_of(config.model)
    task.check_scorable(config.model, checkpoint.meta)
    scale_sizes(config, image_size or trained["data"]["image_size"])
    config.model = trained["model"]
    for key in task.adopted_data_settings:
        if key in trained["data"] and (key in config.data or config.data.type == trained["data"]["type"]):
            config.data[key] = trained["data"][key]


@torch.no_grad()
def score_checkpoint(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """Scores and details of the config's model, with the checkpoint's weights and classes, on its validation set."""
    check_top_level(config)
    data = build(DATA, {**config.data, "classes": checkpoint.meta.classes})
    data.pixel_range = checkpoint.meta.pixel_range
    model = restore_model(checkpoint, config.model).to(current_device())
    with using_workers(config.train_cfg.get("workers")):
        evaluation = build(EVALUATORS, config.evaluator, data=data).evaluate(model)
    return {**evaluation.scores, **evaluation.details}
