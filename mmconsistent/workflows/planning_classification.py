"""Choosing a classification recipe, and adjusting it to a user's data."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mmengine.config import Config

from mmconsistent.backbones import backbone_settings
from mmconsistent.backbones.creation import is_plain_vit
from mmconsistent.classification.pseudo_labels import label_plenty
from mmconsistent.engine.earlier_run import training_data
from mmconsistent.engine.scaling import scale_sizes
from mmconsistent.errors import UserError
from mmconsistent.workflows.planning import PLANS, Plan, use_bfloat16_on_a_cpu

FINE_TUNING = {"tiny": Plan("cassava_supcon_tiny", 5, 100, 600), "base": Plan("cassava_supcon", 20, 300, 20_000)}
LEAST_CLASSIFIER_STEPS = 300  # on stored features, so they cost almost nothing
MOST_UNLABELED = 3  # in a step, for each labelled image, where the labels are few


def choose_plan(size: str, earlier: Mapping[str, Any] | None, options: Mapping[str, Any]) -> Plan:
    """A user's own network is fine-tuned, unless it is a plain ViT that can take DINOv2's place.

    ``earlier`` is the config of the model that the run starts from.
    """
    if earlier:
        freezes = "fast" in earlier["model"]
    else:
        own = options.get("backbone")
        freezes = not own or is_plain_vit(backbone_settings(str(own)).get("name", ""))
    return PLANS["classification", size] if freezes else FINE_TUNING[size]


def adjust_classification(recipe: Config, size: str, earlier: Mapping[str, Any] | None) -> None:
    recipe.data.update(hard_images=0, folds=None)
    if "fast" in recipe.model:
        _adjust_distilling(recipe, PLANS["classification", size])
        shared: tuple[str, ...] = ("backbone", "fast") if earlier and "fast" in earlier["model"] else ()
    elif "unlabeled" in recipe.data:
        raise UserError(
            "--unlabeled needs the default recipe, on a frozen ViT. Leave out --config, --init or --backbone, or "
            "pre-train your backbone on those images with folder_uniclr."
        )
    else:
        _adjust_fine_tuning(recipe, FINE_TUNING[size])
        shared = ("backbone", "grid_pooling", "head")
    if earlier and shared and "backbone" in earlier["model"]:
        recipe.model.update({key: earlier["model"].get(key) for key in shared})
        scale_sizes(recipe, earlier["data"]["image_size"])


def unlabeled_in_a_step(batch_size: int, labels: np.ndarray, unlabeled: int) -> int:
    """An unlabelled image never counts more than a labelled one, and all of them count less as the labels grow."""
    return math.ceil(batch_size * min(MOST_UNLABELED / label_plenty(labels), unlabeled / len(labels)))


def _adjust_distilling(recipe: Config, plan: Plan) -> None:
    data: Any = training_data(recipe)
    labeled, unlabeled = len(data.train_set), len(data.unlabeled_paths)
    recipe.batches.unlabeled = unlabeled_in_a_step(recipe.batches.batch_size, data.train_set.labels, unlabeled)
    recipe.stages.fast.steps = plan.steps(labeled + unlabeled, recipe.stages.fast.batches.batch_size)
    use_bfloat16_on_a_cpu(recipe.stages.fast)


def _adjust_fine_tuning(recipe: Config, plan: Plan) -> None:
    recipe.batches.pop("subclusters", None)  # this and the cutout along leaf veins are for cassava
    recipe.batches.get("augment", {}).pop("cutout", None)
    data: Any = training_data(recipe)
    count, batches = len(data.train_set), recipe.batches

    # A small set takes smaller batches, at a rate that falls with the square root.
    batch_size = int(np.clip(2 ** round(math.log2(count / 8)), 16, batches.batch_size))
    share = batch_size / batches.batch_size
    batches.update(batch_size=batch_size, micro_batches=max(1, round(batches.get("micro_batches", 1) * share)))
    recipe.optim_wrapper.optimizer.lr *= math.sqrt(share)

    image_stages = []
    for stage in (stage for stage in recipe.get("stages", {}).values() if stage.get("epochs")):
        if stage.get("batches", {}).get("type") == "FeatureBatches":
            stage.epochs = max(stage.epochs, LEAST_CLASSIFIER_STEPS // max(1, count // stage.batches.batch_size))
        else:
            image_stages.append(stage)
    epochs, own_epochs = (
        plan.steps(count, batch_size) / max(1, count // batch_size),
        sum(s.epochs for s in image_stages),
    )
    for stage in image_stages:
        stage.epochs = round(stage.epochs * epochs / own_epochs, 2)
