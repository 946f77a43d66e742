"""The training, validation and hard images of a classification recipe."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PureWindowsPath

import numpy as np

from mmconsistent.classification.checks import check_count, check_range
from mmconsistent.classification.corruption import long_tail, with_wrong_labels
from mmconsistent.classification.hard_set import poorest_photos
from mmconsistent.classification.submission import read_label_numbers
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.duplicates import find_copies
from mmconsistent.data.formats import has_split, read_classification
from mmconsistent.data.pixel_range import checked_range
from mmconsistent.data.splits import hold_out, split_hash, stratified_fold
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
        train, val: A label file or folder each. No ``train`` means ``root``. No ``val`` takes the part of ``train``
            named ``val_split``, and if there is none, holds out a stratified fold.
        train_images, val_images: The folders of the images, where they are not in a usual place.
        val_split: "test" scores the test part instead of the validation part.
        folds, fold: The fold to hold out, counted from 0. ``folds=None`` holds out about a fifth by file name instead,
            which stays put when images are added.
        hard_images: This many of the most blurred or overexposed training images, at most 5%, become the hard set.
        hard_list: A text file that names further training images for it, such as occluded ones, one a line.
        drop_val_copies: Whether to search the training images for copies of validation images and leave those out.
        pixel_range: The values that are black and white in deep images. None finds them in the training images.
        imbalance, wrong_labels: For experiments: thin the training classes down to this ratio of the largest to the
            smallest, and give this share of the training images another class.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        train: str | None = None,
        val: str | None = None,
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
        self._classes = classes
        if pixel_range is not None:
            self.pixel_range = checked_range(pixel_range)
        self._copies_left_out = 0

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self._classes) if self._classes else self._pool_and_held_out[0].classes

    def training_images(self) -> Sequence[str]:
        return self._pool_and_held_out[0].paths

    @cached_property
    def train_set(self) -> ClassificationSet:
        pool = self._as_model_sees(self._pool_and_held_out[0])
        train = pool.subset(np.setdiff1d(np.arange(len(pool)), self._hard_positions))
        scored = {*self.val_set.paths, *(() if self.hard_set is None else self.hard_set.paths)}
        photos = sorted(set(train.paths) - scored)
        copies = find_copies(photos, sorted(scored)) if self.drop_val_copies else np.zeros(len(photos), bool)
        allowed = {path for path, is_copy in zip(photos, copies, strict=True) if not is_copy}
        kept = np.array([path in allowed for path in train.paths], bool)
        train, self._copies_left_out = train.subset(kept), int((~kept).sum())
        if len(np.unique(train.labels)) < 2:
            raise UserError(
                f"Training needs images of at least two classes, but has {len(train)} images of "
                f"{len(np.unique(train.labels))}.{self._omissions()}"
            )
        if self.imbalance is not None:
            train = train.subset(long_tail(train.labels, self.imbalance))
        return replace(train, labels=with_wrong_labels(train.labels, self.wrong_labels, len(self.classes)))

    @cached_property
    def val_set(self) -> ClassificationSet:
        if self.val is not None:
            split = self.val_split if has_split(self._existing(self.val), self.val_split) else None
            val = self._read(self.val, self.val_images, split)
        elif self._has_val:
            val = self._read(self.train, self.val_images or self.train_images, self.val_split)
        else:
            val = self._pool_and_held_out[1]
        if not len(val):
            raise UserError("The validation set is empty.")
        return self._as_model_sees(val)

    @cached_property
    def hard_set(self) -> ClassificationSet | None:
        if not len(self._hard_positions):
            return None
        return self._as_model_sees(self._pool_and_held_out[0].subset(self._hard_positions))

    @cached_property
    def class_counts(self) -> np.ndarray:
        """(C,) training images."""
        return np.bincount(self.train_set.labels, minlength=len(self.classes))

    @cached_property
    def label_numbers(self) -> list[int]:
        """Each class's number in the CSV, for Kaggle's submission; or its position, where the labels have none."""
        labels = self.root / self.train
        return read_label_numbers(labels if labels.exists() else self.root / (self.val or ""), self.classes)

    def split_hash(self) -> str:
        return split_hash(self.train_set, self.val_set, self.hard_set)

    def describe(self) -> str:
        hard = "" if self.hard_set is None else f", {len(self.hard_set):,} hard"
        return (
            f"{len(self.train_set):,} training{hard} and {len(self.val_set):,} validation images"
            f"{'' if self._has_val else ' (held out from the labels)'}, {len(self.classes)} classes.{self._omissions()}"
        )

    @cached_property
    def _has_val(self) -> bool:
        return self.val is not None or self.val_split != "val" or has_split(self._existing(self.train), "val")

    @cached_property
    def _pool_and_held_out(self) -> tuple[ClassificationSet, ClassificationSet]:
        labelled = self._read(self.train, self.train_images, None)
        if self._has_val:
            return labelled, labelled.subset([])
        kept, held_out = (
            hold_out(labelled) if self.folds is None else stratified_fold(labelled.labels, self.folds, self.fold)
        )
        return labelled.subset(kept), labelled.subset(held_out)

    @cached_property
    def _hard_positions(self) -> np.ndarray:
        positions = np.zeros(0, np.int64)
        if self.hard_images:
            pool = self._pool_and_held_out[0]
            positions = poorest_photos(pool, min(self.hard_images, int(MAX_HARD_SHARE * len(pool))))
        return positions if self.hard_list is None else np.union1d(positions, self._listed(self.hard_list))

    def _as_model_sees(self, samples: ClassificationSet) -> ClassificationSet:
        return replace(samples.with_classes(self.classes), pixel_range=self.pixel_range)

    def _listed(self, list_file: str) -> np.ndarray:
        """Positions in the pool. A listed image that this fold validates on stays where it is."""
        lines = self._existing(list_file).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        endings = tuple(f"/{PureWindowsPath(line.strip()).as_posix().lstrip('/')}" for line in lines if line.strip())
        paths = [Path(path).as_posix() for path in (*self._pool_and_held_out[0].paths, *self.val_set.paths)]
        if unknown := [ending for ending in endings if not any(path.endswith(ending) for path in paths)]:
            raise UserError(f"{self.root / list_file} names '{unknown[0][1:]}', which is not a labelled image.")
        return np.flatnonzero([path.endswith(endings) for path in paths[: len(self._pool_and_held_out[0])]])

    def _read(self, labels: str, images: str | None, split: str | None) -> ClassificationSet:
        return read_classification(self._existing(labels), self._existing(images) if images else None, split=split)

    def _existing(self, relative: str) -> Path:
        if not (self.root / relative).exists():
            raise UserError(
                f"There is no {self.root / relative}. Put the data there, or point --data-root at it. "
                + self._expected_layout()
            )
        return self.root / relative

    def _expected_layout(self) -> str:
        return "It holds train.csv and train_images/, as on Kaggle, or a folder of images for each class."

    def _omissions(self) -> str:
        count = self._copies_left_out
        return f" Left out of training: {count:,} validation images or their copies." if count else ""
