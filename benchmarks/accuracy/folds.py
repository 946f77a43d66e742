"""A benchmark's fold as a user would have it: labelled images, validation images, and a folder of others."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mmconsistent.data.images import PathList
from mmconsistent.data.writers import write_json
from mmconsistent.detection import DetectionData


def write_fold(data: DetectionData, folder: Path) -> None:
    """The images are copied, since ``fit`` would take those beside them for further unlabelled ones."""
    _copy(data.unlabeled.paths, folder / "unlabeled")
    for name, images in (("labeled", data.labeled), ("val", data.val)):
        if not (folder / f"{name}.json").exists():
            write_json(folder / f"{name}.json", replace(images, paths=_copy(images.paths, folder / name)).to_coco())


def _copy(paths: Iterable[str], folder: Path) -> PathList:
    folder.mkdir(parents=True, exist_ok=True)
    return PathList([shutil.copy2(path, folder) for path in paths])
