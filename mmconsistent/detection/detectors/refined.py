"""The detector for few labels: a dense head finds the objects, and a ``BoxRefiner`` places and scores their boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.models import SingleStageDetector
from mmdet.structures import DetDataSample
from torch import Tensor
from torch.nn.functional import pad

from mmconsistent.detection.detectors.base import Batch, ClassRows, Weights
from mmconsistent.detection.detectors.dense import DenseDetector
from mmconsistent.detection.detectors.dense_head import DenseHead
from mmconsistent.detection.detectors.graph import Candidates, DetectorGraph, QueryGraph, surviving_scores
from mmconsistent.detection.detectors.map_mosaic import map_mosaics
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.registry import MODELS, build
from mmconsistent.errors import UserError

REFINED_FROM = 0.15  # weaker boxes are many, and seldom objects


@MODELS.register_module()
class RefinedDetector(SingleStageDetector):
    """MMDetection's one-stage detector, with a second look at each box.

    Args:
        refiner: The settings of a ``BoxRefiner``. It learns from labelled boxes only, never from pseudo boxes.
        mosaic: Above 0, the head learns one scene from every four images: with this chance, a mosaic of them.
    """

    def __init__(
        self,
        backbone: Mapping[str, Any],
        neck: Any,
        bbox_head: Mapping[str, Any],
        refiner: Mapping[str, Any],
        mosaic: float = 0.0,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone, neck, bbox_head, train_cfg, test_cfg, data_preprocessor)
        if not isinstance(self.bbox_head, DenseHead):
            raise UserError("A RefinedDetector takes one of mmconsistent's own heads, such as FAM3DHead.")
        if not hasattr(self.backbone, "channels"):
            raise UserError("A RefinedDetector takes a TimmBackbone or FrozenBackbones.")
        channels = self.backbone.channels
        vit_maps = len(channels) if self.backbone.is_plain else getattr(self.neck, "vit_maps", 0)
        self.mosaic, self.deepest = mosaic, slice(vit_maps) if vit_maps else slice(-1, None)  # the refiner's maps
        classes = self.bbox_head.num_classes
        self.refiner = build(MODELS, refiner, num_classes=classes, map_channels=channels[self.deepest])

    def loss_sums(self, images: Tensor, samples: Sequence[DetDataSample]) -> LossSums:
        maps = self.backbone(images)
        scenes, mixed = map_mosaics(maps, samples, self.mosaic) if self.mosaic else (maps, samples)
        terms, normaliser = self.bbox_head.loss_sums(self.bbox_head(self.neck(scenes)), mixed)
        refining = dict.fromkeys(self.refiner.LOSSES, torch.zeros_like(normaliser))
        if not samples[0].get("has_pseudo_boxes"):
            refining = self.refiner.losses(images, maps[self.deepest], [sample.gt_instances for sample in samples])
        return LossSums(terms | {name: normaliser * loss for name, loss in refining.items()}, normaliser)

    def candidates(self, images: Tensor) -> Candidates:
        """The cells that pass NMS, best first, with their refined boxes. Boxes may now overlap, so NMS runs again.

        A refined box's score is the geometric mean of the head's and the refiner's.
        """
        maps = self.backbone(images)
        logits, boxes, _, level_sizes = self.bbox_head(self.neck(maps))
        limits = self.bbox_head.post_processor
        best_class = surviving_scores(Candidates(boxes, logits, level_sizes), limits).amax(1)  # (B, N)
        scores, cells = pad(best_class, (0, limits.max_per_img)).topk(limits.max_per_img)
        cells, unused = (cells * (scores > 0))[..., None], (scores <= 0)[..., None]
        boxes = boxes.gather(1, cells.expand(-1, -1, 4))
        logits = logits.gather(1, cells.expand(-1, -1, logits.shape[2])).masked_fill(unused, -1e4)
        # Each image's best box always takes part, so that no runtime meets an empty batch.
        chosen = (scores >= scores[:, :1].clamp(max=REFINED_FROM)).nonzero().unbind(1)
        boxes, second = self.refiner(images, maps[self.deepest], boxes, chosen)
        agreed = (logits[chosen].sigmoid() * second.sigmoid()).sqrt().logit(1e-6)
        return Candidates(boxes, logits.index_put(chosen, agreed), [limits.max_per_img])

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        return self.loss_sums(batch_inputs, batch_data_samples).normalised()

    def predict(self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True) -> Any:
        boxes, logits, level_sizes = self.candidates(batch_inputs)
        found = self.bbox_head.post_processor(logits, boxes, level_sizes, batch_data_samples if rescale else None)
        return self.add_pred_to_datasample(batch_data_samples, [instances.to(boxes.device) for instances in found])


class RefiningDetector(DenseDetector):
    """A ``RefinedDetector`` behind the ``Detector`` interface."""

    @classmethod
    def builds(cls, settings: Mapping[str, Any]) -> bool:
        return settings.get("type") == RefinedDetector.__name__

    def class_tensors(self) -> Mapping[str, ClassRows]:
        return {**super().class_tensors(), "refiner.cls_out.weight": ClassRows(), "refiner.cls_out.bias": ClassRows()}

    def take_weights(self, earlier: Weights) -> None:
        self.network.refiner.is_init = True  # its pretrained weights would only be replaced
        super().take_weights(earlier)

    def loss_sums(self, batch: Batch) -> LossSums:
        return self.network.loss_sums(*batch)

    def candidates(self, images: Tensor) -> Candidates:
        return self.network.candidates(images)

    def graph(self) -> DetectorGraph:
        return QueryGraph(self)
