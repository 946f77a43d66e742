"""Filling in the settings of an MMDetection model that follow from its backbone and its data."""

import copy
from collections.abc import Mapping
from typing import Any

from mmengine.config import ConfigDict

from mmconsistent.engine.registry import MODELS, build, check_settings, find_registered

SIZE_DIVISOR = 32


def complete_config(detector: Mapping[str, Any], num_classes: int) -> ConfigDict:
    """Fill in the head's sizes and, from a ``TimmBackbone``, the neck's input widths and the normalisation."""
    config = ConfigDict(copy.deepcopy(dict(detector)))
    config.bbox_head.num_classes = num_classes
    config.bbox_head.setdefault("in_channels", config.neck.get("out_channels"))
    neck = config.neck
    if config.backbone.type in ("TimmBackbone", "FrozenBackbones"):
        _fit_to_backbone(config)
    for part in (neck, config.bbox_head):
        check_settings(find_registered(MODELS, part.type), part.keys() - {"type"}, part.type)
    return config


def _fit_to_backbone(config: ConfigDict) -> None:
    backbone, neck = build(MODELS, config.backbone), config.neck
    neck.in_channels = backbone.channels
    if backbone.is_plain and neck.type != "ViTPyramid":  # other necks expect a map at each stride
        pyramid = {"in_channels": backbone.channels, "out_channels": neck.out_channels, "strides": backbone.strides}
        neck.in_channels = [neck.out_channels] * len(backbone.strides)
        config.neck = [{"type": "ViTPyramid", **pyramid}, neck]
    config.data_preprocessor = {
        "type": "mmdet.DetDataPreprocessor",
        "mean": [255 * value for value in backbone.mean],
        "std": [255 * value for value in backbone.std],
        "bgr_to_rgb": True,
        "pad_size_divisor": SIZE_DIVISOR,
    }
