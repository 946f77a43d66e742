"""Images with one class each, held in arrays."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import ceil, floor

import numpy as np
from numpy.typing import ArrayLike

from mmconsistent.data.class_names import joined_classes, relabel
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList, as_positions, image_size, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.errors import UserError


@dataclass(frozen=True, eq=False)
class ClassificationSet:
    """N samples, each a whole image or a part of one."""

    classes: tuple[str, ...]
    paths: PathList
    labels: np.ndarray  # (N,) int64, from 0
    crops: np.ndarray | None = None  # (N, 4) x1, y1, x2, y2 in the upright, full-size image
    unlabeled: PathList = field(default_factory=PathList)  # further images, which lie among these and have no labels
    pixel_range: PixelRange = None  # black and white in its deep images

    @classmethod
    def from_boxes(cls, detections: DetectionSet) -> "ClassificationSet":
        """A sample for each box that is neither a crowd nor empty. Reads the images' headers."""
        detections = detections.upright().without_empty_boxes()
        single = ~detections.crowd
        paths = detections.paths.subset(detections.owners[single])
        return cls(detections.classes, paths, detections.labels[single], detections.clipped_boxes()[single])

    @classmethod
    def join(cls, parts: Sequence["ClassificationSet"]) -> "ClassificationSet":
        """All the parts' samples. Classes match by name. The parts are all whole images, or all crops."""
        classes = joined_classes([part.classes for part in parts])
        labels = np.concatenate([part.with_classes(classes).labels for part in parts])
        crops = [part.crops for part in parts if part.crops is not None]
        paths = PathList(path for part in parts for path in part.paths)
        labelled = set(paths)
        unlabeled = PathList(dict.fromkeys(path for part in parts for path in part.unlabeled if path not in labelled))
        return cls(classes, paths, labels, np.concatenate(crops) if crops else None, unlabeled)

    def without_repeats(self) -> "ClassificationSet":
        """Whole images that are here several times, kept once. They must have one class."""
        first_of: dict[str, int] = {}
        for index, path in enumerate(map(os.path.realpath, self.paths)):
            first, second = self.labels[[first_of.setdefault(path, index), index]]
            if first != second:
                raise UserError(
                    f"{self.paths[index]}: it is labelled both '{self.classes[first]}' and '{self.classes[second]}'. "
                    "Remove one of the labels."
                )
        return self.subset(list(first_of.values()))

    def __len__(self) -> int:
        return len(self.paths)

    def subset(self, indices: ArrayLike) -> "ClassificationSet":
        """The samples at these positions, in that order, or under this boolean mask."""
        positions = as_positions(indices, len(self))
        crops = None if self.crops is None else self.crops[positions]
        return replace(self, paths=self.paths.subset(positions), labels=self.labels[positions], crops=crops)

    def with_classes(self, classes: Sequence[str]) -> "ClassificationSet":
        """The same samples, labelled by another class list. Classes match by name."""
        return replace(self, classes=tuple(classes), labels=relabel(self.labels, self.classes, classes))

    def without_empty_classes(self) -> "ClassificationSet":
        return self.with_classes([self.classes[label] for label in np.unique(self.labels)])

    def members(self) -> list[np.ndarray]:
        """The positions of each class's samples."""
        ends = np.bincount(self.labels, minlength=len(self.classes)).cumsum()
        return np.split(np.argsort(self.labels, kind="stable"), ends[:-1])

    def read(self, index: int, min_long_side: int | None = None) -> np.ndarray:
        """A sample as uint8 RGB, (H, W, 3). ``min_long_side`` is as in ``read_image``, and applies to the crop."""
        path = self.paths[index]
        if self.crops is None:
            return read_image(path, min_long_side=min_long_side, pixel_range=self.pixel_range)
        x1, y1, x2, y2 = self.crops[index].tolist()
        width, height = image_size(path)
        if min_long_side is not None:
            min_long_side = ceil(min_long_side * max(width, height) / max(x2 - x1, y2 - y1, 1))
        image = read_image(path, min_long_side=min_long_side, pixel_range=self.pixel_range)
        scale_x, scale_y = image.shape[1] / width, image.shape[0] / height
        return image[floor(y1 * scale_y) : ceil(y2 * scale_y), floor(x1 * scale_x) : ceil(x2 * scale_x)].copy()
