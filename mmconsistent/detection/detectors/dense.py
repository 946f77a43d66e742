"""A plain MMDetection one-stage detector, with the settings that follow from its backbone and data filled in."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models import SingleStageDetector
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.dense_head import DenseHead
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.registry import MODELS, build, check_settings, find_registered

SIZE_DIVISOR = 32

Batch = tuple[Tensor, list[DetDataSample]]  # normalised, padded images and their samples


def complete_config(detector: Mapping[str, Any], num_classes: int) -> ConfigDict:
    """Fill in the neck's input widths and the normalisation from a ``TimmBackbone``, and the head's sizes."""
    config = ConfigDict(copy.deepcopy(dict(detector)))
    config.bbox_head.num_classes = num_classes
    config.bbox_head.setdefault("in_channels", config.neck.get("out_channels"))
    if config.backbone.type == "TimmBackbone":
        backbone = build(MODELS, config.backbone)
        config.neck.in_channels = backbone.channels
        config.data_preprocessor = {
            "type": "mmdet.DetDataPreprocessor",
            "mean": [255 * value for value in backbone.mean],
            "std": [255 * value for value in backbone.std],
            "pad_size_divisor": SIZE_DIVISOR,
        }
    for part in (config.neck, config.bbox_head):
        check_settings(find_registered(MODELS, part.type), part.keys() - {"type"}, part.type)
    return config


def prepare_views(detector: SingleStageDetector, views: Sequence[View]) -> Batch:
    """Images travel to the device as uint8, and are normalised and padded there."""
    packed = {"inputs": [view.image for view in views], "data_samples": [view.to_sample() for view in views]}
    prepared = detector.data_preprocessor(packed, False)
    images = prepared["inputs"]
    layout = torch.channels_last if images.is_cpu else torch.contiguous_format  # a GPU follows the weights' layout
    return images.contiguous(memory_format=layout), prepared["data_samples"]


def loss_sums(detector: SingleStageDetector, batch: Batch) -> LossSums:
    images, samples = batch
    head, features = detector.bbox_head, detector.extract_feat(images)
    if isinstance(head, DenseHead):
        return head.loss_sums(head(features), samples)
    # MMDetection's own heads normalise within the micro-batch, and give a term for each level.
    losses = {name: terms for name, terms in head.loss(features, samples).items() if "loss" in name}
    summed = {name: terms if isinstance(terms, Tensor) else torch.stack(terms).sum() for name, terms in losses.items()}
    return LossSums(summed, images.new_ones(()))


def find_boxes(detector: SingleStageDetector, batch: Batch) -> list[InstanceData]:
    """Detections in the views' pixels, best first."""
    images, samples = batch
    return detector.bbox_head.predict(detector.extract_feat(images), samples)


@torch.no_grad()
def detect(detector: SingleStageDetector, views: Sequence[View]) -> list[InstanceData]:
    """Detections in the originals' pixels, on the CPU.

    Group norm sees the padding, so only views of the same padded size share a pass. An image's result then does not
    depend on its neighbours.
    """
    by_shape = defaultdict(list)
    for position, view in enumerate(views):
        by_shape[tuple(-(-side // SIZE_DIVISOR) for side in view.image.shape[1:])].append(position)
    found = {}
    for positions in by_shape.values():
        results = detector.predict(*prepare_views(detector, [views[position] for position in positions]), rescale=True)
        found.update(
            {position: result.pred_instances.cpu() for position, result in zip(positions, results, strict=True)}
        )
    return [found[position] for position in range(len(views))]
