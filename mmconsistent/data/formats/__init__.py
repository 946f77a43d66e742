"""Reading labels in the formats and layouts that tools write.

``path`` is a label file or a data set's folder, or a list of them, which are joined by class name. ``images`` is the
folder of the images; the usual places are searched when it is ``None``. ``split`` is "train", "val" or "test";
``None`` takes the training part, or everything where there are no splits.

``layout.py`` finds the labels, ``rivals.py`` compares them with the other candidates, and ``reading.py`` reads a part.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.files import absolute
from mmconsistent.data.formats.layout import Layout, find_layout
from mmconsistent.data.formats.reading import AS_FORMAT_1, read_part, read_source
from mmconsistent.data.formats.rivals import compare_rivals
from mmconsistent.data.formats.source import LabelledSet, Source, Task
from mmconsistent.data.images import StrPath
from mmconsistent.data.problems import FaultyLabels
from mmconsistent.errors import UserError

Paths = StrPath | Sequence[StrPath]

_WRONG_TASK = {
    "detection": "it has a class for each image, but detection needs boxes",
    "classification": "it has boxes, but classification needs a CSV of labels or a folder per class",
}


def read_detection(
    path: Paths,
    images: StrPath | None = None,
    *,
    split: str | None = None,
    missing_labels: str = "auto",
    validation: bool = False,
) -> DetectionSet:
    """The labelled images and their boxes; the others are in ``unlabeled``. Line two sets up with ``with_classes``.

    Args:
        missing_labels: "background" or "unlabeled" makes that of every image without boxes.
        validation: Whether the set is to be scored, which the splits "val" and "test" always are.
    """
    return DetectionSet.join(_read(path, images, split, "detection", missing_labels, validation))


def read_classification(
    path: Paths, images: StrPath | None = None, *, split: str | None = None, missing_labels: str = "auto"
) -> ClassificationSet:
    """The images that have a class; the others are in ``unlabeled``."""
    joined = join_sets(_read(path, images, split, "classification", missing_labels, False))
    assert isinstance(joined, ClassificationSet)
    return joined


def has_split(path: Paths, split: str, task: Task | None = None) -> bool:
    return any(split in find_layout(one, task).sources for one in as_paths(path))


def detect_task(path: StrPath) -> Task:
    return find_layout(absolute(path), None).task


def choose_source(path: StrPath, split: str | None, task: Task | None = None) -> Source:
    return source_of(find_layout(absolute(path), task), split, path)


def source_of(layout: Layout, split: str | None, path: StrPath) -> Source:
    sources = layout.sources
    if split in sources:
        return sources[split]
    if split is None or (split == "train" and None in sources):
        return next(iter(sources.values()))
    raise UserError(f"{path}: there is no '{split}' part. Its parts: {', '.join(filter(None, sources)) or 'none'}.")


def as_paths(path: Paths) -> list[Path]:
    return list(dict.fromkeys(map(absolute, [path] if isinstance(path, str | os.PathLike) else path)))


def images_if_needed(source: Source, images: StrPath | None) -> Path | None:
    """For a set among several: its images lie in their own usual place, or else in ``images``."""
    try:
        is_needed = images and not any(Path(image).is_file() for image in read_source(source, None).labelled.paths)
    except UserError:
        is_needed = True
    return absolute(images) if images and is_needed else None


def join_sets(parts: Sequence[Any]) -> LabelledSet:
    if isinstance(parts[0], DetectionSet):
        return DetectionSet.join(parts)
    return parts[0] if len(parts) == 1 else ClassificationSet.join(parts).without_repeats()


def _read(
    path: Paths, images: StrPath | None, split: str | None, task: Task, missing_labels: str, validation: bool
) -> list[Any]:
    layouts = {one: find_layout(one, task) for one in as_paths(path)}
    are_several, is_scored = len(layouts) > 1, split in ("val", "test")
    if is_scored:
        layouts = {one: layout for one, layout in layouts.items() if split in layout.sources} or layouts
    parts = []
    for one, layout in layouts.items():
        if layout.task != task:
            raise UserError(layout.doubt or f"{one}: {_WRONG_TASK[task]}.")
        source = source_of(layout, split, one)
        folder = images_if_needed(source, images) if are_several else None if images is None else absolute(images)
        if missing_labels != AS_FORMAT_1:
            compare_rivals(layout, folder)
        reading = read_part(layout, source, folder, missing_labels, validation or is_scored)
        problems = [*reading.findings.problems, *reading.findings.disputes]
        if errors := [problem for problem in problems if problem.severity == "error"]:
            raise FaultyLabels(errors, reading.labelled)
        parts.append(reading.labelled)
    return parts
