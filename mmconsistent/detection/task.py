"""What the engine and the workflows know of detection."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from mmengine.config import Config

from mmconsistent.detection import swapping
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.detectors.kinds import kind_of, kinds, open_foreign
from mmconsistent.detection.inference.exports import export_native, export_onnx
from mmconsistent.detection.inference.predictor import DetectorPredictor
from mmconsistent.detection.scoring.scorer import score_checkpoint
from mmconsistent.engine.checkpoint import Checkpoint, Meta
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.tasks import Export, Task
from mmconsistent.inference.cutting import LEAST_IMAGE_SIZE
from mmconsistent.inference.options import check_detector_options


class DetectionTask(Task):
    name = "detection"
    least_image_size = LEAST_IMAGE_SIZE
    headline_scores = ("mAP", "AP50", "AP75", "student_mAP")
    plain_types = tuple({name for kind in kinds() for name in kind.plain_types})
    finds_boxes = True

    def screen(self, model_settings: dict[str, Any]) -> None:
        for settings in (model_settings.get("detector"), *(model_settings.get("other_detectors") or {}).values()):
            if settings:
                kind_of(settings).screen(settings)

    def migrate(self, meta: Meta) -> None:
        """Format 1 gave RGB to a stock preprocessor, which takes BGR, so its network learnt the other order."""
        detector = meta.config["model"]["detector"]
        if meta.stored_version == 1 and detector.get("backbone", {}).get("type") != "TimmBackbone":
            colours = detector.setdefault("data_preprocessor", {"type": "mmdet.DetDataPreprocessor"})
            colours["bgr_to_rgb"] = not (colours.pop("rgb_to_bgr", False) or colours.get("bgr_to_rgb"))

    def continue_as_begun(self, config: Config, begun: Mapping[str, Any]) -> list[str]:
        """Sizes for a whole step come with another order of the images, in which some would be drawn twice."""
        then = begun["batches"].get("shared_size", False)
        if config.batches.get("shared_size") != "step" or then == "step":
            return []
        config.batches.shared_size = then
        return [f"This run began with batches.shared_size={then}, and keeps it."]

    def open_foreign(self, name: str) -> Checkpoint | None:
        if (foreign := open_foreign(name)) is None:
            return None
        settings, (tensors, classes), framing = foreign
        model = {"type": "ConsistentTeacher", "detector": settings, "pseudo_filter": {"type": "FixedThreshold"}}
        weights = {f"{role}.{key}": tensor for role in ("student", "teacher") for key, tensor in tensors.items()}
        weights["started_trained"] = torch.tensor(False)
        data = {"image_size": framing.image_size, "short_side": framing.short_side}
        return Checkpoint(Meta(self.name, classes, {"model": model, "data": data}), weights)

    def adopt_trained(self, config: Config, trained: Mapping[str, Any]) -> None:
        super().adopt_trained(config, trained)
        for key in (field.name for field in fields(Framing)):
            config.data.pop(key, None)
            if trained["data"].get(key) is not None:
                config.data[key] = trained["data"][key]
        if "evaluator" not in trained:  # another library's model, which has no student of its own
            config.evaluator.pop("score_student", None)

    def score(self, checkpoint: Checkpoint, request: ScoringRequest) -> Evaluation:
        return score_checkpoint(checkpoint, request)

    def set_backbone(self, recipe: Config, backbone: Mapping[str, Any]) -> None:
        swapping.set_backbone(recipe, backbone)

    def set_detector(self, recipe: Config, name: str) -> None:
        swapping.set_detector(recipe, name)

    def predictor(
        self,
        checkpoints: Sequence[Checkpoint],
        threshold: float | None,
        flips: bool,
        image_size: int | None,
        device: str | int | None = None,
    ) -> DetectorPredictor:
        check_detector_options(models=len(checkpoints), flips=flips)
        return DetectorPredictor(checkpoints[0], threshold, image_size, device)

    def exports(self) -> dict[str, Export]:
        return {"onnx": export_onnx, "detector": export_native}


TASK = DetectionTask()
