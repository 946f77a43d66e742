"""MMDetection's way from features to boxes, for a whole batch and in operations that ONNX has.

Its own code loops over images and branches on their contents, which tracing would freeze. Here tensors keep their
sizes, and what is dropped gets a score of 0. A head that predicts in a way of its own is refused.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from mmcv.ops import MultiScaleDeformableAttention, RoIAlign
from mmdet import models
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import roi_align

from mmconsistent.detection.detectors.dense_head import flatten_levels
from mmconsistent.detection.detectors.graph import Candidates, DetectorGraph, matched_rows, suppress
from mmconsistent.errors import UserError

if TYPE_CHECKING:
    from mmconsistent.detection.detectors.base import Detector

SAME_SCORE = 1e-6  # of such boxes, which are common on an even background, NMS may keep any
_HEAD_STEPS = ("predict", "predict_by_feat", "_predict_by_feat_single", "_bbox_post_process")
_ROI_STEPS = ("predict", "predict_bbox", "_bbox_forward", "_refine_roi")

Size = Sequence[int]  # height and width before padding


class Raw(NamedTuple):
    """N anchors, proposals or queries."""

    boxes: Tensor  # (B, N, 1, 4), or (B, N, C, 4) with a box for each class
    scores: Tensor  # (B, N, C)
    passing: Tensor  # (B, N, C) whether it goes on to NMS

    def candidates(self) -> Candidates:
        best = self.scores.argmax(2).clamp(max=self.boxes.shape[2] - 1)
        boxes = self.boxes.gather(2, best[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
        scores = self.scores.clamp(1e-6, 1 - 1e-6)
        return Candidates(boxes, (scores / (1 - scores)).log(), [boxes.shape[1]])


class StockGraph(DetectorGraph):
    sees_only_padded_images = False  # it cuts boxes to the image before NMS

    def __init__(self, detector: "Detector") -> None:
        super().__init__(detector)
        self.route = _find_route(detector)

    @property
    def lowest_score(self) -> float:
        return self.settings.score_thr

    def raw(self, images: Tensor, size: Size) -> Raw:
        return self.route(self.network, images, size, self.settings.score_thr)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        size, limit = images.shape[2:], self.settings.max_per_img
        raw = self.raw(self._prepared(images), size)
        scores, classes = raw.scores * raw.passing, raw.scores.shape[2]
        boxes = raw.boxes.expand(-1, -1, classes, -1)
        if self.route is not _queries:
            by_class = boxes.transpose(1, 2), scores.transpose(1, 2)
            scores = _suppress_groups(*by_class, limit, self.settings.iou_threshold).transpose(1, 2)
        scores, boxes, pairs = _best(scores.flatten(1), boxes.flatten(1, 2), limit)
        boxes = _clip(boxes, size)
        scores, boxes, order = _best(scores * _larger_than(boxes, 0), boxes, limit)
        used = scores > 0
        return boxes * used[..., None], scores, pairs.gather(1, order) % classes * used, *raw.candidates()[:2]

    def comparable(
        self, images: Tensor, actual: Sequence[np.ndarray], expected: Sequence[Tensor]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The anchors' outputs against PyTorch's, and the final boxes against MMDetection's own."""
        boxes, scores, labels, anchor_boxes, anchor_logits = actual
        prepared, side = self._prepared(images), max(images.shape[2:])
        shapes = {"img_shape": tuple(images.shape[2:]), "pad_shape": tuple(prepared.shape[2:])}
        detections = self.detector.find_boxes((prepared, [DetDataSample(metainfo=shapes) for _ in images]))
        pairs: list[tuple[np.ndarray, np.ndarray]] = []
        for image, found in enumerate(detections):
            own = anchor_boxes[image] / side, anchor_logits[image]
            wanted = expected[3][image].numpy() / side, expected[4][image].numpy()
            pairs += zip(own, wanted, strict=True) if self.route is _anchors else matched_rows(own, wanted)
            found.bboxes = _clip(found.bboxes, images.shape[2:])
            rivals = ((found.scores[:, None] - found.scores).abs() < SAME_SCORE).sum(1) - 1
            found = found[_larger_than(found.bboxes, 0) & (rivals == 0)].numpy()
            own_rows = boxes[image] / side, scores[image, :, None], labels[image, :, None]
            pairs += matched_rows(own_rows, (found.bboxes / side, found.scores[:, None], found.labels[:, None]))
        return pairs

    def _prepared(self, images: Tensor) -> Tensor:
        form = self.detector.input_format
        return form.pad(form.normalise(images), form.padded_size(*images.shape[2:]))


