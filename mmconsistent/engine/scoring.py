"""Scoring a checkpoint outside a run."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.engine.checkpoint import restore_model
from mmconsistent.engine.config import check_top_level
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.registry import DATA, EVALUATORS, build
from mmconsistent.engine.scaling import scale_sizes
from mmconsistent.errors import UserError


def adopt_trained_settings(config: Config, checkpoint: Mapping[str, Any], image_size: int | None = None) -> None:
    """Give the config the checkpoint's model, fold and image size, so that it is scored as it was trained."""
    trained = checkpoint["meta"]["config"]
    if checkpoint["meta"]["task"] == "openworld" and config.model.type != trained["model"]["type"]:
        raise UserError(f"The config is for a {config.model.type}, but the checkpoint is a {trained['model']['type']}.")
    scale_sizes(config, image_size or trained["data"]["image_size"])
    config.model = trained["model"]
    for key in ("folds", "fold"):
        if key in trained["data"] and (key in config.data or config.data.type == trained["data"]["type"]):
            config.data[key] = trained["data"][key]


@torch.no_grad()
def score_checkpoint(config: Config, checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Scores and details of the config's model, with the checkpoint's weights and classes, on its validation set."""
    check_top_level(config)
    meta = checkpoint["meta"]
    data = build(DATA, {**config.data, "classes": meta["classes"]})
    if data.task != meta["task"]:
        raise UserError(f"The config is for {data.task}, but the checkpoint is a {meta['task']} model.")
    model = restore_model(checkpoint, config.model).to(current_device())
    evaluation = build(EVALUATORS, config.evaluator, data=data).evaluate(model)
    return {**evaluation.scores, **evaluation.details}
