"""What a student learns from strong views that have their pseudo boxes."""

from collections.abc import Iterator

import torch
from mmdet.structures import DetDataSample
from torch import Tensor

from mmconsistent.detection.detectors.base import Batch
from mmconsistent.detection.teaching.mixing import pseudo_mixup, pseudo_mosaic


def lessons(strong: list[Batch], mixup: bool, mosaic_weight: float) -> Iterator[tuple[list[Batch], float]]:
    """Each lesson has its share of the unlabelled weight, and its own normaliser."""
    yield [pseudo_mixup(batch) for batch in strong] if mixup else strong, 1.0
    if mosaic_weight > 0:
        yield [pseudo_mosaic(batch) for batch in strong], mosaic_weight


def paint_out_ignored(batch: Batch, value: float) -> Batch:
    """For a detector whose loss cannot leave a region out: fill the ignored boxes, but for the targets' pixels."""
    images, samples = batch
    hidden = [_covered(images, s, "ignored_instances") & ~_covered(images, s, "gt_instances") for s in samples]
    for sample in samples:
        del sample.ignored_instances
    return images.masked_fill(torch.stack(hidden)[:, None], value), samples


def _covered(images: Tensor, sample: DetDataSample, field: str) -> Tensor:
    """(H, W) whether a pixel's centre lies in any of the boxes."""
    x1, y1, x2, y2 = getattr(sample, field).bboxes[..., None].unbind(1)
    y, x = (torch.arange(side, device=images.device) + 0.5 for side in images.shape[2:])
    return ((y > y1) & (y < y2)).T.float() @ ((x > x1) & (x < x2)).float() > 0