def _find_route(detector: "Detector") -> Callable[[Any, Tensor, Size, float], Raw]:
    network: Any = detector.network

    def require(part: Any, steps: Sequence[str], *usual: type) -> None:
        for step in steps:
            if getattr(type(part), step, None) not in [getattr(kind, step, None) for kind in usual]:
                raise _refusal(f"{type(part).__name__} predicts in a way of its own")

    for layer in network.modules():
        is_op = any(kind.__module__.startswith("mmcv.ops") for kind in type(layer).__mro__)
        if is_op and not isinstance(layer, RoIAlign | MultiScaleDeformableAttention):
            raise _refusal(f"ONNX has no {type(layer).__name__}")
        nms = (getattr(layer, "test_cfg", None) or {}).get("nms") or {}
        if nms.get("type", "nms") != "nms" or nms.keys() - {"type", "iou_threshold"}:
            raise _refusal(f"ONNX has plain NMS only, not {dict(nms)}")
    require(network, ["predict"], models.SingleStageDetector, models.TwoStageDetector, models.DetectionTransformer)
    if isinstance(network, models.DetectionTransformer):
        require(network.bbox_head, _HEAD_STEPS[1:3], models.DETRHead, models.DeformableDETRHead)
        if detector.input_format.size_divisor != 1:
            raise _refusal("a DETR whose pad_size_divisor is not 1 needs masks")
        return _queries
    if isinstance(network, models.SingleStageDetector):
        require(network.bbox_head, _HEAD_STEPS, BaseDenseHead)
        return _anchors
    require(network.rpn_head, _HEAD_STEPS, models.RPNHead)
    require(network.roi_head, _ROI_STEPS, models.StandardRoIHead, models.CascadeRoIHead)
    for extractor, head in _stages(network.roi_head):
        require(extractor, ["forward"], models.SingleRoIExtractor)
        require(head, [*_HEAD_STEPS, "regress_by_class"], models.BBoxHead)
    return _proposals


def _refusal(reason: str) -> UserError:
    return UserError(f"This detector does not export to ONNX: {reason}. Use --format detector, and MMDeploy on that.")


def _anchors(network: Any, images: Tensor, size: Size, min_score: float) -> Raw:
    """The limits apply to the class scores, before any centerness is multiplied in."""
    head = network.bbox_head
    class_maps, box_maps, *factor_maps = head(network.extract_feat(images))
    scores = [_class_scores(head, level) for level in class_maps]
    best = torch.cat([_among_best(level, head.test_cfg.get("nms_pre", -1)) for level in scores], 1)
    all_scores, boxes = torch.cat(scores, 1), torch.cat(_level_boxes(head, box_maps, size), 1)
    passing = best & (all_scores > min_score) & _larger_than(boxes, head.test_cfg.get("min_bbox_size", -1))[..., None]
    factors = flatten_levels(factor_maps[0], 1).sigmoid() if factor_maps else 1
    return Raw(boxes[:, :, None], all_scores * factors, passing)


def _queries(network: Any, images: Tensor, size: Size, min_score: float) -> Raw:
    unpadded = DetDataSample(metainfo={"img_shape": (1, 1), "batch_input_shape": (1, 1)})
    logits, boxes = (layers[-1] for layers in network._forward(images, [unpadded]))
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    boxes = torch.cat([centres - halves, centres + halves], 2) * _corner(size, boxes)
    if network.bbox_head.loss_cls.use_sigmoid:
        return Raw(boxes[:, :, None], logits.sigmoid(), logits.sigmoid() > min_score)
    scores = logits.softmax(2)[..., :-1]
    return Raw(boxes[:, :, None], scores, (scores > min_score) & (scores == scores.amax(2, keepdim=True)))


def _proposals(network: Any, images: Tensor, size: Size, min_score: float) -> Raw:
    """A cascade refines each box for its best class, and averages its stages' logits."""
    features, roi_head = network.extract_feat(images), network.roi_head
    objectness, rois = _propose(network.rpn_head, features, size)
    count, logits = rois.shape[1], []
    image_of_roi = torch.arange(images.shape[0])[:, None].expand(-1, count).reshape(-1, 1).to(rois)
    rois = rois.flatten(0, 1)
    for extractor, head in _stages(roi_head):
        pooled = _pool(extractor, features, torch.cat([image_of_roi, rois], 1))
        stage_logits, deltas = head(roi_head.shared_head(pooled) if roi_head.with_shared_head else pooled)
        logits.append(stage_logits)
        per_roi = 1 if head.reg_class_agnostic else head.num_classes
        boxes = _decode(head, rois[:, None].expand(-1, per_roi, -1), deltas.reshape(-1, per_roi, 4), size)
        best = _roi_scores(head, stage_logits).argmax(1).clamp(max=per_roi - 1)
        rois = boxes.gather(1, best[:, None, None].expand(-1, 1, 4))[:, 0]
    scores = _roi_scores(head, torch.stack(logits).mean(0)).reshape(-1, count, head.num_classes)
    return Raw(boxes.reshape(-1, count, per_roi, 4), scores, (scores > min_score) & (objectness > 0)[..., None])


