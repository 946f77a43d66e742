"""Training and scoring any task's config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.engine.checkpoint import load_checkpoint, restore_model
from mmconsistent.engine.config import check_top_level
from mmconsistent.engine.distributed import current_device, join_job
from mmconsistent.engine.registry import DATA, EVALUATORS, build
from mmconsistent.engine.runner import StepRunner
from mmconsistent.errors import UserError
from mmconsistent.recipes import apply_cfg_options, load_recipe
from mmconsistent.reports.run_files import read_metrics


def train(config: str | Path | Config, **options: Any) -> dict[str, Any]:
    """Train a config with the options of ``load_recipe``, and return what metrics.json holds."""
    runner = StepRunner(load_recipe(config, **options))
    runner.train()
    return read_metrics(runner.folder.path)


def evaluate(
    config: str | Path | Config,
    model: str | Path,
    *,
    data_root: str | Path | None = None,
    image_size: int | None = None,
    launcher: str = "none",
    cfg_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Score a checkpoint on the config's validation set.

    The model's settings, the image size and the fold are the checkpoint's, so that it is scored as it was trained.
    """
    join_job(launcher)
    checkpoint = load_checkpoint(model)
    meta = checkpoint["meta"]
    recipe = load_recipe(config, data_root=data_root, image_size=image_size or meta["config"]["data"]["image_size"])
    recipe.model = meta["config"]["model"]
    recipe.data.update(
        {key: value for key, value in meta["config"]["data"].items() if key in ("folds", "fold") and key in recipe.data}
    )
    apply_cfg_options(recipe, cfg_options or {})
    check_top_level(recipe)
    data = build(DATA, {**recipe.data, "classes": meta["classes"]})
    if data.task != meta["task"]:
        raise UserError(f"The config is for {data.task}, but {model} is a {meta['task']} model.")
    restored = restore_model(checkpoint, recipe.model).to(current_device())
    with torch.no_grad():
        evaluation = build(EVALUATORS, recipe.evaluator, data=data).evaluate(restored)
    return {**evaluation.scores, **evaluation.details}
