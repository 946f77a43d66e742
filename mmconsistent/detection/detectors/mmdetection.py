"""Any of MMDetection's detectors, from its model config."""

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.models import BaseDetector
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.base import Batch, ClassRows, Detector, InputFormat
from mmconsistent.detection.detectors.graph import Candidates
from mmconsistent.detection.detectors.mmdetection_config import complete_config
from mmconsistent.detection.detectors.mmdetection_export import write_plain_detector
from mmconsistent.detection.detectors.postprocess import PostProcessor
from mmconsistent.detection.normalising import LossSums
from mmconsistent.engine.registry import MODELS, build, find_registered, is_registered
from mmconsistent.errors import UserError


class MMDetectionDetector(Detector):
    network: Any
    export_suffix = ".pth"
    plain_types = ("nms",)
    syncs_in_loss = True

    def __init__(self, settings: Mapping[str, Any], classes: Sequence[str]) -> None:
        super().__init__(settings, classes)
        self.config = complete_config(settings, len(classes))
        self.network = build(MODELS, copy.deepcopy(self.config))
        self.input_format = _input_format(self.config.get("data_preprocessor") or {})

    @classmethod
    def builds(cls, settings: Mapping[str, Any]) -> bool:
        name = settings.get("type")
        return is_registered(MODELS, name) and issubclass(find_registered(MODELS, name), BaseDetector)

    @classmethod
    def set_backbone(cls, settings: dict[str, Any], backbone: Mapping[str, Any]) -> None:
        if settings["backbone"]["type"] != "TimmBackbone":
            raise UserError("--backbone needs a config whose model has a TimmBackbone.")
        settings["backbone"].update(backbone)

    def init_weights(self) -> None:
        self.network.init_weights()

    def class_tensors(self) -> Mapping[str, ClassRows]:
        return {}

    def loss_sums(self, batch: Batch) -> LossSums:
        """MMDetection's heads normalise within the pass, and give a term for each level."""
        losses = {name: terms for name, terms in self.network.loss(*batch).items() if "loss" in name}
        summed = {
            name: terms if isinstance(terms, Tensor) else torch.stack(terms).sum() for name, terms in losses.items()
        }
        return LossSums(summed, batch[0].new_ones(()))

    def find_boxes(self, batch: Batch) -> list[InstanceData]:
        images, samples = batch
        results = self.network.predict(images, [sample.new() for sample in samples], rescale=False)
        return [result.pred_instances for result in results]

    @property
    def post_processor(self) -> PostProcessor:
        return PostProcessor(**self.network.test_cfg)

    def set_limits(self, min_score: float, max_boxes: int) -> None:
        for test_cfg in (self.network.test_cfg, self.config.test_cfg):
            test_cfg.update(score_thr=min_score, max_per_img=max_boxes)

    def candidates(self, images: Tensor) -> Candidates:
        raise UserError("ONNX export covers mmconsistent's own heads. For others, use --format detector and MMDeploy.")

    def export(self, out: Path, framing: Framing) -> Collection[Path]:
        return write_plain_detector(self.network, self.config, self.classes, framing, out)


def _input_format(preprocessor: ConfigDict) -> InputFormat:
    """MMDetection's pipelines read BGR, and its preprocessor may swap that."""
    return InputFormat(
        mean=preprocessor.get("mean") or (0, 0, 0),
        std=preprocessor.get("std") or (1, 1, 1),
        bgr=not (preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")),
        size_divisor=preprocessor.get("pad_size_divisor", 1),
        pad_value=preprocessor.get("pad_value", 0),
    )
