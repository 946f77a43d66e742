"""Several detectors' boxes as one set."""

from collections.abc import Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from mmconsistent.detection.detectors.postprocess import nms_by_class


def fuse_boxes(members: Sequence[InstanceData], voters: Tensor, iou_threshold: float) -> InstanceData:
    """Merge the members' detections of one image, best first.

    Boxes of one class that overlap by more than ``iou_threshold`` are one object, for which each member's best box
    counts. Its box is their mean, weighted by score. Its score is their sum over ``voters``, (C,), the number of
    members that know the class: so a member that missed the object votes 0.
    """
    boxes, scores, labels = (torch.cat([found.get(key) for found in members]) for key in ("bboxes", "scores", "labels"))
    leaders = nms_by_class(boxes, scores, labels, iou_threshold)
    if len(leaders) == 0:
        return InstanceData(bboxes=boxes, scores=scores, labels=labels)
    alike = (box_iou(boxes[leaders], boxes) > iou_threshold) & (labels[leaders, None] == labels)  # (objects, boxes)
    alike[torch.arange(len(leaders)), leaders] = True  # a box without area does not overlap itself
    votes = scores * (alike & (alike.cumsum(0) == 1))  # a box joins only the best object that it overlaps
    total, weighted = scores.new_zeros(len(leaders)), boxes.new_zeros(len(leaders), 4)
    for found, own_votes in zip(members, votes.split([len(found) for found in members], 1), strict=True):
        if len(found):
            best, which = own_votes.max(1)
            total, weighted = total + best, weighted + best[:, None] * found.bboxes[which]
    fused = InstanceData(
        bboxes=weighted / total[:, None].clamp(min=1e-12),
        scores=total / voters[labels[leaders]],
        labels=labels[leaders],
    )
    return fused[fused.scores.argsort(descending=True, stable=True)]
