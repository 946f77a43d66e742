"""Turning a user's data into an ordinary config: the recipe for the size, adjusted to the data and the hardware."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config

from mmconsistent.data.images import StrPath
from mmconsistent.engine.config import read_config
from mmconsistent.engine.distributed import cpu_has_bfloat16
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.tasks import task_of
from mmconsistent.errors import UserError
from mmconsistent.workflows.fit_data import PATH_SETTINGS, FitData


class Plan(NamedTuple):
    recipe: str
    epochs: int  # passes over the labelled images
    least_steps: int
    most_steps: int

    def steps(self, images: int, batch_size: int) -> int:
        return int(np.clip(round(self.epochs * images / batch_size, -2), self.least_steps, self.most_steps))


PLANS = {
    ("detection", "tiny"): Plan("few_labels_tiny", 50, 2200, 4000),
    ("detection", "base"): Plan("few_labels_base", 300, 6000, 40_000),
    ("classification", "tiny"): Plan("classifier_tiny", 16, 400, 2000),
    ("classification", "base"): Plan("classifier_base", 60, 1000, 20_000),
}


def default_size() -> str:
    return "base" if torch.cuda.is_available() else "tiny"


def use_bfloat16_on_a_cpu(stage: Any) -> None:
    if cpu_has_bfloat16() and not torch.cuda.is_available():
        stage.optim_wrapper = stage.get("optim_wrapper", {}) | {"type": "AmpOptimWrapper", "dtype": "bfloat16"}


def plan(size: str, data: FitData, options: Mapping[str, Any], config: StrPath | None = None) -> Config:
    """``options`` are those of ``load_recipe``, which is still to come. ``config`` replaces the size's recipe."""
    # Imported here, since both build on this file and only one needs MMDetection.
    from mmconsistent.workflows.planning_classification import adjust_classification, choose_plan

    earlier = None
    if init := options.get("init"):
        with suppress(UserError):  # bare weights name no network; the runner loads them, or says why not
            earlier = open_model(str(init)).meta.config
    chosen = PLANS[data.task, size] if data.task == "detection" else choose_plan(size, earlier, options)
    recipe = read_config(str(config or chosen.recipe))
    if task_of(recipe.model).finds_boxes != (data.task == "detection"):
        raise UserError(f"--config {config} is not a {data.task} recipe.")
    recipe.data = {key: value for key, value in recipe.data.items() if key not in PATH_SETTINGS} | data.settings()
    if init:
        recipe.load_from = str(init)  # it bears on the split
    if data.task == "detection":
        from mmconsistent.workflows.planning_detection import adjust_detection

        adjust_detection(recipe, None if config else chosen, earlier, options)
    else:
        adjust_classification(recipe, size, earlier)
    return recipe


def continued(settings: Mapping[str, Any], data: FitData) -> Config:
    """A started run's own ``settings``, with the data where it is now. The shipped recipe may have changed since."""
    paths = {key: value for key, value in data.settings().items() if key in PATH_SETTINGS}
    kept = {key: value for key, value in settings["data"].items() if key in paths or key not in PATH_SETTINGS}
    return Config({**settings, "data": kept | paths})
