"""Turning a user's data into an ordinary config: the recipe for the size, adjusted to the data and the hardware."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config

from mmconsistent.data.images import StrPath
from mmconsistent.engine.config import read_config
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.opening import open_model
from mmconsistent.engine.scaling import scale_schedule
from mmconsistent.errors import UserError
from mmconsistent.workflows.fit_data import PATH_SETTINGS, FitData

LEAST_CLASSIFIER_STEPS = 300  # on stored features, so they cost almost nothing
SMALL_GPU_BYTES = 14 * 2**30


class Plan(NamedTuple):
    recipe: str
    epochs: int  # passes over the labelled images
    least_steps: int
    most_steps: int


PLANS = {
    ("detection", "tiny"): Plan("consistent_teacher_tiny", 100, 2000, 3000),
    ("detection", "base"): Plan("consistent_teacher_base", 300, 4000, 40_000),
    ("classification", "tiny"): Plan("cassava_supcon_tiny", 5, 100, 600),
    ("classification", "base"): Plan("cassava_supcon", 20, 300, 20_000),
}


def default_size() -> str:
    return "base" if torch.cuda.is_available() else "tiny"


def plan(size: str, data: FitData, init: StrPath | None = None) -> Config:
    """``init`` is the model that the run starts from, which bears on the split."""
    chosen = PLANS[data.task, size]
    recipe = read_config(chosen.recipe)
    recipe.data.update(data.settings())
    if init:
        recipe.load_from = str(init)
    (_adjust_detection if data.task == "detection" else _adjust_classification)(recipe, chosen)
    return recipe


def _adjust_detection(recipe: Config, plan: Plan) -> None:
    recipe.data.percent = 100
    data: Any = training_data(recipe)
    if not len(data.unlabeled.paths):
        recipe.batches.unlabeled, recipe.model.unlabeled.weight = 0, 0.0
    if torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < SMALL_GPU_BYTES:
        recipe.batches.micro_batches *= 2
    scale_schedule(recipe, _steps(plan, len(data.labeled), recipe.batches.labeled))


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
    epochs = _steps(plan, count, batch_size) / max(1, count // batch_size)
    factor = epochs / sum(stage.epochs for stage in image_stages)
    for stage in image_stages:
        stage.epochs = round(stage.epochs * factor, 2)


def continued(settings: Mapping[str, Any], data: FitData) -> Config:
    """A started run's own ``settings``, with the data where it is now. The shipped recipe may have changed since."""
    paths = {key: value for key, value in data.settings().items() if key in PATH_SETTINGS}
    kept = {key: value for key, value in settings["data"].items() if key in paths or key not in PATH_SETTINGS}
    return Config({**settings, "data": kept | paths})


def adopt_network(recipe: Config, earlier: StrPath) -> None:
    """Give the recipe the network of the model that it starts from, whichever recipe made that."""
    try:
        model = open_model(str(earlier)).meta.config["model"]
    except UserError:  # bare weights name no network; the runner loads them into the recipe's, or says why not
        return
    if "detector" in model and "detector" in recipe.model:
        recipe.model.detector = model["detector"]
    elif "backbone" in model and "backbone" in recipe.model:
        recipe.model.update({key: model.get(key) for key in ("backbone", "grid_pooling", "head")})


def _steps(plan: Plan, images: int, batch_size: int) -> int:
    return int(np.clip(round(plan.epochs * images / batch_size, -2), plan.least_steps, plan.most_steps))
