"""Gathering images and boxes one at a time, for the formats that name classes in each record."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import sorted_names
from mmconsistent.data.images import PathList, UnreadableImage, image_size
from mmconsistent.data.problems import FaultyLabels, Problem
from mmconsistent.errors import UserError


@dataclass
class BoxRows:
    owners: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    boxes: list[Sequence[float]] = field(default_factory=list)
    crowd: list[bool] = field(default_factory=list)
    unlabeled: list[Path] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)

    def add(self, owner: int, name: str, box: Sequence[float], crowd: bool = False) -> None:
        self.owners.append(owner)
        self.names.append(name)
        self.boxes.append(box)
        self.crowd.append(crowd)

    def fault(self, path: Path, error: ValueError, where: str = "") -> None:
        message = str(error).removeprefix(f"{path}: ") if isinstance(error, UserError) else str(error)
        self.problems.append(Problem("error", str(path), f"{where}: {message}" if where else message))

    def finish(
        self, paths: Sequence[str], sizes: Sequence[tuple[int, int]], classes: Sequence[str] | None = None
    ) -> DetectionSet:
        """The set; without ``classes``, those that have boxes, sorted. Raises ``FaultyLabels`` if there were faults."""
        classes = sorted_names(self.names) if classes is None else list(dict.fromkeys(classes))
        label_of = {name: label for label, name in enumerate(classes)}
        result = DetectionSet.build(
            classes=classes,
            paths=paths,
            sizes=sizes,
            owners=self.owners,
            boxes=self.boxes,
            labels=[label_of[name] for name in self.names],
            crowd=self.crowd,
        )
        result = replace(result, unlabeled=PathList(self.unlabeled))
        if self.problems:
            raise FaultyLabels(self.problems, result)
        return result


def frame_for_fractions(image: str) -> tuple[int, int]:
    """The image's size. Without one, fractions stay as they are in a 1x1 frame, and ``upright`` reports the image."""
    try:
        return image_size(image)
    except UnreadableImage:
        return 1, 1
