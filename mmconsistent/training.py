"""Training and scoring any task's config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.config import read_config
from mmconsistent.engine.distributed import join_job
from mmconsistent.engine.runner import StepRunner
from mmconsistent.engine.scoring import adopt_trained_settings, score_checkpoint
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
    recipe = config if isinstance(config, Config) else read_config(config)  # it may register the model's types
    checkpoint = load_checkpoint(model)
    recipe = load_recipe(recipe, data_root=data_root)
    adopt_trained_settings(recipe, checkpoint, image_size)
    apply_cfg_options(recipe, cfg_options or {})
    return score_checkpoint(recipe, checkpoint)
