"""Finding everything that is wrong with a data set before training does."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmconsistent.data.accounting import account_for
from mmconsistent.data.check_result import CheckResult, Origin, class_counts, write_contact_sheet
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet, box_areas
from mmconsistent.data.duplicates import match_copies
from mmconsistent.data.formats import Paths, as_paths, images_if_needed, join_sets, source_of
from mmconsistent.data.formats.files import SPLITS, absolute
from mmconsistent.data.formats.layout import Layout, find_layout
from mmconsistent.data.formats.locate import images_beside
from mmconsistent.data.formats.reading import AS_FORMAT_1, read_part
from mmconsistent.data.formats.rivals import compare_rivals
from mmconsistent.data.formats.source import LabelledSet, Reading, Source, Task
from mmconsistent.data.frames import FRAME_TOLERANCE, frame_is_unknown
from mmconsistent.data.images import PathList, StrPath, UnreadableImage, find_images, read_header, unread_parts
from mmconsistent.data.problems import Problem
from mmconsistent.data.thumbnails import unreadable
from mmconsistent.errors import UserError

__all__ = ["CheckResult", "Problem", "check_path", "check_sets", "write_contact_sheet"]

_UNKNOWN_FRAME = (
    "the photo has an EXIF rotation, and its labels do not say whether the labelling tool applied it; the boxes are "
    "read on the upright photo. If they miss their objects on the contact sheet, remove the photo's orientation tag"
)


class _Part(NamedTuple):
    name: str  # of the split
    layout: Layout
    source: Source
    images: Path | None


def check_path(
    path: Paths,
    images: StrPath | None = None,
    val: Paths | None = None,
    unlabeled: Paths | None = None,
    *,
    missing_labels: str = "auto",
    task: Task | None = None,
) -> CheckResult:
    """Reads and checks every split at a path, or of several joined. Unreadable records are listed, and left out."""
    layouts = {one: find_layout(one, task) for one in as_paths(path)}
    parts = _parts(layouts, images, as_paths(val or []))
    problems: list[Problem] = []
    for layout in layouts.values():
        if layout.doubt and task != "classification":
            raise UserError(layout.doubt + " If the folders are the classes, add --task classification." * (not task))
    for part in {id(part.layout): part for part in parts if missing_labels != AS_FORMAT_1}.values():
        problems += compare_rivals(part.layout, part.images)
    pool = PathList(image for one in as_paths(unlabeled) for image in find_images(one)) if unlabeled else None

    by_split, origins, read = defaultdict(list), [], set(pool or ())
    for name, layout, source, folder in parts:
        reading = read_part(layout, source, folder, missing_labels, is_scored=name in ("val", "test"))
        by_split[name].append(reading.labelled)
        origins.append(Origin.of(name, source, reading, layout.is_prediction))
        problems += [*reading.findings.problems, *reading.findings.disputes, *_unknown_frames(reading)]
        read.update(map(str, reading.files), reading.labelled.paths, reading.labelled.unlabeled)
    splits = {name: join_sets(sets) for name, sets in by_split.items()}
    result = check_sets(splits, pool)
    if any(map(len, splits.values())) or all(problem.severity == "warning" for problem in problems):
        problems += result.problems  # when nothing could be read, the faults are the whole story
    problems += _unlisted_images(splits, read)
    read.update(problem.file for problem in problems)
    not_read: dict[str, str] = {}
    for one, layout in layouts.items():
        reasons, warnings = account_for(one, layout, read)
        not_read |= reasons
        problems += warnings
    return replace(result, problems=tuple(dict.fromkeys(problems)), origins=tuple(origins), not_read=not_read)


def _parts(layouts: Mapping[Path, Layout], images: StrPath | None, val: list[Path]) -> list[_Part]:
    (path, first), *_ = layouts.items()
    unsplit = "all" if not val and all(None in layout.sources for layout in layouts.values()) else "train"
    parts = []
    for layout in layouts.values():
        for split, source in layout.sources.items():
            folder = images_if_needed(source, images) if len(layouts) > 1 else absolute(images) if images else None
            if split != "val" or not val:
                parts.append(_Part(split or unsplit, layout, source, folder))
    val_layouts = {one: find_layout(one, first.task) for one in val}
    for one, layout in val_layouts.items():
        source = source_of(layout, "val" if "val" in layout.sources else None, one)
        parts.append(_Part("val", layout, source, images_if_needed(source, images)))
    for one, layout in (*layouts.items(), *val_layouts.items()):
        if layout.task != first.task:
            raise UserError(f"{one} holds {layout.task} labels, but {path} holds {first.task} labels.")
    return sorted(parts, key=lambda part: ("all", *SPLITS).index(part.name))


def check_sets(splits: Mapping[str, LabelledSet], unlabeled: PathList | None = None) -> CheckResult:
    """Checks sets by name; the one called "train", or else the first, is the training set. Decodes every image."""
    problems: list[Problem] = []
    upright: dict[str, LabelledSet] = {}
    for name, labelled in sorted(splits.items(), key=lambda item: item[0] != "train"):
        problems += [*unreadable_images(labelled.paths), *_partly_read_images(labelled.paths)]
        if isinstance(labelled, DetectionSet):
            stated = labelled
            labelled, frame_problems = stated.upright_where_possible()
            problems += [*frame_problems, *_changed_frames(stated, labelled), *_box_problems(labelled)]
        problems += _repeated_images(labelled)
        upright[name] = labelled
    problems += [*_class_problems(upright), *_overlaps(upright)]
    if unlabeled is not None and not unlabeled:
        problems.append(Problem("warning", "unlabeled", "there are no images"))
    own = next(iter(upright.values())).unlabeled if next(iter(upright)) not in ("val", "test") else ()
    if pool := PathList(dict.fromkeys([*own, *(unlabeled or ())])):
        problems += _unlabeled_problems(pool, upright)
    return CheckResult(upright, len(pool) if pool or unlabeled is not None else None, tuple(dict.fromkeys(problems)))


def unreadable_images(paths: PathList) -> Iterator[Problem]:
    return (Problem("error", path, reason) for path, reason in unreadable(paths).items())


def _partly_read_images(paths: PathList) -> Iterator[Problem]:
    for path in paths:
        with suppress(UnreadableImage):
            if message := unread_parts(path):
                yield Problem("warning", path, message)


def _unknown_frames(reading: Reading) -> Iterator[Problem]:
    if isinstance(labelled := reading.labelled, DetectionSet):
        for index in np.flatnonzero(np.diff(labelled.offsets)).tolist():
            size = labelled.sizes[index].tolist()
            with suppress(UnreadableImage):
                header = read_header(labelled.paths[index])
                if header.orientation > 1 and (
                    not reading.states_sizes or frame_is_unknown(labelled.boxes[labelled.span(index)], size, header)
                ):
                    yield Problem("warning", labelled.paths[index], _UNKNOWN_FRAME)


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
    yield from (replace(problem, severity="warning") for problem in unreadable_images(unlabeled))
    for name in list(splits)[1:]:
        yield from _copies(unlabeled, "unlabelled", splits[name].paths, name)


def _unlisted_images(splits: Mapping[str, LabelledSet], known: set[str]) -> Iterator[Problem]:
    by_folder = defaultdict(list)
    for image in images_beside(path for part in splits.values() for path in part.paths):
        if image not in known:
            by_folder[Path(image).parent].append(Path(image).name)
    for folder, names in by_folder.items():
        yield Problem(
            "warning", str(folder), f"the labels leave out {len(names):,} of the images here, such as {names[0]}"
        )
