"""Detecting objects in new images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmconsistent.detection.data.views import Photo, View, plain_view
from mmconsistent.detection.detectors.dense import detect
from mmconsistent.detection.scoring.metrics import UNSCORED_THRESHOLD
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.distributed import current_device
from mmconsistent.errors import UserError

DOUBTFUL_BOXES = 5


class Detections(NamedTuple):
    """One image's objects, best first."""

    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2 in the upright image's pixels
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,) positions in the model's classes
    uncertainty: float  # from 0 to 1; see ``doubt``


class DetectorPredictor:
    """A loaded checkpoint's detector, at the size it was scored at.

    Args:
        threshold: The lowest score to keep. None gives each class the one with its best F1 in validation.
    """

    def __init__(self, checkpoint: Checkpoint, threshold: float | None = None) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise UserError(f"The threshold is a score from 0 to 1, not {threshold}.")
        model, meta = restore_model(checkpoint), checkpoint.meta
        self.classes: tuple[str, ...] = model.classes
        self.detector, self.config = model.predictor.to(current_device()), model.detector_config
        self.image_size, self.short_side = (
            meta.config["data"]["image_size"],
            meta.config["data"].get("short_side"),
        )
        from_run = meta.details.get("class_thresholds", {})
        self.thresholds = np.array(
            [from_run.get(name, UNSCORED_THRESHOLD) if threshold is None else threshold for name in self.classes]
        )
        if threshold is not None:  # the head's own cut-off must not hide what the user asks for
            cut_off = getattr(self.detector.bbox_head, "post_processor", self.detector.test_cfg)
            cut_off.score_thr = min(cut_off.score_thr, threshold)

    def prepare(self, pixels: np.ndarray, size: tuple[int, int] | None = None) -> View:
        """``size`` is the width and height that boxes should refer to, if the image was decoded smaller."""
        return plain_view(Photo(pixels, size) if size else Photo.of(pixels), self.image_size, self.short_side)

    def detect(self, views: Sequence[View]) -> list[Detections]:
        results = []
        for instances in detect(self.detector, views):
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
