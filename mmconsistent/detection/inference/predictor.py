"""Detecting objects in new images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmconsistent.detection.data.framing import LEAST_IMAGE_SIZE, Framing
from mmconsistent.detection.data.views import Photo, View
from mmconsistent.detection.detectors.base import Detector
from mmconsistent.detection.inference.detect import detect
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.errors import UserError
from mmconsistent.scoring.thresholds import UNSCORED_THRESHOLD

DOUBTFUL_BOXES = 5


class Detections(NamedTuple):
    """One image's objects, best first."""

    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2 in the upright image's pixels
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,) positions in the model's classes
    uncertainty: float  # from 0 to 1; see ``doubt``


class DetectorPredictor:
    """A loaded checkpoint's detector.

    Args:
        threshold: The lowest score to keep. None gives each class the one that validation chose.
        image_size: The long side to look at. None takes the one that it was scored at.
    """

    def __init__(self, checkpoint: Checkpoint, threshold: float | None = None, image_size: int | None = None) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold is a score from 0 to 1, not {threshold}.")
        if image_size is not None and image_size < LEAST_IMAGE_SIZE:
            raise UserError(f"--image-size must be at least {LEAST_IMAGE_SIZE}, not {image_size}.")
        meta = checkpoint.meta
        if meta.task != "detection":
            raise UserError(f"This is a {meta.task} model, not a detector.")
        self.detector: Detector = restore_model(checkpoint).predictor
        self.detector.network.to(current_device())
        self.classes = self.detector.classes
        trained = Framing.of(meta.config["data"], meta.pixel_range)
        self.framing = trained.resized(image_size) if image_size else trained
        from_run = meta.details.get("class_thresholds", {})
        self.thresholds = np.array(
            [from_run.get(name, UNSCORED_THRESHOLD) if threshold is None else threshold for name in self.classes]
        )
        self.detector.widen_limits(max_boxes=meta.details.get("max_boxes", 0))  # as it was scored
        if threshold is not None:  # the detector's own cut-off must not hide what the user asks for
            self.detector.widen_limits(min_score=threshold)

    def prepare(self, pixels: np.ndarray) -> list[View]:
        return self.framing.views(Photo.of(pixels))

    def read(self, path: str) -> list[View]:
        return self.framing.read(path)

    def detect(self, images: Sequence[Sequence[View]]) -> list[Detections]:
        """Each image comes from ``prepare`` or ``read``."""
        results = []
        for instances in detect(self.detector, images):
            found = instances.numpy()
            limits = self.thresholds[found.labels]
            kept = found.scores >= limits
            results.append(
                Detections(found.bboxes[kept], found.scores[kept], found.labels[kept], doubt(found.scores, limits))
            )
        return results


def doubt(scores: np.ndarray, thresholds: np.ndarray) -> float:
    """The mean over the five most doubtful boxes of a value that is 1 at the threshold and 0 at scores 0 and 1."""
    closeness = np.minimum(scores / thresholds.clip(min=1e-6), (1 - scores) / (1 - thresholds).clip(min=1e-6))
    return float(np.sort(closeness)[-DOUBTFUL_BOXES:].sum() / DOUBTFUL_BOXES)
