"""Turning a user's data into an ordinary config: the recipe for the size, adjusted to the data and the hardware."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmengine.config import Config

from mmconsistent.data.formats import has_split, read_classification, read_detection
from mmconsistent.engine.checkpoint import load_checkpoint
from mmconsistent.engine.config import read_config
from mmconsistent.engine.registry import DATA, build
from mmconsistent.engine.scaling import scale_schedule

LEAST_CLASSIFIER_STEPS = 300  # on stored features, so they cost almost nothing
SMALL_GPU_BYTES = 14 * 2**30
DATA_PATHS = ("root", "train", "train_images", "val", "val_images", "unlabeled")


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


def plan_detection(size: str, labeled: Path, images: Path | None, val: Path | None, unlabeled: Path | None) -> Config:
    plan = PLANS["detection", size]
    recipe = read_config(plan.recipe)
    recipe.data.update(root=str(_folder_of(labeled)), percent=100, train=_source(labeled, images))
    if val is not None:
        recipe.data.val = _source(val, _val_images(read_detection, val, images)) | {"split": _val_split(val)}
    if unlabeled is not None:
        recipe.data.unlabeled = {"images": str(unlabeled)}
    data = build(DATA, recipe.data)
    if not len(data.unlabeled.paths):
        recipe.batches.unlabeled, recipe.model.unlabeled.weight = 0, 0.0
    if torch.cuda.is_available() and torch.cuda.get_device_properties(0).total_memory < SMALL_GPU_BYTES:
        recipe.batches.micro_batches *= 2
    scale_schedule(recipe, _steps(plan, len(data.labeled), recipe.batches.labeled))
    return recipe


def plan_classification(size: str, data: Path, images: Path | None, val: Path | None) -> Config:
    plan = PLANS["classification", size]
    recipe = read_config(plan.recipe)
    paths = {"train": data, "train_images": images, "val": val}
    paths["val_images"] = val and _val_images(read_classification, val, images)
    recipe.data.update(
        {key: str(path) for key, path in paths.items() if path}, root=str(_folder_of(data)), hard_images=0, folds=None
    )
    recipe.batches.pop("subclusters", None)  # this and the cutout along leaf veins are for cassava
    recipe.batches.augment.pop("cutout", None)
    count, batches = len(build(DATA, recipe.data).train_set), recipe.batches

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
    return recipe


def continued(planned: Config, settings: Mapping[str, Any]) -> Config:
    """A started run's own ``settings``, with the planned data paths. The shipped recipe may have changed since."""
    recipe = Config(dict(settings))
    for key in DATA_PATHS:
        recipe.data.pop(key, None)
    recipe.data.update({key: planned.data[key] for key in DATA_PATHS if key in planned.data})
    return recipe


def adopt_network(recipe: Config, earlier: Path) -> None:
    """Give the recipe the network of the model that it starts from, whichever recipe made that."""
    model = load_checkpoint(earlier).meta.config["model"]
    if "detector" in model and "detector" in recipe.model:
        recipe.model.detector = model["detector"]
    elif "backbone" in model and "backbone" in recipe.model:
        recipe.model.update({key: model.get(key) for key in ("backbone", "grid_pooling", "head")})


def _steps(plan: Plan, images: int, batch_size: int) -> int:
    return int(np.clip(round(plan.epochs * images / batch_size, -2), plan.least_steps, plan.most_steps))


def _val_split(val: Path) -> str | None:
    return "val" if has_split(val, "val") else None


def _val_images(read: Callable[..., Any], val: Path, images: Path | None) -> Path | None:
    """As in ``check``: the validation images lie in their own usual place, or else with the training images."""
    return (
        None
        if images is None or any(Path(path).is_file() for path in read(val, split=_val_split(val)).paths)
        else images
    )


def _source(labels: Path, images: Path | None) -> dict[str, Any]:
    return {"labels": str(labels)} | ({"images": str(images)} if images else {})


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent
