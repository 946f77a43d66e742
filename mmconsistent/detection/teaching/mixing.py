"""Pseudo mixup and pseudo mosaic (Chen et al., "Mixed Pseudo Labels", 2023), on strong views that have their boxes.

Both draw on one micro-batch alone. A cache of earlier views, as in the paper, would be state to save and resume.
"""

from collections.abc import Sequence

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.functional import avg_pool2d

from mmconsistent.detection.detectors.base import Batch
from mmconsistent.engine.transfers import upload

# x' = a·x + b and y' = c·y + d, as (a, b, c, d)
Placement = tuple[float, float, float, float]


def pseudo_mixup(batch: Batch) -> Batch:
    """Blend each image, half and half, with the next one. The boxes of both count in full.

    An object that the teacher missed is then trained as background at half its contrast. A lone image stays as it is.
    """
    images, samples = batch
    if len(samples) == 1:
        return batch
    unmoved = (1, 0, 1, 0)
    partners = [*samples[1:], samples[0]]
    mixed = [
        _joined([own, partner], [unmoved, unmoved], images) for own, partner in zip(samples, partners, strict=True)
    ]
    return torch.lerp(images, images.roll(-1, 0), 0.5), mixed


def pseudo_mosaic(batch: Batch) -> Batch:
    """Join each four images, at half their size, into one. Sure large boxes become the small ones a teacher misses."""
    images, samples = batch
    tiles = avg_pool2d(images, 2)
    height, width = tiles.shape[2:]
    corners = [(left, top) for top in (0, height) for left in (0, width)]
    mosaics, joined = torch.zeros_like(images[::4]), []
    for mosaic, first in zip(mosaics, range(0, len(samples), 4), strict=True):
        group = samples[first : first + 4]
        for tile, (left, top) in zip(tiles[first : first + 4], corners, strict=False):
            mosaic[:, top : top + height, left : left + width] = tile
        joined.append(_joined(group, [(0.5, left, 0.5, top) for left, top in corners[: len(group)]], images))
    return mosaics, joined


def _joined(samples: Sequence[DetDataSample], placements: Sequence[Placement], images: Tensor) -> DetDataSample:
    shape = tuple(images.shape[2:])
    shapes = dict.fromkeys(("img_shape", "pad_shape", "batch_input_shape"), shape)
    joined = DetDataSample(metainfo={**shapes, "has_pseudo_boxes": True})
    for field in ("gt_instances", "ignored_instances"):
        if field in samples[0]:
            parts = [getattr(sample, field) for sample in samples]
            boxes = [_placed(part.bboxes, placement) for part, placement in zip(parts, placements, strict=True)]
            labels = torch.cat([part.labels for part in parts])
            setattr(joined, field, InstanceData(bboxes=torch.cat(boxes), labels=labels))
    return joined


def _placed(boxes: Tensor, placement: Placement) -> Tensor:
    a, b, c, d = placement
    scales, shifts = upload(torch.tensor([[a, c, a, c], [b, d, b, d]], dtype=boxes.dtype), boxes.device)
    return boxes * scales + shifts
