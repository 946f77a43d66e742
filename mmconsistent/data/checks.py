"""Finding everything that is wrong with a data set before training does."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np

from mmconsistent.data.check_result import CheckResult, LabelledSet, class_counts, write_contact_sheet
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet, box_areas
from mmconsistent.data.duplicates import decoded_ahead, match_copies, thumbnail
from mmconsistent.data.formats import Paths, as_paths, choose_source, read_source
from mmconsistent.data.formats.files import absolute, children
from mmconsistent.data.formats.layout import Source, Task, find_sources
from mmconsistent.data.frames import FRAME_TOLERANCE
from mmconsistent.data.images import IMAGE_SUFFIXES, PathList, StrPath, UnreadableImage, find_images
from mmconsistent.data.problems import FaultyLabels, Problem
from mmconsistent.errors import UserError

__all__ = ["CheckResult", "Problem", "check_path", "check_sets", "write_contact_sheet"]


def check_path(
    path: Paths,
    images: StrPath | None = None,
    val: StrPath | None = None,
    unlabeled: StrPath | None = None,
    *,
    missing_labels: str = "auto",
    task: Task | None = None,
) -> CheckResult:
    """Reads and checks every split at a path. Records that cannot be read are listed, and the rest is checked."""
    found_at = [find_sources(one, task) for one in as_paths(path)]
    unsplit = "all" if val is None and all(None in own for own in found_at) else "train"
    sources = defaultdict(list)
    for own in found_at:
        for split, source in own.items():
            sources[split or unsplit].append(source)
    if val is not None:
        task = next(iter(sources.values()))[0].task
        sources["val"] = [choose_source(val, "val" if "val" in find_sources(absolute(val), task) else None, task)]
        if sources["val"][0].task != task:
            raise UserError(f"{val} holds {sources['val'][0].task} labels, but {path} holds {task} labels.")
    unlabeled_paths = None if unlabeled is None else find_images(unlabeled)
    splits: dict[str, LabelledSet] = {}
    faults: list[Problem] = []
    for name, own_sources in sources.items():
        is_separate = name == "val" and val is not None  # its images may have their own place
        parts = []
        for source in own_sources:
            options = (missing_labels, name in ("val", "test"))
            part, own_faults = _read_what_can_be(source, None if is_separate else images, *options)
            if is_separate and images is not None and not any(Path(image).is_file() for image in part.paths):
                part, own_faults = _read_what_can_be(source, images, *options)
            parts.append(part)
            faults += own_faults
        splits[name] = parts[0] if len(parts) == 1 else type(parts[0]).join(parts)
    result = check_sets(splits, unlabeled_paths)
    # When nothing could be read, the faults are the whole story.
    found = [] if faults and not any(map(len, splits.values())) else result.problems
    return replace(result, problems=(*faults, *found, *_unlisted_images(splits, unlabeled_paths)))


def check_sets(splits: Mapping[str, LabelledSet], unlabeled: PathList | None = None) -> CheckResult:
    """Checks sets by name; the one called "train", or else the first, is the training set. Decodes every image."""
    problems: list[Problem] = []
    upright: dict[str, LabelledSet] = {}
    for name, labelled in sorted(splits.items(), key=lambda item: item[0] != "train"):
        problems += unreadable_images(labelled.paths)
        if isinstance(labelled, DetectionSet):
            stated = labelled
            labelled, frame_problems = stated.upright_where_possible()
            problems += [*frame_problems, *_changed_frames(stated, labelled), *_box_problems(labelled)]
        problems += _repeated_images(labelled)
        upright[name] = labelled
    problems += [*_class_problems(upright), *_overlaps(upright)]
    if unlabeled is not None:
        problems += _unlabeled_problems(unlabeled, upright)
    return CheckResult(upright, None if unlabeled is None else len(unlabeled), tuple(dict.fromkeys(problems)))


def _read_what_can_be(
    source: Source, images: StrPath | None, missing_labels: str, validation: bool
) -> tuple[LabelledSet, Sequence[Problem]]:
    try:
        return read_source(source, images, missing_labels, validation), ()
    except FaultyLabels as error:
        return error.readable, error.problems


def unreadable_images(paths: PathList) -> Iterator[Problem]:
    for path in decoded_ahead(list(dict.fromkeys(paths))):
        try:
            thumbnail(path)
        except UnreadableImage as error:
            yield Problem("error", path, error.reason)


def _changed_frames(stated: DetectionSet, upright: DetectionSet) -> Iterator[Problem]:
    for index in np.flatnonzero((stated.sizes > 0).all(axis=1) & (stated.sizes != upright.sizes).any(axis=1)):
        sizes = "the labels say {}x{}, but the upright image is {}x{}".format(
            *stated.sizes[index], *upright.sizes[index]
        )
        yield Problem("warning", stated.paths[int(index)], f"{sizes}; see that the boxes are on their objects")


def _box_problems(detections: DetectionSet) -> Iterator[Problem]:
    owners, clipped = detections.owners, detections.clipped_boxes()
    is_empty = box_areas(detections.boxes) <= 0
    is_outside = ~is_empty & (box_areas(clipped) <= 0)
    overshoots = ~is_empty & ~is_outside & (np.abs(clipped - detections.boxes) > FRAME_TOLERANCE).any(axis=1)
    is_repeat = np.ones(len(owners), bool)
    is_repeat[np.unique(np.c_[owners, detections.labels, detections.boxes], axis=0, return_index=True)[1]] = False
    for mask, fault in (
        (is_empty, "is empty or has its corners swapped, and is left out"),
        (is_outside, "lies outside the image, and is left out"),
        (overshoots, "reaches beyond the image"),
        (is_repeat, "is there twice"),
    ):
        for row in np.flatnonzero(mask):
            corners = ", ".join(f"{value:g}" for value in detections.boxes[row])
            message = f"the '{detections.classes[detections.labels[row]]}' box ({corners}) {fault}"
            yield Problem("warning", detections.paths[owners[row]], message)


def _repeated_images(labelled: LabelledSet) -> Iterator[Problem]:
    if not isinstance(labelled, ClassificationSet) or labelled.crops is None:
        for path, times in Counter(labelled.paths).items():
            if times > 1:
                yield Problem("warning", path, f"the image is listed {times} times, each with its own labels")


def _class_problems(splits: Mapping[str, LabelledSet]) -> Iterator[Problem]:
    training_name, training = next(iter(splits.items()))
    is_detection = isinstance(training, DetectionSet)
    unit = "boxes" if is_detection else "images"
    for name, labelled in splits.items():
        usable = labelled.without_empty_boxes() if isinstance(labelled, DetectionSet) else labelled
        present = [class_name for class_name, count in class_counts(usable).items() if count]
        if not present:
            yield Problem("warning" if name == "test" else "error", name, f"there are no {unit}")
        elif absent := [class_name for class_name in training.classes if class_name not in present]:
            yield Problem("warning", name, f"no {unit} of {_quoted(absent)}")
        if unknown := [class_name for class_name in present if class_name not in training.classes]:
            message = f"{_quoted(unknown)}: not among the classes of {training_name}"
            yield Problem("warning" if name == "test" else "error", name, message)
    if not is_detection and len(np.unique(training.labels)) == 1:
        yield Problem("error", training_name, "all images have one class; classification needs at least two")
    spellings = defaultdict(list)
    for class_name in training.classes:
        spellings[re.sub(r"[\s_.]", "", unicodedata.normalize("NFKC", class_name)).casefold()].append(class_name)
    for names in spellings.values():
        if len(names) > 1:
            yield Problem("warning", training_name, f"{_quoted(names)} are separate classes; is that a typing slip?")


def _quoted(names: list[str]) -> str:
    return ", ".join(map(repr, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")


def _overlaps(splits: Mapping[str, LabelledSet]) -> Iterator[Problem]:
    for (name, labelled), (other_name, other) in combinations(splits.items(), 2):
        yield from _copies(labelled.paths, name, other.paths, other_name)


def _copies(paths: PathList, name: str, others: PathList, other_name: str) -> Iterator[Problem]:
    for path, match in zip(paths, match_copies(paths, others).tolist(), strict=True):
        if match >= 0:
            alias = "" if others[match] == path else f", as {others[match]}"
            yield Problem("warning", path, f"this {name} image is also in {other_name}{alias}")


def _unlabeled_problems(unlabeled: PathList, splits: Mapping[str, LabelledSet]) -> Iterator[Problem]:
    if not unlabeled:
        yield Problem("warning", "unlabeled", "there are no images")
    yield from (replace(problem, severity="warning") for problem in unreadable_images(unlabeled))
    for name in list(splits)[1:]:
        yield from _copies(unlabeled, "unlabelled", splits[name].paths, name)


def _unlisted_images(splits: Mapping[str, LabelledSet], unlabeled: PathList | None) -> Iterator[Problem]:
    labelled = {path for part in splits.values() for path in part.paths}
    known = labelled.union(unlabeled or ())
    for folder in sorted({Path(path).parent for path in labelled}):
        if unlisted := [image.name for image in children(folder, *IMAGE_SUFFIXES) if str(image) not in known]:
            message = f"the labels leave out {len(unlisted)} of the images here, such as {unlisted[0]}"
            yield Problem("warning", str(folder), message)
