"""Reading labels in the formats and layouts that tools write.

``path`` is a label file or a data set's folder. ``images`` is the folder of the images; the usual places are searched
when it is ``None``. ``split`` is "train", "val" or "test"; ``None`` takes the training part, or everything where
there are no splits.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.box_csv import read_box_csv
from mmconsistent.data.formats.class_folders import read_class_folders
from mmconsistent.data.formats.coco import read_coco
from mmconsistent.data.formats.files import absolute, split_in, split_named
from mmconsistent.data.formats.label_csv import read_label_csv
from mmconsistent.data.formats.layout import Source, Task, find_sources
from mmconsistent.data.formats.locate import split_folder
from mmconsistent.data.formats.voc import read_voc
from mmconsistent.data.formats.yolo import read_yolo, read_yolo_without_yaml
from mmconsistent.data.images import StrPath
from mmconsistent.errors import UserError

Paths = StrPath | Sequence[StrPath]
MISSING_LABELS = ("auto", "unlabeled", "background", "format-1")


def read_detection(
    path: Paths,
    images: StrPath | None = None,
    *,
    split: str | None = None,
    missing_labels: str = "auto",
    validation: bool = False,
) -> DetectionSet:
    """Reads boxes in any format. Line two sets up with ``with_classes``."""
    parts = []
    for source in _chosen(path, split, "detection"):
        part = read_source(source, images, missing_labels, validation or split in ("val", "test"))
        if not isinstance(part, DetectionSet):
            raise UserError(f"{source.path}: it has a class for each image, but detection needs boxes.")
        parts.append(part)
    return DetectionSet.join(parts)


def read_classification(path: Paths, images: StrPath | None = None, *, split: str | None = None) -> ClassificationSet:
    """Reads a Kaggle-style CSV or a folder per class."""
    parts = []
    for source in _chosen(path, split, "classification"):
        if not isinstance(part := read_source(source, images), ClassificationSet):
            raise UserError(
                f"{source.path}: it has boxes, but classification needs a CSV of labels or a folder per class."
            )
        parts.append(part)
    return parts[0] if len(parts) == 1 else ClassificationSet.join(parts).without_repeats()


def has_split(path: Paths, split: str) -> bool:
    return any(split in find_sources(one) for one in as_paths(path))


def as_paths(path: Paths) -> list[Path]:
    return list(dict.fromkeys(map(absolute, [path] if isinstance(path, str | os.PathLike) else path)))


def _chosen(path: Paths, split: str | None, task: Task) -> list[Source]:
    paths = as_paths(path)
    if len(paths) > 1 and split in ("val", "test"):
        paths = [one for one in paths if has_split(one, split)] or paths
    return [choose_source(one, split, task) for one in paths]


def detect_task(path: StrPath) -> Task:
    return next(iter(find_sources(absolute(path)).values())).task


def choose_source(path: StrPath, split: str | None, task: Task | None = None) -> Source:
    sources = find_sources(absolute(path), task)
    if split in sources:
        return sources[split]
    if split is None or (split == "train" and None in sources):
        return next(iter(sources.values()))
    raise UserError(f"{path}: there is no '{split}' part. Its parts: {', '.join(filter(None, sources)) or 'none'}.")


def read_source(
    source: Source, images: StrPath | None = None, missing_labels: str = "auto", validation: bool = False
) -> DetectionSet | ClassificationSet:
    if missing_labels not in MISSING_LABELS:
        raise UserError(f"missing_labels is 'auto', 'unlabeled' or 'background', not {missing_labels!r}.")
    missing = missing_labels if missing_labels != "auto" else "validation" if validation else "unlabeled"
    if images is not None and not Path(images).is_dir():
        raise UserError(f"{images}: no such folder.")
    folder = None if images is None else absolute(images)
    if folder and source.kind in ("coco", "voc"):
        folder = split_folder(folder, split_in(source.path.stem) or split_named(source.path.parent.name))
    match source.kind:
        case "coco":
            return read_coco(source.path, folder)
        case "voc":
            return read_voc(source.path, folder)
        case "yolo":
            return read_yolo(source.path, folder, source.split or "train", missing)
        case "yolo without yaml":
            return read_yolo_without_yaml(source.path, folder, missing)
        case "box csv":
            return read_box_csv(source.path, folder, source.split)
        case "label csv":
            return read_label_csv(source.path, folder, source.split)
        case "class folders":
            return read_class_folders(source.path)
