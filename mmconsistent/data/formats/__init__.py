"""Reading labels in the formats and layouts that tools write.

``path`` is a label file or a data set's folder. ``images`` is the folder of the images; the usual places are searched
when it is ``None``. ``split`` is "train", "val" or "test"; ``None`` takes the training part, or everything where
there are no splits.
"""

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


def read_detection(path: StrPath, images: StrPath | None = None, *, split: str | None = None) -> DetectionSet:
    """Reads COCO JSON, Pascal VOC, YOLO or a CSV of boxes. Line two sets up with ``with_classes``."""
    result = read_source(choose_source(path, split, "detection"), images)
    if not isinstance(result, DetectionSet):
        raise UserError(f"{path}: it has a class for each image, but detection needs boxes.")
    return result


def read_classification(path: StrPath, images: StrPath | None = None, *, split: str | None = None) -> ClassificationSet:
    """Reads a Kaggle-style CSV or a folder per class."""
    result = read_source(choose_source(path, split, "classification"), images)
    if not isinstance(result, ClassificationSet):
        raise UserError(f"{path}: it has boxes, but classification needs a CSV of labels or a folder per class.")
    return result


def has_split(path: StrPath, split: str) -> bool:
    return split in find_sources(absolute(path))


def detect_task(path: StrPath) -> Task:
    return next(iter(find_sources(absolute(path)).values())).task


def choose_source(path: StrPath, split: str | None, task: Task | None = None) -> Source:
    sources = find_sources(absolute(path), task)
    if split in sources:
        return sources[split]
    if split is None or (split == "train" and None in sources):
        return next(iter(sources.values()))
    raise UserError(f"{path}: there is no '{split}' part. Its parts: {', '.join(filter(None, sources)) or 'none'}.")


def read_source(source: Source, images: StrPath | None = None) -> DetectionSet | ClassificationSet:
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
            return read_yolo(source.path, folder, source.split or "train")
        case "yolo without yaml":
            return read_yolo_without_yaml(source.path, folder)
        case "box csv":
            return read_box_csv(source.path, folder, source.split)
        case "label csv":
            return read_label_csv(source.path, folder, source.split)
        case "class folders":
            return read_class_folders(source.path)
