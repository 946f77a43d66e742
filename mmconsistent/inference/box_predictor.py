"""What a detector does around its network, whichever runtime that is in."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmconsistent.inference.cutting import Cutting, Photo
from mmconsistent.inference.merging import Found
from mmconsistent.inference.options import check_detector_options

DOUBTFUL_BOXES = 5


class Detections(NamedTuple):
    """One image's objects, best first."""

    boxes: np.ndarray  # (K, 4) x1, y1, x2, y2 in the upright image's pixels
    scores: np.ndarray  # (K,)
    labels: np.ndarray  # (K,) positions in the model's classes
    uncertainty: float  # from 0 to 1; see ``doubt``


class BoxPredictor(ABC):
    """An image is a list of views, from ``prepare`` or ``read``.

    Attributes:
        thresholds: (C,) the lowest score that ``detect`` keeps.
        min_score: ``find`` gives the boxes above this, and no more than ``max_boxes``.
    """

    classes: tuple[str, ...]
    framing: Cutting
    thresholds: np.ndarray
    min_score: float
    max_boxes: int

    @abstractmethod
    def find(self, images: Sequence[Sequence[Any]]) -> list[Found]:
        """All the boxes that a score such as mAP counts, in each image's own pixels."""

    @abstractmethod
    def to(self, device: str | int | None) -> None: ...

    def set_threshold(self, threshold: float) -> None:
        check_detector_options(threshold)
        self.thresholds = np.full(len(self.classes), threshold)
        self.min_score = min(self.min_score, threshold)  # the detector's own cut-off must not hide what is asked for

    def with_threshold(self, threshold: float) -> "BoxPredictor":
        """A predictor that shares this one's network."""
        other = copy.copy(self)
        other.set_threshold(threshold)
        return other

    def prepare(self, pixels: np.ndarray) -> list[Any]:
        return self.framing.views(Photo.of(pixels))

    def read(self, path: str) -> list[Any]:
        return self.framing.read(path)

    def detect(self, images: Sequence[Sequence[Any]]) -> list[Detections]:
        results = []
        for found in self.find(images):
            limits = self.thresholds[found.labels]
            results.append(Detections(*found.take(found.scores >= limits), doubt(found.scores, limits)))
        return results


def doubt(scores: np.ndarray, thresholds: np.ndarray) -> float:
    """The mean over the five most doubtful boxes of a value that is 1 at the threshold and 0 at scores 0 and 1."""
    closeness = np.minimum(scores / thresholds.clip(min=1e-6), (1 - scores) / (1 - thresholds).clip(min=1e-6))
    return float(np.sort(closeness)[-DOUBTFUL_BOXES:].sum() / DOUBTFUL_BOXES)
