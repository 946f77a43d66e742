"""Detecting objects in new images with a checkpoint."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import View
from mmconsistent.detection.detectors.base import Detector
from mmconsistent.detection.inference.alone import detector_alone
from mmconsistent.detection.inference.detect import find_in_images
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.devices import chosen_device
from mmconsistent.errors import UserError
from mmconsistent.inference.box_predictor import BoxPredictor
from mmconsistent.inference.merging import Found
from mmconsistent.inference.options import check_detector_options
from mmconsistent.scoring.thresholds import UNSCORED_THRESHOLD


class DetectorPredictor(BoxPredictor):
    """A loaded checkpoint's detector.

    Args:
        threshold: The lowest score to keep. None gives each class the one that validation chose.
        image_size: The long side to look at. None takes the one that it was scored at.
        device: None takes the GPU if there is one.
    """

    framing: Framing

    def __init__(
        self,
        checkpoint: Checkpoint,
        threshold: float | None = None,
        image_size: int | None = None,
        device: str | int | None = None,
    ) -> None:
        check_detector_options(threshold, image_size)
        meta = checkpoint.meta
        if meta.task != "detection":
            raise UserError(f"This is a {meta.task} model, not a detector.")
        self.detector: Detector = restore_model(detector_alone(checkpoint)).predictor
        self.to(device)
        self.classes = self.detector.classes
        trained = Framing.of(meta.config["data"], meta.pixel_range)
        self.framing = trained.resized(image_size) if image_size else trained
        from_run = meta.details.get("class_thresholds", {})
        self.thresholds = np.array([from_run.get(name, UNSCORED_THRESHOLD) for name in self.classes])
        self.min_score = self.detector.post_processor.score_thr
        if threshold is not None:
            self.set_threshold(threshold)
        self.detector.widen_limits(self.min_score, meta.details.get("max_boxes", 0))  # as it was scored
        self.max_boxes = self.detector.post_processor.max_per_img

    def to(self, device: str | int | None) -> None:
        self.detector.network.to(chosen_device(device))

    def find(self, images: Sequence[Sequence[View]]) -> list[Found]:
        own = self.detector.post_processor
        limits = own.score_thr, own.max_per_img
        self.detector.widen_limits(self.min_score)  # for this call, since other predictors may share the detector
        try:
            return find_in_images(self.detector, images)
        finally:
            self.detector.set_limits(*limits)
