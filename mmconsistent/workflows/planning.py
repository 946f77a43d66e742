"""Turning a user's data into an ordinary config: the recipe for the size, adjusted to the data and the hardware."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config

from mmconsistent.data.images import StrPath
from mmconsistent.engine.config import read_config
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.scaling import scale_sizes
from mmconsistent.engine.tasks import task_of
from mmconsistent.errors import UserError
from mmconsistent.workflows.fit_data import PATH_SETTINGS, FitData

LEAST_CLASSIFIER_STEPS = 300  # on stored features, so they cost almost nothing


class Plan(NamedTuple):
    recipe: str
    epochs: int  # passes over the labelled images
    least_steps: int
    most_steps: int

    def steps(self, images: int, batch_size: int) -> int:
        return int(np.clip(round(self.epochs * images / batch_size, -2), self.least_steps, self.most_steps))


PLANS = {
    ("detection", "tiny"): Plan("few_labels_tiny", 50, 2600, 4000),
    ("detection", "base"): Plan("few_labels_base", 300, 6000, 40_000),
    ("classification", "tiny"): Plan("cassava_supcon_tiny", 5, 100, 600),
    ("classification", "base"): Plan("cassava_supcon", 20, 300, 20_000),
}


def default_size() -> str:
    return "base" if torch.cuda.is_available() else "tiny"


def plan(size: str, data: FitData, options: Mapping[str, Any], config: StrPath | None = None) -> Config:
    """``options`` are those of ``load_recipe``, which is still to come. ``config`` replaces the size's recipe."""
    chosen = PLANS[data.task, size]
    recipe = read_config(str(config or chosen.recipe))
    if task_of(recipe.model).finds_boxes != (data.task == "detection"):
        raise UserError(f"--config {config} is not a {data.task} recipe.")
    recipe.data = {key: value for key, value in recipe.data.items() if key not in PATH_SETTINGS} | data.settings()
    earlier = None
    if init := options.get("init"):
        recipe.load_from = str(init)  # it bears on the split
        with suppress(UserError):  # bare weights name no network; the runner loads them, or says why not
            earlier = open_model(str(init)).meta.config
    if data.task == "detection":
        from mmconsistent.workflows.planning_detection import adjust_detection  # only this needs MMDetection

        adjust_detection(recipe, None if config else chosen, earlier, options)
    else:
        _adjust_classification(recipe, chosen)
        if earlier and "backbone" in earlier["model"]:
            recipe.model.update({key: earlier["model"].get(key) for key in ("backbone", "grid_pooling", "head")})
            scale_sizes(recipe, earlier["data"]["image_size"])
    return recipe


def _adjust_classification(recipe: Config, plan: Plan) -> None:
    recipe.data.update(hard_images=0, folds=None)
    recipe.batches.pop("subclusters", None)  # this and the cutout along leaf veins are for cassava
    recipe.batches.augment.pop("cutout", None)
    data: Any = training_data(recipe)
    count, batches = len(data.train_set), recipe.batches

    # A small set takes smaller batches, at a rate that falls with the square root.
    batch_size = int(np.clip(2 ** round(math.log2(count / 8)), 16, batches.batch_size))
    share = batch_size / batches.batch_size
    batches.update(batch_size=batch_size, micro_batches=max(1, round(batches.micro_batches * share)))
    recipe.optim_wrapper.optimizer.lr *= math.sqrt(share)

    *image_stages, classifier = recipe.stages.values()
    classifier.epochs = max(classifier.epochs, LEAST_CLASSIFIER_STEPS // max(1, count // classifier.batches.batch_size))
    epochs = plan.steps(count, batch_size) / max(1, count // batch_size)
    factor = epochs / sum(stage.epochs for stage in image_stages)
    for stage in image_stages:
        stage.epochs = round(stage.epochs * factor, 2)


def continued(settings: Mapping[str, Any], data: FitData) -> Config:
    """A started run's own ``settings``, with the data where it is now. The shipped recipe may have changed since."""
    paths = {key: value for key, value in data.settings().items() if key in PATH_SETTINGS}
    kept = {key: value for key, value in settings["data"].items() if key in paths or key not in PATH_SETTINGS}
    return Config({**settings, "data": kept | paths})
