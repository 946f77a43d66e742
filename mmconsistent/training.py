"""Training and scoring any task's config."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from mmconsistent.engine.runner import StepRunner
from mmconsistent.recipes import load_recipe
from mmconsistent.reports.run_files import read_metrics
from mmconsistent.workflows.testing import evaluate

__all__ = ["evaluate", "train"]


def train(config: str | Path | Config, **options: Any) -> dict[str, Any]:
    """Train a config with the options of ``load_recipe``, and return what metrics.json holds."""
    runner = StepRunner(load_recipe(config, **options))
    runner.train()
    return read_metrics(runner.folder.path)
