"""What labels say about each image, gathered into a set."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import clean_name, coordinate, sorted_names
from mmconsistent.data.formats.locate import images_beside
from mmconsistent.data.formats.shapes import around_points, in_fractions, to_pixels
from mmconsistent.data.formats.source import Findings, Reading, Task
from mmconsistent.data.images import PathList

NO_AREA = "points, lines and skeletons enclose no object, and are left out"


@dataclass
class Record:
    file: Path  # the label file
    image: str = ""  # as the labels name it
    size: tuple[int, int] = (0, 0)  # width, height; 0 where the labels do not say
    is_labelled: bool = True
    are_fractions: bool = False
    names: list[str] = field(default_factory=list)
    boxes: list[Sequence[float]] = field(default_factory=list)
    crowd: list[bool] = field(default_factory=list)
    tags: list[str] = field(default_factory=list)  # classes of the whole image
    _row_of_group: dict[Hashable, int] = field(default_factory=dict)

    def add(self, name: str, box: Sequence[float], crowd: bool = False, group: Hashable = None) -> None:
        """Shapes of one name and ``group`` are the pieces of one object."""
        row = len(self.boxes) if group is None else self._row_of_group.setdefault((name, group), len(self.boxes))
        if row < len(self.boxes):
            self.boxes[row] = around_points(np.reshape([self.boxes[row], box], (4, 2)).tolist())
            return
        self.names.append(name)
        self.boxes.append(box)
        self.crowd.append(crowd)


def class_name(value: Any) -> str:
    if not isinstance(value, str | int) or not (name := clean_name(str(value))):
        raise ValueError("it has no class name")
    return name


def stated_size(width: Any, height: Any) -> tuple[int, int]:
    width, height = round(coordinate(width or 0)), round(coordinate(height or 0))
    return (width, height) if min(width, height) > 0 else (0, 0)


def gather(
    records: Sequence[Record],
    paths: Sequence[str],
    findings: Findings,
    task: Task = "detection",
    classes: Sequence[str] | None = None,
) -> Reading:
    """The set of the records, whose images are at ``paths``. Without ``classes``, it has those in use, sorted."""
    labelled, unlabeled = [], []
    for record, path in zip(records, paths, strict=True):
        if task == "classification" and len(set(record.tags)) > 1:
            findings.fault(record.file, f"{Path(path).name} has several classes ({', '.join(record.tags)}); keep one")
        elif record.is_labelled and (task == "detection" or record.tags):
            labelled.append((record, path))
        elif Path(path).is_file():  # exports often come without the images that nobody has labelled
            unlabeled.append(path)
    kept, kept_paths = [record for record, _ in labelled], [path for _, path in labelled]
    names = [name for record in kept for name in (record.names if task == "detection" else record.tags[:1])]
    classes = tuple(sorted_names(names) if classes is None else dict.fromkeys(classes))
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of[name] for name in names], np.int64)
    files = list(dict.fromkeys(record.file for record in records))
    if task == "classification":
        samples = ClassificationSet(classes, PathList(kept_paths), labels, unlabeled=PathList(unlabeled))
        return Reading(samples, findings, files, neighbours=images_beside(paths))

    owners = np.repeat(np.arange(len(kept)), [len(record.boxes) for record in kept])
    boxes = np.array([box for record in kept for box in record.boxes], np.float64).reshape(-1, 4)
    stated = np.array([record.size for record in kept], np.int64).reshape(-1, 2)
    are_fractions = np.array([record.are_fractions for record in kept], bool)[owners] | in_fractions(boxes, owners)
    boxes, sizes = to_pixels(boxes, owners, are_fractions, kept_paths, stated)
    crowd = [is_crowd for record in kept for is_crowd in record.crowd]
    detections = DetectionSet.build(
        classes=classes, paths=kept_paths, sizes=sizes, owners=owners, boxes=boxes, labels=labels, crowd=crowd
    )
    return Reading(
        replace(detections, unlabeled=PathList(unlabeled)),
        findings,
        files,
        neighbours=images_beside(paths),
        states_sizes=np.array_equal(sizes, stated),
    )
