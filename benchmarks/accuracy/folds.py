"""A benchmark's fold as a user would have it: labelled images, validation images, and a folder of others."""

import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks.accuracy.variants import as_scenes, write_empty_pool
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList
from mmconsistent.data.writers import write_json
from mmconsistent.detection import DetectionData

VARIANTS = ("photos", "empty-pool", "scenes")


def write_fold(data: DetectionData, folder: Path, variant: str = "photos") -> None:
    """The images are copied, since ``fit`` would take those beside them for further unlabelled ones."""
    if (folder / "val.json").exists():
        return
    lay_out = as_scenes if variant == "scenes" else _copied
    hidden = data.probe(len(data.unlabeled.paths))  # its boxes are never written
    (write_empty_pool if variant == "empty-pool" else lay_out)(hidden, folder / "unlabeled")
    for name, images in (("labeled", data.labeled), ("val", data.val)):
        write_json(folder / f"{name}.json", lay_out(images, folder / name).to_coco())


def validation_set(folder: Path) -> DetectionSet:
    return DetectionData(str(folder), 384, train={"labels": "labeled.json"}, val={"labels": "val.json"}).val


def _copied(images: DetectionSet, folder: Path) -> DetectionSet:
    folder.mkdir(parents=True, exist_ok=True)
    return replace(images, paths=PathList([shutil.copy2(path, folder) for path in images.paths]))
