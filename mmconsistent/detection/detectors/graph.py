"""The detector from pixels to final boxes, in operations that ONNX has."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchvision.ops import nms

from mmconsistent.detection.boxes import clip_boxes
from mmconsistent.detection.detectors.postprocess import PostProcessor

if TYPE_CHECKING:
    from mmconsistent.detection.detectors.base import Detector

AGREEING_SHARE = 0.75


class Candidates(NamedTuple):
    """A detector's N anchors, proposals or queries, before NMS."""

    boxes: Tensor  # (B, N, 4) in pixels
    logits: Tensor  # (B, N, C), whose sigmoids are the scores
    level_sizes: list[int]  # they sum to N; ``nms_pre`` applies to each level


def matched_rows(own: Sequence[np.ndarray], wanted: Sequence[np.ndarray]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Two tables in blocks of (N, any) columns, as pairs of blocks with each wanted row beside its nearest own one.

    Where a network picks its best queries, rounding reorders them and may change the last, so a few need not agree.
    """
    own_table, wanted_table = (torch.tensor(np.hstack(blocks)).double() for blocks in (own, wanted))
    distances, nearest = torch.cdist(wanted_table, own_table).min(1)
    rows = distances.argsort()[: math.ceil(AGREEING_SHARE * len(distances))]
    return [(one[nearest[rows].numpy()], other[rows.numpy()]) for one, other in zip(own, wanted, strict=True)]


class DetectorGraph(nn.Module):
    """Gives each image's best boxes, with a score of 0 in unused rows, and then every anchor's box and logits."""

    OUTPUT_AXES: ClassVar = {
        "boxes": {0: "batch"},
        "scores": {0: "batch"},
        "labels": {0: "batch"},
        "anchor_boxes": {0: "batch", 1: "anchors"},
        "anchor_logits": {0: "batch", 1: "anchors"},
    }

    sees_only_padded_images = True  # so a caller may pad them itself

    def __init__(self, detector: "Detector") -> None:
        super().__init__()
        self.detector, self.network, self.settings = detector, detector.network, detector.post_processor

    @property
    def lowest_score(self) -> float:
        """It keeps weaker boxes than the detector does, so that any threshold can be chosen later."""
        return 0.0

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs, settings = self._candidates(images), self.settings
        survivors = surviving_scores(outputs, settings)
        best_scores, pairs = pad(survivors.flatten(1), (0, settings.max_per_img)).topk(settings.max_per_img)
        pairs = pairs * (best_scores > 0)
        anchors, labels = pairs % survivors.shape[2], pairs // survivors.shape[2]
        x1, y1, x2, y2 = outputs.boxes.gather(1, anchors[..., None].expand(-1, -1, 4)).clamp(min=0).unbind(2)
        height, width = images.shape[2:]
        boxes = torch.stack([x1.clamp(max=width), y1.clamp(max=height), x2.clamp(max=width), y2.clamp(max=height)], 2)
        return boxes * (best_scores > 0)[..., None], best_scores, labels, outputs.boxes, outputs.logits

    def comparable(
        self, images: Tensor, actual: Sequence[np.ndarray], expected: Sequence[Tensor]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """The anchors' outputs against PyTorch's, and the final boxes against ``predict``'s own post-processing.

        The second starts from ONNX Runtime's anchors, since rounding may tip NMS one way or the other.
        """
        boxes, scores, labels, anchor_boxes, anchor_logits = actual
        pairs = [(anchor_boxes, expected[3].numpy()), (anchor_logits, expected[4].numpy())]
        level_sizes = self._candidates(images[:1]).level_sizes
        for image, found in enumerate(
            self.settings(torch.tensor(anchor_logits), torch.tensor(anchor_boxes), level_sizes)
        ):
            used = scores[image] > self.settings.score_thr
            wanted_boxes = clip_boxes(found.bboxes, (images.shape[2], images.shape[3])).numpy()
            for own, wanted in ((boxes, wanted_boxes), (scores, found.scores.numpy()), (labels, found.labels.numpy())):
                pairs.append((np.sort(own[image][used], 0), np.sort(wanted, 0)))  # near-ties may swap places
        return pairs

    def _candidates(self, images: Tensor) -> Candidates:
        form = self.detector.input_format
        return self.detector.candidates(form.pad(form.normalise(images), form.padded_size(*images.shape[2:])))


class QueryGraph(DetectorGraph):
    """For a detector that picks its candidates by their scores."""

    def comparable(
        self, images: Tensor, actual: Sequence[np.ndarray], expected: Sequence[Tensor]
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """As for anchors, but queries may come in any order."""
        pairs, side = super().comparable(images, actual, expected)[2:], max(images.shape[2:])
        own, wanted = (
            zip(np.asarray(outputs[3]) / side, torch.as_tensor(outputs[4]).sigmoid().numpy(), strict=True)
            for outputs in (actual, expected)
        )
        return pairs + [pair for queries in zip(own, wanted, strict=True) for pair in matched_rows(*queries)]


def surviving_scores(candidates: Candidates, settings: PostProcessor) -> Tensor:
    """The (B, C, N) scores, with 0 for all but those that are among their level's best and pass NMS."""
    per_level = candidates.logits.split(candidates.level_sizes, 1)
    scores = torch.cat([_only_best(logits, settings.nms_pre) for logits in per_level], 1).transpose(1, 2)
    return suppress(candidates.boxes, scores, settings.max_per_img, settings.iou_threshold)


def _only_best(logits: Tensor, count: int) -> Tensor:
    lowest_kept = pad(logits.flatten(1), (0, count), value=-1e4).topk(count).values[:, -1]
    return logits.sigmoid() * (logits >= lowest_kept[:, None, None])


def suppress(boxes: Tensor, scores: Tensor, limit: int, iou: float) -> Tensor:
    """The (B, C, N) scores of boxes (B, N, 4), with 0 for all but the ``limit`` best that NMS keeps in each class."""
    chosen = _NMS.apply(boxes, scores, limit, iou, 0.0)
    image, label, anchor = chosen[:, 0], chosen[:, 1], chosen[:, 2]
    return torch.zeros_like(scores).index_put((image, label, anchor), scores[image, label, anchor])


class _NMS(torch.autograd.Function):
    """ONNX's NonMaxSuppression: boxes (B, N, 4) and scores (B, C, N) give rows of (image, class, anchor)."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, limit: int, iou: float, score: float) -> Tensor:
        rows = [boxes.new_zeros((0, 3), dtype=torch.long)]
        for image, label in (scores > score).any(2).nonzero().tolist():
            passing = (scores[image, label] > score).nonzero()[:, 0]
            kept = passing[nms(boxes[image, passing], scores[image, label, passing], iou)[:limit]]
            rows.append(torch.stack([torch.full_like(kept, image), torch.full_like(kept, label), kept], 1))
        return torch.cat(rows)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, limit: int, iou: float, score: float) -> Any:
        constants = (graph.op("Constant", value_t=torch.tensor([value])) for value in (limit, float(iou), float(score)))
        return graph.op("NonMaxSuppression", boxes, scores, *constants)
