"""Where the labels of one split lie, and what reading them gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.problems import Problem
from mmconsistent.errors import UserError

Task = Literal["detection", "classification"]
Kind = Literal[
    "data.yaml",
    "obj.data",
    "coco",
    "voc",
    "box csv",
    "label csv",
    "cvat",
    "label studio",
    "labelme",
    "yolo",
    "class folders",
]
LabelledSet = DetectionSet | ClassificationSet

# Of several files that say the same, the format that comes first here is read.
FORMAT_NAMES: dict[Kind, str] = {
    "data.yaml": "YOLO",
    "obj.data": "Darknet",
    "coco": "COCO JSON",
    "voc": "Pascal VOC",
    "box csv": "CSV of boxes",
    "label csv": "CSV of classes",
    "cvat": "CVAT XML",
    "label studio": "Label Studio JSON",
    "labelme": "LabelMe",
    "yolo": "YOLO",
    "class folders": "class folders",
}
YOLO_KINDS = ("data.yaml", "obj.data", "yolo")


@dataclass(frozen=True)
class Source:
    """``path`` is a label file, a list of images or a folder. The last three fields serve a label file per image."""

    kind: Kind
    path: Path
    split: str | None = None  # the part to take, where ``path`` holds several
    task: Task = "detection"
    label_files: tuple[Path, ...] = field(default=(), repr=False)
    images: tuple[str, ...] = field(default=(), repr=False)  # the images that they may belong to
    class_lists: tuple[Path, ...] = ()


Sources = dict[str | None, Source]  # by split; a data set without splits has the one key None


@dataclass
class Findings:
    """What is wrong with the labels. Reading goes on, so that all of it can be listed at once."""

    problems: list[Problem] = field(default_factory=list)
    disputes: list[Problem] = field(default_factory=list)  # errors of files that contradict each other

    def fault(self, path: Path, error: ValueError | str, where: str = "") -> None:
        message = str(error).removeprefix(f"{path}: ") if isinstance(error, UserError) else str(error)
        self.problems.append(Problem("error", str(path), f"{where}: {message}" if where else message))

    def warn(self, path: Path | str, message: str) -> None:
        self.problems.append(Problem("warning", str(path), message))

    def dispute(self, path: Path, message: str) -> None:
        self.disputes.append(Problem("error", str(path), message))


@dataclass(frozen=True)
class Reading:
    labelled: LabelledSet  # its ``unlabeled`` are the images of this part that have no labels
    findings: Findings
    files: Sequence[Path] = ()  # all that was read, but images
    order: Sequence[str] = ()  # the labelled and unlabelled images together, where the format orders them
    neighbours: Sequence[str] = ()  # images in the same folders that these labels do not mention
    as_background: int = 0  # how many images without labels were taken to show no object
    lists_unopened: bool = False  # CVAT exports an image that nobody has opened just like one without objects
    states_sizes: bool = True  # False where the set's sizes were taken from the images
