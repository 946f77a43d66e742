"""From every anchor's prediction to an image's detections."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import batched_nms

from mmconsistent.detection.boxes import clip_boxes
from mmconsistent.errors import UserError


def nms_by_class(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """The positions to keep, best first."""
    # torchvision parts the classes by shifting them, which assumes that no coordinate is negative.
    return batched_nms(boxes - boxes.min() if len(boxes) else boxes, scores, labels, iou_threshold)


class PostProcessor:
    """Built from the detector's ``test_cfg``, whose keys are MMDetection's.

    Keeps each level's ``nms_pre`` best (anchor, class) pairs above ``score_thr``, runs NMS within each class, and
    returns the ``max_per_img`` best, best first.
    """

    def __init__(
        self,
        nms_pre: int = 1000,
        score_thr: float = 0.05,
        min_bbox_size: float = 0,
        nms: Mapping[str, Any] | None = None,
        max_per_img: int = 100,
    ) -> None:
        nms = {"type": "nms", "iou_threshold": 0.6, **(nms or {})}
        if nms["type"] != "nms" or len(nms) > 2:
            raise UserError(f"test_cfg.nms takes only type='nms' and iou_threshold; got {nms}.")
        self.nms_pre, self.score_thr, self.min_bbox_size = nms_pre, score_thr, min_bbox_size
        self.iou_threshold, self.max_per_img = nms["iou_threshold"], max_per_img

    def __call__(
        self,
        logits: Tensor,
        boxes: Tensor,
        level_sizes: Sequence[int],
        originals: Sequence[DetDataSample] | None = None,
    ) -> list[InstanceData]:
        """With ``originals``, boxes are scaled to those images and cut to them; without, they stay as they are."""
        num_classes = logits.shape[2]
        best_logits, best_pairs, first_pair = [], [], 0
        for level in logits.flatten(1).split([size * num_classes for size in level_sizes], 1):
            best = level.topk(min(self.nms_pre, level.shape[1]), sorted=False)
            best_logits.append(best.values)
            best_pairs.append(best.indices + first_pair)
            first_pair += level.shape[1]

        detections = []
        all_scores, all_pairs = torch.cat(best_logits, 1).sigmoid(), torch.cat(best_pairs, 1)
        for image, (scores, pairs) in enumerate(zip(all_scores, all_pairs, strict=True)):
            passing = (scores > self.score_thr).nonzero()[:, 0]
            scores, pairs = scores[passing], pairs[passing]
            found, labels = boxes[image, pairs // num_classes], pairs % num_classes
            kept = nms_by_class(found, scores, labels, self.iou_threshold)[: self.max_per_img]
            instances = InstanceData(bboxes=found[kept], scores=scores[kept], labels=labels[kept])
            detections.append(instances if originals is None else self._to_original(instances, originals[image]))
        return detections

    def _to_original(self, instances: InstanceData, sample: DetDataSample) -> InstanceData:
        scale = instances.bboxes.new_tensor(sample.scale_factor).repeat(2)
        instances.bboxes = clip_boxes(instances.bboxes / scale, sample.ori_shape[:2])
        return instances[(instances.bboxes[:, 2:] - instances.bboxes[:, :2] > self.min_bbox_size).all(1)]
