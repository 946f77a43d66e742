"""The labelled samples of the open-world recipes: whole images with a class each, or a detection set's boxes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmconsistent.classification.data import ClassificationData
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats import detect_task, read_classification, read_detection
from mmconsistent.data.split_history import SplitHistory
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels
from mmconsistent.inference.squares import decoded_side, resize_square

CACHE_BYTES = 2**29


def read_samples(
    path: Path, images: Path | None, split: str | None, min_box: int, missing_labels: str = "auto"
) -> ClassificationSet:
    """Boxes with a side under ``min_box`` pixels are left out."""
    if detect_task(path) != "detection":
        return read_classification(path, images, split=split, missing_labels=missing_labels)
    boxes = ClassificationSet.from_boxes(read_detection(path, images, split=split, missing_labels=missing_labels))
    assert boxes.crops is not None
    return boxes.subset((boxes.crops[:, 2:] - boxes.crops[:, :2] >= min_box).all(1))


class Squares:
    """Samples stretched to one size. These recipes draw a sample many times, so the latest stay decoded."""

    def __init__(self, samples: ClassificationSet, size: int) -> None:
        self.samples, self.size = samples, size
        self.pixels = lru_cache(CACHE_BYTES // (3 * size**2))(self._decode)

    def stack(self, positions: Iterable[int]) -> Tensor:
        """uint8 (n, 3, size, size)."""
        pixels = np.array([self.pixels(int(position)) for position in positions], np.uint8)
        return torch.from_numpy(pixels.reshape(-1, self.size, self.size, 3)).permute(0, 3, 1, 2)

    def _decode(self, position: int) -> np.ndarray:
        return resize_square(self.samples.read(position, decoded_side(self.size)), self.size)


@DATA.register_module()
class SampleData(ClassificationData):
    """``ClassificationData`` that also reads boxes as samples. Without a validation part, a fifth is held out.

    Args:
        min_box: Boxes with a shorter side, in pixels, are left out.
    """

    labels_for = None
    layout = "a folder of images for each class, or a COCO, Pascal VOC or YOLO data set"

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        train: str | None = None,
        val: str | None = None,
        min_box: int = 16,
        drop_val_copies: bool = True,
        classes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(root, image_size, train, val, folds=None, drop_val_copies=drop_val_copies, classes=classes)
        self.min_box = min_box

    def follow(self, history: SplitHistory) -> None:
        """Scoring here needs training samples too, so other data is divided as for a run that starts from the model."""
        super().follow(replace(history, purpose="init") if history.purpose == "score" else history)

    def _read_set(
        self, labels: list[Path], images: Path | None, split: str | None, **options: Any
    ) -> ClassificationSet:
        return read_samples(labels[0], images, split, self.min_box, options["missing_labels"])
