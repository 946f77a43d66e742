"""From the teacher's accepted boxes to the student's targets. Until ``set_targets``, they are on the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from mmconsistent.detection.boxes import transfer_boxes
from mmconsistent.detection.detectors.base import Batch
from mmconsistent.engine.transfers import upload

SPARSE_BATCH_FACTOR = 0.01
SAME_OBJECT_IOU = 0.3


class PseudoLabels(NamedTuple):
    boxes: InstanceData  # trained as objects
    doubtful: InstanceData | None = None  # trained neither as objects nor as background


def doubtful_boxes(detections: InstanceData, accepted: InstanceData, floors: Tensor) -> InstanceData:
    """The detections above their class's floor, (C,), that are not of an accepted object.

    Many are real objects, and a student that learns them as background goes on to miss them.
    """
    is_accepted = (box_iou(detections.bboxes, accepted.bboxes) >= SAME_OBJECT_IOU).any(1)
    return detections[(detections.scores > floors[detections.labels]) & ~is_accepted]


def transfer_pseudo_boxes(found: InstanceData, weak: DetDataSample, strong: DetDataSample) -> InstanceData:
    """Move boxes from the weak view to the strong one in a single mapping, and drop those that leave it."""
    matrix = torch.tensor(strong.homography_matrix @ np.linalg.inv(weak.homography_matrix.astype(np.float64)))
    boxes, kept = transfer_boxes(found.bboxes, matrix, strong.img_shape, strong.get("min_visible", 0.0))
    return InstanceData(bboxes=boxes[kept], labels=found.labels[kept])


def set_targets(labels: Sequence[PseudoLabels], weak: Sequence[Batch], strong: Sequence[Batch]) -> None:
    """Give the strong views, if those are loaded, the pseudo boxes of their weak views."""
    sources = [sample for _, samples in weak for sample in samples]
    targets = [(sample, images.device) for images, samples in strong for sample in samples]
    for found, source, (target, device) in zip(labels, sources, targets, strict=False):
        target.set_metainfo({"has_pseudo_boxes": True})
        for field, boxes in (("gt_instances", found.boxes), ("ignored_instances", found.doubtful)):
            if boxes is not None:
                moved = transfer_pseudo_boxes(boxes, source, target)
                setattr(target, field, InstanceData(**{key: upload(value, device) for key, value in moved.items()}))


def sparse_batch_factor(samples: Sequence[DetDataSample]) -> float:
    """β: a micro-batch in which fewer than half the images have a pseudo box hardly counts."""
    with_boxes = sum(len(sample.gt_instances) > 0 for sample in samples)
    return SPARSE_BATCH_FACTOR if 2 * with_boxes < len(samples) else 1.0
