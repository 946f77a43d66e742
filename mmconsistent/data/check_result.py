"""What a check found, as text, as JSON and as a contact sheet."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path
from textwrap import wrap
from typing import Any

import numpy as np
from PIL import Image

from mmconsistent.data.box_sizes import SIZES, box_sizes
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.drawing import MIN_LONG_SIDE, contact_sheet, draw_boxes
from mmconsistent.data.formats.layout import location
from mmconsistent.data.formats.source import FORMAT_NAMES, LabelledSet, Reading, Source
from mmconsistent.data.images import StrPath, UnreadableImage, read_image
from mmconsistent.data.outputs import save_picture
from mmconsistent.data.problems import Problem

SHEET_PICTURES = 16
_SAME_MESSAGE_LIMIT = 10  # files listed with one message, such as "missing", before the rest are counted
_CAPTIONED_BOXES = 30  # on a more crowded picture, each class is named once


@dataclass(frozen=True)
class Origin:
    """Where the labels of a split, or of a part of it, were read."""

    split: str
    path: str
    format: str
    are_predictions: bool
    images: int
    as_background: int  # of those, the images without labels that were taken to show no object

    @classmethod
    def of(cls, split: str, source: Source, reading: Reading, are_predictions: bool) -> "Origin":
        path, name = str(location({None: source})), FORMAT_NAMES[source.kind]
        return cls(split, path, name, are_predictions, len(reading.labelled), reading.as_background)


@dataclass(frozen=True)
class CheckResult:
    splits: Mapping[str, LabelledSet]  # the training set first; boxes are upright where the image is readable
    unlabeled: int | None  # how many unlabelled images there are for training, if any were given or found
    problems: tuple[Problem, ...]
    origins: tuple[Origin, ...] = ()
    not_read: Mapping[str, str] = field(default_factory=dict)  # the reason for each file or folder

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.severity == "error"]

    @property
    def is_detection(self) -> bool:
        return isinstance(next(iter(self.splits.values())), DetectionSet)

    def to_json(self) -> dict[str, Any]:
        """Plain values: the counts over all splits, those of each split, and every problem."""
        return {
            "task": "detection" if self.is_detection else "classification",
            **self._counts(*self.splits.values()),
            "splits": {
                name: {**self._counts(own), "unlabeled": len(own.unlabeled)} for name, own in self.splits.items()
            },
            **({"box_sizes": self._box_sizes()} if self.is_detection else {}),
            "read": [asdict(origin) for origin in self.origins],
            "not_read": [{"file": file, "reason": reason} for file, reason in self.not_read.items()],
            "unlabeled": self.unlabeled,
            "problems": [asdict(problem) for problem in self.problems],
        }

    def summary(self) -> str:
        """What was read, a table of counts, the problems by file with errors first, and the verdict."""
        errors, warnings = len(self.errors), len(self.problems) - len(self.errors)
        verdict = f"{errors} error{'s' * (errors != 1)}, {warnings} warning{'s' * (warnings != 1)}."
        blocks = [
            self._origin_lines(),
            self._table(),
            self._size_table(),
            list(self._notes()),
            list(self._problem_lines()),
        ]
        blocks.append([verdict if self.problems else "No problems found."])
        return "\n\n".join("\n".join(map(_harmless, lines)) for lines in blocks if lines)

    def _counts(self, *sets: LabelledSet) -> dict[str, Any]:
        classes: Counter[str] = Counter()
        for labelled in sets:
            classes.update(class_counts(labelled))
        boxes = {"without_boxes": sum(map(without_boxes, sets)), "boxes": classes.total()} if self.is_detection else {}
        return {"images": sum(map(len, sets)), **boxes, "classes": dict(classes)}

    def _origin_lines(self) -> list[str]:
        lines = [
            f"Read {'' if own.split == 'all' else own.split + ' from '}{_short_path(own.path)} "
            f"({own.format}{', predictions of a model' * own.are_predictions})"
            for own in self.origins
        ]
        unread = [f"Not read: {_short_path(file)} ({reason})" for file, reason in self.not_read.items()]
        if len(unread) > _SAME_MESSAGE_LIMIT:
            unread[_SAME_MESSAGE_LIMIT:] = [
                f"Not read: {len(unread) - _SAME_MESSAGE_LIMIT:,} more (`check --json` lists them)"
            ]
        return lines + unread

    def _notes(self) -> Iterator[str]:
        """What became of the images without labels."""
        for name, labelled in self.splits.items():
            if count := sum(origin.as_background for origin in self.origins if origin.split == name):
                yield f"{name}: images without labels are taken to show no object ({count:,})."
            if labelled.unlabeled:
                use = "are left out of the scores" if name in ("val", "test") else "count as unlabelled"
                advice = " If they show no object, add --missing-labels background." * self.is_detection
                yield f"{name}: images without labels {use} ({len(labelled.unlabeled):,}).{advice}"

    def _table(self) -> list[str]:
        counts = [self._counts(labelled) for labelled in self.splits.values()]
        rows = [["", *self.splits]]
        titles = {"images": "labelled images", "without_boxes": "  without boxes", "boxes": "boxes"}
        rows += [[titles[key], *(f"{count[key]:,}" for count in counts)] for key in titles if key in counts[0]]
        for name in self._counts(*self.splits.values())["classes"]:
            rows.append([f"  {name}", *(f"{count['classes'].get(name, 0):,}" for count in counts)])
        unlabeled = [len(labelled.unlabeled) for labelled in self.splits.values()]
        rows.append(
            ["unlabelled images", *(f"{count:,}" for count in [self.unlabeled or unlabeled[0], *unlabeled[1:]])]
        )
        return _aligned(rows, 11)

    def _box_sizes(self) -> dict[str, dict[str, Any]]:
        return box_sizes([labelled for labelled in self.splits.values() if isinstance(labelled, DetectionSet)])

    def _size_table(self) -> list[str]:
        if not self.is_detection or not (sizes := self._box_sizes()):
            return []
        rows = [["box sides in px", "min", "median", "max", "of image", *SIZES]]
        for name, own in sizes.items():
            share = "-" if own["median_share"] is None else f"{own['median_share']:.1%}"
            sides = (f"{own[key]:,.0f}" for key in ("min", "median", "max"))
            rows.append([f"  {name}", *sides, share, *(f"{own[size]:,}" for size in SIZES)])
        return _aligned(rows, 9)

    def _problem_lines(self) -> Iterator[str]:
        seen: Counter[tuple[str, str]] = Counter()
        for problem in sorted(self.problems, key=lambda problem: (problem.severity, problem.file)):
            kind = problem.severity, problem.message.partition(", as ")[0]  # without the name of a file's twin
            seen[kind] += 1
            if seen[kind] <= _SAME_MESSAGE_LIMIT:
                yield f"{problem.severity}: {_short_path(problem.file)}: {problem.message}"
        for (severity, message), times in seen.items():
            if times > _SAME_MESSAGE_LIMIT:
                yield f"{severity}: {times - _SAME_MESSAGE_LIMIT:,} more files (`check --json` lists them): {message}"


def _aligned(rows: list[list[str]], cell_width: int) -> list[str]:
    width = max(len(row[0]) for row in rows)
    return [row[0].ljust(width) + "".join(cell.rjust(cell_width) for cell in row[1:]) for row in rows]


def class_counts(labelled: LabelledSet) -> dict[str, int]:
    """Boxes per class for detection, images per class for classification."""
    counts = np.bincount(labelled.labels, minlength=len(labelled.classes))
    return dict(zip(labelled.classes, counts.tolist(), strict=True))


def without_boxes(labelled: LabelledSet) -> int:
    return int((np.diff(labelled.offsets) == 0).sum()) if isinstance(labelled, DetectionSet) else 0


def write_contact_sheet(result: CheckResult, path: StrPath) -> bool:
    """Draws images that have problems, then examples of each class. Returns False when no image is readable."""
    tiles = list(islice(_tiles(result), SHEET_PICTURES))
    if tiles:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        save_picture(contact_sheet([picture for picture, _ in tiles], [caption for _, caption in tiles]), Path(path))
    return bool(tiles)


def _tiles(result: CheckResult) -> Iterator[tuple[Image.Image, str]]:
    messages = defaultdict(list)
    for problem in result.problems:
        messages[problem.file].append(problem.message)
    unusable = {problem.file for problem in result.errors}
    flagged, examples = [], []  # of (split, position)
    for name, labelled in result.splits.items():
        paths = list(labelled.paths)
        is_usable = np.array([path not in unusable for path in paths], bool)
        flagged += [(name, index) for index, path in enumerate(paths) if is_usable[index] and path in messages]
        owners = labelled.owners if isinstance(labelled, DetectionSet) else np.arange(len(labelled))
        for label in range(len(labelled.classes)):
            members = np.random.RandomState(label).permutation(owners[(labelled.labels == label) & is_usable[owners]])
            examples.append([(name, index) for index in members[:SHEET_PICTURES].tolist()])
    in_turn = filter(None, chain.from_iterable(zip_longest(*examples)))
    colours = {name: label for label, name in enumerate(result.to_json()["classes"])}
    for name, index in dict.fromkeys(chain(flagged[: SHEET_PICTURES * 3 // 4], in_turn)):
        labelled = result.splits[name]
        title = f"{name}: {Path(labelled.paths[index]).name}"
        try:
            if isinstance(labelled, DetectionSet):
                picture = _with_boxes(labelled, index, colours)
            else:
                picture = _small(labelled.read(index, MIN_LONG_SIDE))
                title = f"{labelled.classes[labelled.labels[index]]} | {title}"
        except UnreadableImage:
            continue
        yield picture, "\n".join([title, *wrap("; ".join(messages.get(labelled.paths[index], [])), 56, max_lines=2)])


def _with_boxes(detections: DetectionSet, index: int, colours: Mapping[str, int]) -> Image.Image:
    picture = _small(read_image(detections.paths[index], min_long_side=MIN_LONG_SIDE))
    span = detections.span(index)
    boxes = detections.boxes[span] * np.tile(np.divide(picture.size, detections.sizes[index]), 2)
    names = [detections.classes[label] for label in detections.labels[span]]
    is_crowded = len(names) > _CAPTIONED_BOXES
    captions = ["" if is_crowded and names.index(name) < row else name for row, name in enumerate(names)]
    return draw_boxes(picture, boxes, captions, [colours[name] for name in names])


def _small(image: np.ndarray) -> Image.Image:
    picture = Image.fromarray(image)
    picture.thumbnail((MIN_LONG_SIDE, MIN_LONG_SIDE))
    return picture


def _short_path(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}{os.sep}")


def _harmless(line: str) -> str:
    """Control characters in names must not reach a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
