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

FIRST_CANDIDATES = 10  # for each box that is wanted


def nms_by_class(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """The positions to keep, best first."""
    # torchvision parts the classes by shifting them, which assumes that no coordinate is negative.
    return batched_nms(boxes - boxes.min() if len(boxes) else boxes, scores, labels, iou_threshold)


def best_after_nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float, limit: int) -> Tensor:
    """The first ``limit`` of ``nms_by_class``. A box never removes a better one, so the worst need seldom be tried."""
    tried = max(1, FIRST_CANDIDATES * limit)
    while tried < len(scores):
        best = scores.argsort(descending=True, stable=True)[:tried]
        kept = best[nms_by_class(boxes[best], scores[best], labels[best], iou_threshold)]
        if len(kept) >= limit:
            return kept[:limit]
        tried *= 4
    return nms_by_class(boxes, scores, labels, iou_threshold)[:limit]


class PostProcessor:
    """Built from the detector's ``test_cfg``, whose keys are MMDetection's.

    Keeps each level's ``nms_pre`` best (anchor, class) pairs above ``score_thr``, runs NMS within each class, and
    returns the ``max_per_img`` best, best first.

    The detections are on the CPU. From the threshold on, every size depends on values, and the host would wait for a
    GPU at each. So the pairs of all images leave it in one copy.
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

        pairs = torch.cat(best_pairs, 1)[..., None]
        best_boxes = boxes.gather(1, (pairs // num_classes).expand(-1, -1, 4))
        columns = best_boxes, torch.cat(best_logits, 1).sigmoid()[..., None], pairs % num_classes
        detections = []
        for image, rows in enumerate(torch.cat([column.float() for column in columns], 2).cpu()):
            rows = rows[rows[:, 4] > self.score_thr]
            found, scores, labels = rows[:, :4], rows[:, 4], rows[:, 5].long()
            kept = best_after_nms(found, scores, labels, self.iou_threshold, self.max_per_img)
            instances = InstanceData(bboxes=found[kept], scores=scores[kept], labels=labels[kept])
            detections.append(instances if originals is None else self._to_original(instances, originals[image]))
        return detections

    def _to_original(self, instances: InstanceData, sample: DetDataSample) -> InstanceData:
        scale = instances.bboxes.new_tensor(sample.scale_factor).repeat(2)
        instances.bboxes = clip_boxes(instances.bboxes / scale, sample.ori_shape[:2])
        return instances[(instances.bboxes[:, 2:] - instances.bboxes[:, :2] > self.min_bbox_size).all(1)]
