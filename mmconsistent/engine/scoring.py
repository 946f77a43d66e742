"""Scoring a checkpoint outside a run."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.engine.checkpoint import restore_model
from mmconsistent.engine.config import check_top_level
from mmconsistent.engine.distributed import current_device
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.registry import DATA, EVALUATORS, build
from mmconsistent.errors import UserError


@torch.no_grad()
def score_checkpoint(config: Config, checkpoint: Mapping[str, Any]) -> Evaluation:
    """The config's model with the checkpoint's weights and classes, on the config's validation set."""
    check_top_level(config)
    meta = checkpoint["meta"]
    data = build(DATA, {**config.data, "classes": meta["classes"]})
    if data.task != meta["task"]:
        raise UserError(f"The config is for {data.task}, but the checkpoint is a {meta['task']} model.")
    model = restore_model(checkpoint, config.model).to(current_device())
    return build(EVALUATORS, config.evaluator, data=data).evaluate(model)