def _stages(roi_head: Any) -> list[tuple[Any, Any]]:
    parts = roi_head.bbox_roi_extractor, roi_head.bbox_head
    return list(zip(*parts, strict=True)) if isinstance(roi_head, models.CascadeRoIHead) else [parts]


def _propose(head: Any, features: Sequence[Tensor], size: Size) -> tuple[Tensor, Tensor]:
    """(B, P) scores and (B, P, 4) boxes, after NMS within each level."""
    (class_maps, box_maps), limits = head(features), head.test_cfg
    levels = [
        _best(_class_scores(head, maps)[..., 0], boxes, limits.nms_pre)[:2]
        for maps, boxes in zip(class_maps, _level_boxes(head, box_maps, size), strict=True)
    ]
    scores, boxes = (torch.stack(parts, 1) for parts in zip(*levels, strict=True))
    scores = scores * _larger_than(boxes, limits.get("min_bbox_size", -1))
    scores = _suppress_groups(boxes, scores, limits.max_per_img, limits.nms.iou_threshold)
    return _best(scores.flatten(1), boxes.flatten(1, 2), limits.max_per_img)[:2]


def _pool(extractor: Any, features: Sequence[Tensor], rois: Tensor) -> Tensor:
    """Each of (R, 5) rois from the level that suits its size."""
    levels, pooled, positions = extractor.map_roi_levels(rois, extractor.num_inputs), [], []
    for level, (layer, maps) in enumerate(zip(extractor.roi_layers, features, strict=False)):
        positions.append((levels == level).nonzero()[:, 0])
        sampling = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        pooled.append(roi_align(maps, rois[positions[-1]], *sampling))
    return torch.cat(pooled)[torch.cat(positions).argsort()]


def _class_scores(head: Any, maps: Tensor) -> Tensor:
    """One level's (B, n, C)."""
    logits = flatten_levels([maps], head.cls_out_channels)
    if getattr(head.loss_cls, "custom_cls_channels", False):
        return head.loss_cls.get_activation(logits.flatten(0, 1)).reshape(logits.shape[0], logits.shape[1], -1)
    return logits.sigmoid() if head.use_sigmoid_cls else logits.softmax(2)[..., :-1]


def _roi_scores(head: Any, logits: Tensor) -> Tensor:
    return (head.loss_cls.get_activation(logits) if head.custom_cls_channels else logits.softmax(1))[:, :-1]


def _level_boxes(head: Any, box_maps: Sequence[Tensor], size: Size) -> list[Tensor]:
    priors = head.prior_generator.grid_priors([maps.shape[2:] for maps in box_maps], device=box_maps[0].device)
    return [
        _decode(head, own[None].expand(maps.shape[0], -1, -1), flatten_levels([maps], 4), size)
        for own, maps in zip(priors, box_maps, strict=True)
    ]


def _decode(head: Any, priors: Tensor, deltas: Tensor, size: Size) -> Tensor:
    boxes = head.bbox_coder.decode(priors.flatten(0, 1), deltas.flatten(0, 1)).reshape(deltas.shape)
    return _clip(boxes, size) if getattr(head.bbox_coder, "clip_border", True) else boxes


def _suppress_groups(boxes: Tensor, scores: Tensor, limit: int, iou: float) -> Tensor:
    """NMS within each group of boxes (B, G, N, 4) with scores (B, G, N)."""
    return suppress(boxes.flatten(0, 1), scores.flatten(0, 1)[:, None], limit, iou).reshape(scores.shape)


def _best(scores: Tensor, boxes: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Exactly ``count`` of (B, N) scores with their boxes and positions, best first, filled up with scores of 0."""
    best, positions = pad(scores, (0, count)).topk(count)
    positions = positions * (best > 0)
    return best, boxes.gather(1, positions[..., None].expand(-1, -1, 4)), positions


def _among_best(scores: Tensor, count: int) -> Tensor:
    lowest = pad(scores.flatten(1), (0, count)).topk(count).values[:, -1, None, None] if count > 0 else 0
    return scores >= lowest


def _larger_than(boxes: Tensor, side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] > side) & (boxes[..., 3] - boxes[..., 1] > side)


def _clip(boxes: Tensor, size: Size) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), _corner(size, boxes))


def _corner(size: Size, like: Tensor) -> Tensor:
    """Width, height, width, height. Multiplying keeps a traced size a variable."""
    is_x = torch.tensor([1.0, 0.0, 1.0, 0.0], device=like.device)
    return is_x * size[1] + (1 - is_x) * size[0]
