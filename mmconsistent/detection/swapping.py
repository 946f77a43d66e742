"""``--detector`` and ``--backbone`` in a detection recipe. Both change the main detector, and how it is optimised."""

import inspect
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config

from mmconsistent.backbones.creation import is_plain_vit
from mmconsistent.detection.detectors.dense import DenseDetector
from mmconsistent.detection.detectors.kinds import choose_detector, kind_of
from mmconsistent.detection.teaching.learner import MAIN
from mmconsistent.engine.stages import merged_settings
from mmconsistent.engine.updater import Updater

_PRECISION = ("type", "dtype", "loss_scale")
# ViTDet's optimiser, which harms no pretrained network.
CAREFUL_OPTIMISER = {
    "optimizer": {"type": "AdamW", "lr": 1e-4, "weight_decay": 0.05},
    "decay_norms_and_biases": False,
    "max_grad_norm": 10,
}
VIT_LAYER_DECAY = 0.8  # as in RF-DETR


def set_detector(recipe: Config, name: str) -> None:
    settings, optim_wrapper = choose_detector(name, _batch_size(recipe))
    recipe.model.detector = settings
    _set_optimiser(recipe, optim_wrapper)


def adopt_detectors(recipe: Config, earlier: Mapping[str, Any]) -> None:
    """Give the recipe the networks of an earlier model, whose whole config is ``earlier``."""
    model = earlier["model"]
    recipe.model.detector = model["detector"]
    for name, settings in (model.get("other_detectors") or {}).items():
        if name in (recipe.model.get("other_detectors") or {}):
            recipe.model.other_detectors[name] = settings
    if not is_our_own(model["detector"]):
        stored = earlier.get("optim_wrapper") or _optimiser_for_file(recipe)
        _set_optimiser(recipe, {key: value for key, value in stored.items() if key not in _PRECISION})


def _optimiser_for_file(recipe: Config) -> Mapping[str, Any]:
    """Another library's model brings no optimiser. It gets that of ``--detector``, if that takes the same file."""
    choice = kind_of(recipe.model.detector).choose(recipe.load_from, _batch_size(recipe))
    return choice.optim_wrapper if choice else CAREFUL_OPTIMISER


def _batch_size(recipe: Config) -> int:
    return recipe.batches.labeled + recipe.batches.unlabeled


def is_our_own(detector: Mapping[str, Any]) -> bool:
    return issubclass(kind_of(detector), DenseDetector)


def set_backbone(recipe: Config, backbone: Mapping[str, Any]) -> None:
    kind_of(recipe.model.detector).set_backbone(recipe.model.detector, backbone)
    if "name" in backbone and is_plain_vit(backbone["name"]):
        takes_sgd = recipe.optim_wrapper.optimizer.type == "SGD"  # whose rates wreck a pretrained transformer
        _set_optimiser(
            recipe, {"layer_decay": VIT_LAYER_DECAY} | (CAREFUL_OPTIMISER if takes_sgd else recipe.optim_wrapper)
        )


def _set_optimiser(recipe: Config, optim_wrapper: Mapping[str, Any]) -> None:
    """For the stages that train the main detector or its like. Others keep the recipe's, and all keep its precision."""
    usual = recipe.optim_wrapper
    recipe.optim_wrapper = {key: usual[key] for key in _PRECISION if key in usual} | dict(optim_wrapper)
    if "fused" in usual.optimizer and usual.optimizer.type == optim_wrapper["optimizer"]["type"]:
        recipe.optim_wrapper.optimizer.fused = usual.optimizer.fused  # the recipe chose it for its hardware
    others = recipe.model.get("other_detectors") or {}
    for stage in (recipe.get("stages") or {}).values():
        if not others.get(stage.get("model", {}).get("student", MAIN)):
            stage.pop("optim_wrapper", None)
        else:
            defaults = inspect.signature(Updater).parameters
            unset = {key: defaults[key].default for key in optim_wrapper if key not in usual}
            stage.optim_wrapper = merged_settings(unset | usual, stage.get("optim_wrapper", {}))
