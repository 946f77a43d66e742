"""A run's split as its folder keeps it, and finding those files again in data that has grown or moved since."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile

import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList
from mmconsistent.data.outputs import write_text
from mmconsistent.data.problems import Problem, list_problems
from mmconsistent.data.trained_images import TrainedImages
from mmconsistent.errors import UserError

SPLIT_FILE, TRAINED_FILE = "split.json", "trained_images.npz"
FORMAT_VERSION = 1

Labelled = TypeVar("Labelled", DetectionSet, ClassificationSet)


@dataclass(frozen=True)
class StoredSplit:
    """The files of each part, in the order in which the run draws from them."""

    split_hash: str = ""
    classes: Sequence[str] = ()
    settings: dict[str, Any] = field(default_factory=dict)  # those that drew the split
    missing_labels: str = "auto"  # how the labels were read
    notes: dict[str, Any] = field(default_factory=dict)  # for the run's description
    labelled: dict[str, list[tuple[str, int]]] = field(default_factory=dict)  # by part: paths, and checksums
    unlabeled: list[tuple[str, int, int]] = field(default_factory=list)  # paths, with a width and height or 0
    trained: TrainedImages = field(default_factory=TrainedImages)

    @classmethod
    def load(cls, folder: Path) -> "StoredSplit | None":
        if not (folder / SPLIT_FILE).is_file():
            return None
        try:
            values = json.loads((folder / SPLIT_FILE).read_bytes())
            if (version := values.pop("format_version")) > FORMAT_VERSION:
                raise UserError(f"{folder / SPLIT_FILE} has format version {version}. Upgrade mmconsistent to open it.")
            return cls(**values, trained=TrainedImages.load(folder / TRAINED_FILE))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError, BadZipFile):
            return None  # the split is then drawn again, and checked against the checkpoint

    def save(self, folder: Path) -> None:
        self.trained.save(folder / TRAINED_FILE)
        values = {"format_version": FORMAT_VERSION} | {
            key: value for key, value in vars(self).items() if key != "trained"
        }
        write_text(folder / SPLIT_FILE, json.dumps(values).replace('], ["', '],\n["') + "\n")

    def check_settings(self, settings: dict[str, Any]) -> None:
        if changed := [f"data.{key} was {value}" for key, value in self.settings.items() if settings.get(key) != value]:
            raise UserError(
                f"Cannot resume with another split: {'; '.join(changed)}. Repeat the first command's options."
            )

    def find(self, part: str, labelled: Labelled) -> tuple[Labelled, list[Problem]]:
        """A part's samples among today's, and those that are not as they were."""
        rows = self.labelled.get(part, [])
        listed = list(labelled.paths)
        paths = relocated([path for path, _ in rows], listed)
        wanted = set(paths)
        candidates = np.flatnonzero([path in wanted for path in listed])
        today = dict(zip(rows_of(labelled.subset(candidates)), candidates.tolist(), strict=True))
        present = {path for path, _ in today if Path(path).is_file()}
        positions, problems = [], []
        for path, (_, checksum) in zip(paths, rows, strict=True):
            if (path, checksum) in today:
                positions.append(today[path, checksum])
            else:
                fault = "the image or its labels changed" if path in present else "the image or its labels are missing"
                problems.append(Problem("error", path, fault))
        return labelled.subset(positions), list(dict.fromkeys(problems))

    def restore(self, part: str, labelled: Labelled) -> Labelled:
        found, problems = self.find(part, labelled)
        if problems and set(self.classes) - set(labelled.classes) and set(labelled.classes) - set(self.classes):
            raise UserError(f"Cannot resume: the classes changed: {list(self.classes)} -> {list(labelled.classes)}.")
        if problems:
            raise UserError(
                "Cannot resume: a run continues on the labelled images that it started with. Put them back, or start "
                f"a new run from this one's model with --init.\n{list_problems(problems)}"
            )
        return found

    def restore_unlabeled(self, listed: Sequence[str]) -> PathList:
        """A file that has gone keeps its place, so that batches stay as they were; training replaces it by another."""
        return PathList(relocated([row[0] for row in self.unlabeled], listed))


def rows_of(labelled: DetectionSet | ClassificationSet) -> list[tuple[str, int]]:
    """Each sample's path, with a checksum of its labels and its file's size."""
    names = np.array([zlib.crc32(ascii(name).encode()) for name in labelled.classes], np.float64)[labelled.labels]
    if isinstance(labelled, DetectionSet):
        values, offsets = np.column_stack([names, labelled.boxes, labelled.crowd]), labelled.offsets
    else:
        values = np.column_stack([names] if labelled.crops is None else [names, labelled.crops])
        offsets = np.arange(len(labelled) + 1)
    return [
        (path, zlib.crc32(values[start:stop].astype("<f8").tobytes(), _file_size(path) % 2**32))
        for path, start, stop in zip(labelled.paths, offsets[:-1], offsets[1:], strict=True)
    ]


def relocated(stored: Sequence[str], listed: Sequence[str]) -> list[str]:
    """The stored paths as they are now: the listed path with the longest ending in common, or else unchanged."""
    lost, unclaimed = set(stored) - set(listed), set(listed) - set(stored)
    moves: dict[str, str] = {}
    for depth in range(max((path.count(os.sep) for path in lost), default=0), 0, -1):
        old, new = _by_ending(lost, depth), _by_ending(unclaimed, depth)
        moves |= {old[ending]: new[ending] for ending in old.keys() & new.keys()}
        lost, unclaimed = lost - moves.keys(), unclaimed - set(moves.values())
    return [moves.get(path, path) for path in stored]


def _by_ending(paths: set[str], depth: int) -> dict[tuple[str, ...], str]:
    """The paths that their last ``depth`` names tell apart."""
    endings = {path: tuple(path.rsplit(os.sep, depth)[1:]) for path in paths}
    counts = Counter(endings.values())
    return {ending: path for path, ending in endings.items() if counts[ending] == 1}


def _file_size(path: str) -> int:
    return Path(path).stat().st_size if Path(path).is_file() else 0
