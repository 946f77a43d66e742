"""Our own detectors: MMDetection's one-stage frame around a ``DenseHead``."""

from collections.abc import Mapping
from typing import Any

from mmengine.structures import InstanceData
from torch import Tensor, nn

from mmconsistent.data.class_matching import respelled
from mmconsistent.detection.detectors.base import Batch, ClassRows, ForeignModel, Weights
from mmconsistent.detection.detectors.dense_head import DenseHead, DenseOutputs
from mmconsistent.detection.detectors.graph import Candidates, DetectorGraph
from mmconsistent.detection.detectors.mmdetection.detector import CANDIDATES_PER_BOX, MMDetectionDetector
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.detectors.released import open_released
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.meaning import check_same_meaning
from mmconsistent.engine.registry import MODELS, find_registered, is_registered


class DenseDetector(MMDetectionDetector):
    heeds_ignored = True

    @classmethod
    def builds(cls, settings: Mapping[str, Any]) -> bool:
        head = settings.get("bbox_head")
        name = head.get("type") if isinstance(head, Mapping) else None
        return is_registered(MODELS, name) and issubclass(find_registered(MODELS, name), DenseHead)

    @classmethod
    def open(cls, name: str) -> ForeignModel | None:
        return open_released(name)

    def read_weights(self, name: str) -> Weights | None:
        if (released := open_released(name)) is None:
            return super().read_weights(name)
        check_same_meaning({"detector": released.settings}, {"detector": self.config})
        return released.weights._replace(classes=respelled(released.weights.classes, self.classes))

    @property
    def syncs_in_loss(self) -> bool:  # type: ignore[override]
        return any(isinstance(layer, nn.SyncBatchNorm) for layer in self.network.modules())

    @property
    def post_processor(self) -> PostProcessor:
        return self.network.bbox_head.post_processor

    @property
    def min_box_side(self) -> float:  # type: ignore[override]
        return self.post_processor.min_bbox_size

    def class_tensors(self) -> Mapping[str, ClassRows]:
        return {"bbox_head.cls_out.weight": ClassRows(), "bbox_head.cls_out.bias": ClassRows()}

    def set_limits(self, min_score: float, max_boxes: int) -> None:
        limits: dict[str, Any] = {"score_thr": min_score, "max_per_img": max_boxes}
        if max_boxes > self.post_processor.max_per_img:
            limits["nms_pre"] = max(self.post_processor.nms_pre, CANDIDATES_PER_BOX * max_boxes)
        vars(self.post_processor).update(limits)
        self.config.test_cfg = {**(self.config.get("test_cfg") or {}), **limits}

    def loss_sums(self, batch: Batch) -> LossSums:
        return self.network.bbox_head.loss_sums(self._outputs(batch[0]), batch[1])

    def find_boxes(self, batch: Batch) -> list[InstanceData]:
        boxes, logits, level_sizes = self.candidates(batch[0])
        return self.post_processor(logits, boxes, level_sizes)

    def candidates(self, images: Tensor) -> Candidates:
        outputs = self._outputs(images)
        return Candidates(outputs.boxes, outputs.logits, outputs.level_sizes)

    def graph(self) -> DetectorGraph:
        return DetectorGraph(self)

    def _outputs(self, images: Tensor) -> DenseOutputs:
        return self.network.bbox_head(self.network.extract_feat(images))
