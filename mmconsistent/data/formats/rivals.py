"""Comparing the labels that are read with the other candidates in their folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats.layout import Layout, location
from mmconsistent.data.formats.reading import read_source
from mmconsistent.data.formats.source import FORMAT_NAMES, LabelledSet, Sources
from mmconsistent.data.once import once
from mmconsistent.data.problems import Problem
from mmconsistent.errors import UserError


class _Image(NamedTuple):
    split: str | None
    labelled: LabelledSet
    position: int

    @property
    def path(self) -> str:
        return self.labelled.paths[self.position]


@once
def compare_rivals(layout: Layout, images: Path | None) -> list[Problem]:
    """Raises unless every other candidate only repeats labels that are read. Warns of a split that is not used."""
    if not layout.rivals:
        return []
    ours = list(_images(layout.sources, images))
    by_key = defaultdict(list)
    for image in ours:
        by_key[os.path.realpath(image.path)].append(image)
        by_key[Path(image.path).stem].append(image)
    are_present = any(Path(image.path).is_file() for image in ours)
    differences, warnings = [], []
    for rival in layout.rivals:
        compares_splits = "val" in layout.sources and None not in rival
        try:
            found = (_difference(image, by_key, are_present, compares_splits) for image in _images(rival, images))
            difference = next(filter(None, found), None)
        except UserError as error:
            difference = f"cannot be read ({str(error).rstrip('.')})"
        if difference:
            differences.append(f"\n  {_named(rival)}, which {difference}")
        elif "val" in rival and "val" not in layout.sources:
            message = "it has the same labels, with a validation part that is not used; give this path to use it"
            warnings.append(Problem("warning", str(location(rival)), message))
    if differences:
        raise UserError(
            f"There are several sets of labels here, and they differ:\n  {_named(layout.sources)}"
            f"{''.join(differences[:10])}\nGive the path of the one that you mean, or move the others away. "
            "To join sets, give each path."
        )
    return warnings


def _named(sources: Sources) -> str:
    return f"{location(sources)} ({FORMAT_NAMES[next(iter(sources.values())).kind]})"


def _images(sources: Sources, images: Path | None) -> Iterator[_Image]:
    for split, source in sources.items():
        labelled = read_source(source, images).labelled
        labelled = labelled.without_empty_boxes() if isinstance(labelled, DetectionSet) else labelled
        yield from (_Image(split, labelled, position) for position in range(len(labelled)))


def _difference(image: _Image, ours: dict[str, list[_Image]], are_present: bool, compares_splits: bool) -> str | None:
    """An image that is not on disk is known by its name alone."""
    path = Path(image.path)
    is_present = are_present and path.is_file()
    same = ours.get(os.path.realpath(path)) or ([] if is_present else ours.get(path.stem, []))
    if not same:
        is_empty = isinstance(own := image.labelled, DetectionSet) and not own.labels[own.span(image.position)].size
        return None if is_empty or (are_present and not is_present) else f"also labels {path.name}"
    if not any(_agree(image, other) for other in same):
        return f"labels {path.name} differently"
    if compares_splits and image.split != "train" and all(image.split != other.split for other in same):
        return f"puts {path.name} in {image.split}, not in {same[0].split}"
    return None


def _agree(image: _Image, other: _Image) -> bool:
    one, two = image.labelled, other.labelled
    if isinstance(one, DetectionSet) and isinstance(two, DetectionSet):
        return one.same_objects(image.position, two, other.position)
    assert isinstance(one, ClassificationSet)
    return one.classes[one.labels[image.position]] == two.classes[two.labels[other.position]]
