"""Filling in the settings of an MMDetection model that follow from its backbone and its data."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from mmdet.models import DetectionTransformer
from mmengine.config import ConfigDict

from mmconsistent.detection.detectors.base import InputFormat
from mmconsistent.detection.detectors.mmdetection.parts import check_parts, has_class
from mmconsistent.engine.config import nested_dicts
from mmconsistent.engine.registry import MODELS, build, check_settings, find_registered
from mmconsistent.errors import UserError

SIZE_DIVISOR = 32
MASK_BRANCH = ("mask_head", "mask_roi_extractor")
_WORK_WITHOUT_MASKS = ("StandardRoIHead", "CascadeRoIHead", "SparseRoIHead", "PISARoIHead")
# Checkpoints store tuples as lists, which MMDetection refuses or misreads for these.
_TUPLES = ("order", "basesize_ratio_range", "neg_iou_thr", "act_cfg")
_STAGE_STRIDES = (4, 8, 16, 32)
_NECKS_TIED_TO_A_BACKBONE = ("SSDNeck", "YOLOV3Neck", "RFP")


def complete_config(detector: Mapping[str, Any], num_classes: int, backbone: Any = None) -> ConfigDict:
    """The model as MMDetection builds it: for boxes only, these classes and, with a ``TimmBackbone``, its widths.

    Those are read off ``backbone``, or else off one that is built for the purpose.
    """
    config = ConfigDict(copy.deepcopy(dict(detector)))
    screen_config(config)
    for part in nested_dicts(config):
        part.update({key: tuple(part[key]) for key in _TUPLES if isinstance(part.get(key), list)})
    config.data_preprocessor = config.get("data_preprocessor") or {"type": "DetDataPreprocessor"}
    divisor = 1 if is_detr(config) else SIZE_DIVISOR  # RTMDet's configs leave the padding to their pipeline
    config.data_preprocessor.setdefault("pad_size_divisor", divisor)
    necks = _listed(config.get("neck"))
    if config.get("bbox_head") and necks and not is_detr(config):
        config.bbox_head.setdefault("in_channels", necks[-1].get("out_channels"))
    _set_classes(config, num_classes)
    if "initial_epoch" in (config.get("train_cfg") or ()):  # TOOD's wait for its own assigner; we count no epochs
        config.train_cfg.initial_epoch = 0
    if has_our_backbone(config):
        _fit_to_backbone(config, backbone or build(MODELS, config.backbone))
    for part in filter(None, (*necks, config.get("bbox_head"))):
        check_settings(find_registered(MODELS, part.type), part.keys() - {"type"}, part.type)
    return config


def screen_config(config: dict[str, Any]) -> None:
    """Drop, in place, the settings that have no use here, and refuse those that cannot work."""
    for part in nested_dicts(config):
        part.pop("batch_augments", None)  # the recipe's views do the resizing
        if part.get("_scope_") == "mmdet":  # a base of the form "mmdet::..." adds these
            del part["_scope_"]
    if has_class(config.get("roi_head"), *_WORK_WITHOUT_MASKS):
        for key in MASK_BRANCH:
            config["roi_head"].pop(key, None)
    check_parts(config)


def has_our_backbone(config: Mapping[str, Any]) -> bool:
    return has_class(config.get("backbone"), "TimmBackbone", "FrozenBackbones")


def is_detr(config: Mapping[str, Any]) -> bool:
    return issubclass(find_registered(MODELS, config["type"]), DetectionTransformer)


def input_format(config: Mapping[str, Any]) -> InputFormat:
    """MMDetection's pipelines read BGR, and its preprocessor may swap that."""
    preprocessor = config.get("data_preprocessor") or {}
    return InputFormat(
        mean=tuple(preprocessor.get("mean") or (0, 0, 0)),
        std=tuple(preprocessor.get("std") or (1, 1, 1)),
        bgr=not (preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")),
        size_divisor=preprocessor.get("pad_size_divisor", 1),
        pad_value=preprocessor.get("pad_value", 0),
    )


def swap_backbone(settings: dict[str, Any], backbone: Mapping[str, Any]) -> None:
    """Apply ``--backbone``. A ``TimmBackbone`` takes over a stock one's strides, and freezes as much."""
    own = settings["backbone"]
    if own["type"] == "TimmBackbone":
        own.update(backbone)
        return
    if own["type"] == "FrozenBackbones":
        raise UserError("This detector has several frozen backbones, so --backbone does not apply to it.")
    if "name" not in backbone:  # the file does not tell its architecture, so it is for the config's own
        own["init_cfg"] = {"type": "Pretrained", "checkpoint": backbone["weights"]}
        return
    if own.get("style") == "caffe" and backbone["weights"].endswith((".pth", ".pt")):
        raise UserError(
            f"{backbone['weights']} may be for this config's Caffe-style ResNet or for the usual one, whose tensors "
            "look the same. For the first, set model.detector.backbone.init_cfg.checkpoint to it in place of "
            "--backbone. For the second, take a config without 'caffe'."
        )
    necks = _listed(settings.get("neck"))
    if not necks or has_class(necks[0], *_NECKS_TIED_TO_A_BACKBONE):
        raise UserError(f"This {settings['type']} is built around its {own['type']}, so --backbone does not apply.")
    neck, widths = necks[0], necks[0].get("in_channels", _STAGE_STRIDES)
    strides = _STAGE_STRIDES[-1 if isinstance(widths, int) else -len(widths) :]
    if neck.get("start_level") and neck.get("end_level", -1) == -1:  # maps that the neck passes over
        strides, neck["start_level"] = strides[neck["start_level"] :], 0
    settings["backbone"] = {
        "type": "TimmBackbone",
        "strides": strides,
        "frozen_stages": own.get("frozen_stages", -1),
        "norm_eval": own.get("norm_eval", False),
        "frozen_norm_affine": not (own.get("norm_cfg") or {}).get("requires_grad", True),
        **backbone,
    }


def _listed(parts: Any) -> list[Any]:
    """A setting that is no part, one, or several."""
    return [parts] if isinstance(parts, Mapping) else list(parts or ())


def _set_classes(config: ConfigDict, num_classes: int) -> None:
    for holder in (config, config.get("roi_head") or {}):
        for head in _listed(holder.get("bbox_head")):
            head.num_classes = num_classes
            for part in nested_dicts(head):
                if "num_classes" in part:
                    part.num_classes = num_classes
                weights = part.get("class_weight")
                if isinstance(weights, list | tuple) and len(weights) - num_classes not in (0, 1):
                    raise UserError(f"{part.type} has {len(weights)} class weights for {num_classes} classes.")


def _fit_to_backbone(config: ConfigDict, backbone: Any) -> None:
    necks = _listed(config.get("neck"))
    if not necks:
        raise UserError("A TimmBackbone needs a neck, such as FPN.")
    neck, widths = necks[0], backbone.channels
    if backbone.is_plain and neck.type != "ViTPyramid":  # other necks expect a map at each stride
        width = neck.get("out_channels", widths[-1])
        pyramid = {"type": "ViTPyramid", "in_channels": widths, "out_channels": width, "strides": backbone.strides}
        widths = [width] * len(backbone.strides)
    else:
        pyramid = {}
    neck.in_channels = widths[-1] if isinstance(neck.get("in_channels"), int) else widths
    if pyramid:
        config.neck = [pyramid, *necks]
    divisor = config.data_preprocessor.pad_size_divisor
    config.data_preprocessor = {
        "type": "mmdet.DetDataPreprocessor",
        "mean": [255 * value for value in backbone.mean],
        "std": [255 * value for value in backbone.std],
        "bgr_to_rgb": True,
        "pad_size_divisor": divisor if is_detr(config) else math.lcm(divisor, SIZE_DIVISOR),
    }
