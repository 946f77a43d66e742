"""The training, validation and hard images of a classification recipe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from mmconsistent.classification.corruption import long_tail, with_wrong_labels
from mmconsistent.classification.hard_set import poorest_photos
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.data_root import below, each
from mmconsistent.data.formats import has_split, read_classification
from mmconsistent.data.formats.source import Task
from mmconsistent.data.images import PathList, find_images
from mmconsistent.data.pixel_range import checked_range
from mmconsistent.data.splits import split_hash
from mmconsistent.data.splitter import Splitter, Unlabeled
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.data.submission import read_label_numbers
from mmconsistent.engine.checks import check_count, check_range
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.registry import DATA
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError

MAX_HARD_SHARE = 0.05  # a count meant for a large set must not empty a small one


@DATA.register_module(name=["ClassificationData", "ContrastiveData"])
class ClassificationData(TaskData):
    """Images with a class each, in Kaggle's layout or in class folders. Paths are below ``root``, or absolute.

    Args:
        image_size: Images are stretched to a square of this side.
        train, val: A label file or folder each, or several, which are joined by class name. No ``train`` means
            ``root``. No ``val`` takes the part of ``train`` named ``val_split``, or else holds out a stratified fold.
        train_images, val_images: The folders of the images, where they are not in a usual place.
        unlabeled: Folders of images without labels, for the batches that take them.
        val_split: "test" scores the test part instead of the validation part.
        folds, fold: The fold to hold out, counted from 0. ``folds=None`` holds out about a fifth, as for detection.
        hard_images: This many of the most blurred or overexposed training images, at most 5%, become the hard set.
        hard_list: A text file that names further training images for it, such as occluded ones, one a line.
        drop_val_copies: Whether to search the training images for copies of validation images and leave those out.
        pixel_range: The values that are black and white in deep images. None finds them in the training images.
        imbalance, wrong_labels: For experiments: thin the training classes down to this ratio of the largest to the
            smallest, and give this share of the training images another class.
    """

    labels_for: Task | None = "classification"  # decides where a folder has both boxes and classes
    layout = "train.csv and train_images/, as on Kaggle, or a folder of images for each class"

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        train: str | Sequence[str] | None = None,
        val: str | Sequence[str] | None = None,
        train_images: str | None = None,
        val_images: str | None = None,
        val_split: str = "val",
        folds: int | None = 5,
        fold: int = 0,
        hard_images: int = 0,
        hard_list: str | None = None,
        drop_val_copies: bool = True,
        imbalance: float | None = None,
        wrong_labels: float = 0.0,
        classes: Sequence[str] | None = None,
        pixel_range: Sequence[float] | None = None,
        unlabeled: str | Sequence[str] | None = None,
    ) -> None:
        check_count("data.image_size", image_size, 16)
        check_count("data.hard_images", hard_images, 0)
        check_range("data.imbalance", 1 if imbalance is None else imbalance, 1)
        check_range("data.wrong_labels", wrong_labels, 0, 1)
        self.root, self.image_size = Path(root), image_size
        self.train, self.val, self.train_images, self.val_images = train or "", val, train_images, val_images
        self.val_split, self.folds, self.fold = val_split, folds, fold
        self.hard_images, self.hard_list, self.drop_val_copies = hard_images, hard_list, drop_val_copies
        self.imbalance, self.wrong_labels = imbalance, wrong_labels
        self._classes, self.unlabeled = classes, unlabeled
        if pixel_range is not None:
            self.pixel_range = checked_range(pixel_range)

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self._classes) if self._classes else self.splitter.classes

    def training_images(self) -> Sequence[str]:
        return self.splitter.labeled.paths

    @cached_property
    def train_set(self) -> ClassificationSet:
        train = self._samples(self.splitter.labeled)
        if len(np.unique(train.labels)) < 2:
            raise UserError(
                f"Training needs images of at least two classes, but has {len(train)} images of "
                f"{len(np.unique(train.labels))}.{self.splitter.remarks()}"
            )
        if self.imbalance is not None:
            train = train.subset(long_tail(train.labels, self.imbalance))
        return replace(train, labels=with_wrong_labels(train.labels, self.wrong_labels, len(self.classes)))

    @cached_property
    def val_set(self) -> ClassificationSet:
        if not len(val := self._samples(self.splitter.val)):
            raise UserError("The validation set is empty.")
        return val

    @cached_property
    def hard_set(self) -> ClassificationSet | None:
        return None if self.splitter.hard is None else self._samples(self.splitter.hard)

    @property
    def unlabeled_paths(self) -> PathList:
        """Without the validation images, their copies and their neighbours."""
        return self.splitter.unlabeled.paths

    @cached_property
    def class_counts(self) -> np.ndarray:
        """(C,) training images."""
        return np.bincount(self.train_set.labels, minlength=len(self.classes))

    @cached_property
    def label_numbers(self) -> list[int]:
        """Each class's number in the CSV, for Kaggle's submission; or its position, where the labels have none."""
        sets = [self.root / path for path in (*each(self.train), *each(self.val))]
        return read_label_numbers(next(filter(Path.exists, sets), self.root), self.classes)

    def split_hash(self) -> str:
        return split_hash(
            self.train_set, self.val_set, self.hard_set, *([self.unlabeled_paths] if self.unlabeled else [])
        )

    def stored_split(self) -> StoredSplit:
        return self.splitter.stored

    def describe_val(self) -> str:
        return self.splitter.describe_val()

    def describe(self) -> str:
        hard = "" if self.hard_set is None else f", {len(self.hard_set):,} hard"
        unlabeled = f", {len(self.unlabeled_paths):,} unlabelled" if self.unlabeled else ""
        return (
            f"{len(self.train_set):,} training{unlabeled}{hard} and {len(self.val_set):,} validation images"
            f"{self.splitter.origin}, {len(self.classes)} classes.{self.splitter.remarks()}"
        )

    @cached_property
    def splitter(self) -> Splitter:
        has_val = (
            self.val is not None
            or self.val_split != "val"
            or has_split(self._existing(self.train), "val", self.labels_for)
        )
        read_train = partial(self._read, self.train, self.train_images, None)
        return Splitter(
            self.history,
            read_train,
            self._read_val if has_val else None,
            self._read_unlabeled if self.unlabeled else None,
            search=self.drop_val_copies,
            **self._rules(),
        )

    def _read_unlabeled(self) -> Unlabeled:
        folders = self._existing(self.unlabeled or "")
        return Unlabeled.of(list(dict.fromkeys(path for folder in folders for path in find_images(folder))))

    def _rules(self) -> dict[str, Any]:
        return {
            "folds": None if self.folds is None else (self.folds, self.fold),
            "pick_hard": self._pick_hard if self.hard_images or self.hard_list else None,
            "more_settings": {"hard_images": self.hard_images},
        }

    def _samples(self, part: Any) -> ClassificationSet:
        return replace(part.with_classes(self.classes), pixel_range=self.pixel_range)

    def _pick_hard(self, pool: ClassificationSet) -> np.ndarray:
        positions = np.zeros(0, np.int64)
        if self.hard_images:
            positions = poorest_photos(pool, min(self.hard_images, int(MAX_HARD_SHARE * len(pool))))
        return positions if self.hard_list is None else np.union1d(positions, self._listed(self.hard_list, pool))

    def _listed(self, list_file: str, pool: ClassificationSet) -> np.ndarray:
        """Positions in the pool. A listed image that this fold validates on stays where it is."""
        lines = self._existing(list_file)[0].read_text(encoding="utf-8-sig", errors="replace").splitlines()
        endings = tuple(f"/{PureWindowsPath(line.strip()).as_posix().lstrip('/')}" for line in lines if line.strip())
        paths = [Path(path).as_posix() for path in (*self.splitter.listed.paths, *self.splitter.val.paths)]
        if unknown := [ending for ending in endings if not any(path.endswith(ending) for path in paths)]:
            raise UserError(f"{self.root / list_file} names '{unknown[0][1:]}', which is not a labelled image.")
        return np.flatnonzero([Path(path).as_posix().endswith(endings) for path in pool.paths])

    def _read_val(self, missing_labels: str) -> Any:
        if self.val is None:
            return self._read(self.train, self.val_images or self.train_images, self.val_split, missing_labels)
        split = self.val_split if has_split(self._existing(self.val), self.val_split, self.labels_for) else None
        return self._read(self.val, self.val_images, split, missing_labels, scored=True)

    def _read(
        self,
        labels: str | Sequence[str],
        images: str | None,
        split: str | None,
        missing_labels: str,
        scored: bool = False,
    ) -> Any:
        folder = self._existing(images)[0] if images else None
        return self._read_set(self._existing(labels), folder, split, missing_labels=missing_labels, validation=scored)

    def _read_set(self, labels: list[Path], images: Path | None, split: str | None, **options: Any) -> Any:
        return read_classification(labels, images, split=split, missing_labels=options["missing_labels"])

    def _existing(self, relative: str | Sequence[str]) -> list[Path]:
        settings = self.train, self.train_images, self.val, self.val_images, self.hard_list, self.unlabeled
        return below(self.root, relative, [path for paths in settings for path in each(paths)], self.layout)
