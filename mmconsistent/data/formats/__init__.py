"""Reading labels in the formats and layouts that tools write."""

from pathlib import Path

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.coco import read_coco
from mmconsistent.data.images import StrPath


def read_detection(path: StrPath, images: StrPath | None = None, *, split: str | None = None) -> DetectionSet:
    return read_coco(Path(path).absolute(), None if images is None else Path(images).absolute())
