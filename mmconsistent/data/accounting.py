"""Which files of a data set's folder were not read, and why."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from mmconsistent.data.formats.files import has_yolo_line
from mmconsistent.data.formats.layout import Layout, location
from mmconsistent.data.formats.source import FORMAT_NAMES
from mmconsistent.data.formats.survey import PER_IMAGE_SUFFIXES, Survey
from mmconsistent.data.problems import Problem


def account_for(path: Path, layout: Layout, read: Collection[str]) -> tuple[dict[str, str], list[Problem]]:
    """The reason for each path that was passed over, and a warning for label files that no split took.

    ``read`` holds the label files and images that were read.
    """
    reasons = {str(own): reason for own, reason in layout.passed_over.items()}
    reasons |= {str(location(rival)): "the same labels again" for rival in layout.rivals}
    kind = next(iter(layout.sources.values())).kind
    if path.is_file() and not (kind in ("data.yaml", "obj.data") and _all_below(path.parent, read)):
        return reasons, []
    survey = Survey(path if path.is_dir() else path.parent)
    others = [source for sources in layout.others for source in sources.values()]
    known = {*read, *(str(file) for source in others for file in (source.path, *source.label_files))}
    unread = [file for file in survey.files if str(file) not in known]
    per_image = {file for own in PER_IMAGE_SUFFIXES for file in survey.by_kind[own]}
    if layout.task == "detection":
        per_image.update(file for file in unread if file.suffix.lower() == ".txt" and has_yolo_line(file))
    repeats = [source.path.parent for source in others if source.kind in ("data.yaml", "obj.data")]
    lost = [file for file in unread if file in per_image and not any(map(file.is_relative_to, repeats))]
    warnings = [
        Problem("warning", own, f"{_counted(files, 'label file')} that no split of the {FORMAT_NAMES[kind]} set takes")
        for own, files in _by_folder(map(str, lost))
    ]
    unknown = (str(file) for file in unread if file not in per_image and file.suffix.lower() != ".txt")
    for own, files in _by_folder(file for file in unknown if file not in reasons):
        reasons.setdefault(own, f"{_counted(files, 'file')} without labels for this task")
    in_use = {file.rpartition("/")[0] for file in read}
    images = (image for image in survey.images if image not in read and image.rpartition("/")[0] not in in_use)
    by_top = defaultdict(list)
    for image in images:
        by_top[image.removeprefix(f"{survey.folder}/").partition("/")[0]].append(image)
    for files in by_top.values():
        reasons.setdefault(os.path.commonpath(files), f"{_counted(files, 'image')} without labels")
    return reasons, warnings


def _all_below(folder: Path, paths: Iterable[str]) -> bool:
    return all(path.startswith(f"{folder}/") for path in paths)


def _by_folder(paths: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """A few files go by their own names, and many by their folder's."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.rpartition("/")[0]].append(path)
    for folder, own in by_folder.items():
        yield from [(folder, own)] if len(own) > 3 else ((path, [path]) for path in own)


def _counted(paths: list[str], noun: str) -> str:
    if len(paths) == 1:
        return f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"
    return f"{len(paths):,} {noun}s, such as {Path(paths[0]).name},"
