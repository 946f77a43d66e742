"""The labelled, unlabelled and validation images of a detection recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np

from mmconsistent.data.data_root import below, each
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import choose_source, has_split, read_detection
from mmconsistent.data.formats.reading import AS_FORMAT_1
from mmconsistent.data.formats.source import Source as LabelSource
from mmconsistent.data.images import PathList, find_images
from mmconsistent.data.pixel_range import checked_range
from mmconsistent.data.splits import split_hash
from mmconsistent.data.splitter import Splitter, Unlabeled
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.scouting import Scouting
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.registry import DATA, call_with_settings
from mmconsistent.engine.units import Pixels, SettingsOf
from mmconsistent.errors import UserError


class Source(NamedTuple):
    """Paths below the data root, or absolute. ``labels`` is in any format that ``read_detection`` reads."""

    labels: str | Sequence[str] | None = None  # several sets are joined by class name
    images: str | Sequence[str] | None = None  # several only for unlabelled images
    split: str | None = None  # the part to read, where ``labels`` holds several


@DATA.register_module()
class DetectionData(TaskData):
    """Draws the labelled fold, and keeps the validation images out of both training pools.

    Args:
        image_size, short_side: At test time an image is resized to fit these two. No ``short_side`` means a square.
        tiling: Above 1, large images are cut into tiles of that size; see ``Framing``.
        train, val: Each a ``Source``. None finds the split below ``root``; if there is no validation split, about a
            fifth of the training images is held out.
        unlabeled: A ``Source`` of further images; its labels only list them.
        percent, fold: The share of ``train`` that keeps its labels, and the seed of that draw. The rest is unlabelled.
        keep_empty: Whether labelled images without boxes are trained on, as background.
        min_side: Training images with a shorter side are left out.
        pixel_range: The values that are black and white in deep images. None finds them in the training images.
        drop_val_copies: Whether to search the training images for copies and neighbours of validation images, and
            leave those out.
        missing_labels: What an image without a label file is, as in ``read_detection``.
        scouting: Settings of ``Scouting``, which thins a large unlabelled pool. None keeps every image.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        short_side: Pixels | None = None,
        train: Mapping[str, Any] | None = None,
        val: Mapping[str, Any] | None = None,
        unlabeled: Mapping[str, Any] | None = None,
        percent: float = 100,
        fold: int = 1,
        keep_empty: bool = True,
        min_side: int = 0,
        drop_val_copies: bool = True,
        classes: Sequence[str] | None = None,
        pixel_range: Sequence[float] | None = None,
        missing_labels: str = "auto",
        tiling: float = 1.0,
        scouting: Annotated[Mapping[str, Any], SettingsOf(Scouting)] | None = None,
    ) -> None:
        self.root, self.image_size, self.short_side = Path(root), image_size, short_side
        named = {"train": train or {"labels": ""}, "val": val, "unlabeled": unlabeled}
        self.sources = {
            name: call_with_settings(Source, paths, f"data.{name}") for name, paths in named.items() if paths
        }
        self.percent, self.fold, self.missing_labels, self.tiling = percent, fold, missing_labels, tiling
        self.keep_empty, self.min_side, self.drop_val_copies = keep_empty, min_side, drop_val_copies
        self._classes = classes
        self._scouting = scouting and call_with_settings(Scouting, scouting, "data.scouting")
        if pixel_range is not None:
            self.pixel_range = checked_range(pixel_range)
        self._left_out: dict[str, int] = {}

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self._classes) if self._classes else self.splitter.classes

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.short_side, self.pixel_range, self.tiling)

    def training_images(self) -> PathList:
        return self.splitter.labeled.paths

    @cached_property
    def labeled(self) -> DetectionSet:
        labeled = self.splitter.labeled.with_classes(self.classes).upright().without_empty_boxes()
        wanted = self._large_enough("labelled", labeled.sizes)
        has_objects = np.bincount(labeled.owners[~labeled.crowd], minlength=len(labeled)) > 0
        if not self.keep_empty:
            self._left_out["labelled without boxes"] = int((wanted & ~has_objects).sum())
            wanted &= has_objects
        if not (wanted & has_objects).any():
            raise UserError(f"No labelled image with a box is left to train on.{self.splitter.remarks(self._left_out)}")
        return replace(labeled.subset(wanted), pixel_range=self.pixel_range)

    @cached_property
    def unlabeled(self) -> Unlabeled:
        return self.splitter.unlabeled.subset(self._large_enough("unlabelled", self.splitter.unlabeled.sizes))

    @cached_property
    def val(self) -> DetectionSet:
        """For scoring a finished model, it keeps its own classes, which are then matched with the model's."""
        val = self.splitter.val if self.history.purpose == "score" else self.splitter.val.with_classes(self.classes)
        val = val.upright().without_empty_boxes()
        if val.crowd.all():
            raise UserError(f"The {len(val)} validation images have no boxes, so nothing can be scored.")
        return replace(val, pixel_range=self.pixel_range)

    def val_source(self) -> tuple[LabelSource | None, Path | None]:
        """The validation labels, if they are one part of one set, and the folder that was given for their images."""
        labels, images, split = self._source("val")
        if self.splitter.read_val is None or len(paths := self._existing(labels or "")) > 1:
            return None, None
        return choose_source(paths[0], split, "detection"), self._existing(images)[0].absolute() if images else None

    def probe(self, count: int) -> DetectionSet:
        """Up to ``count`` readable unlabelled images, always the same, for the report's diagnostics alone.

        Where ``percent`` hides labels, they are among those images and have their boxes. Otherwise they have none.
        """
        train, unlabeled = self.splitter.listed, self.unlabeled.paths
        if self.percent < 100:
            hidden = set(unlabeled)
            images = train.subset([path in hidden for path in train.paths]).with_classes(self.classes)
        else:
            sizes = self.unlabeled.sizes
            images = DetectionSet.build(
                classes=self.classes, paths=unlabeled, sizes=sizes, owners=[], boxes=[], labels=[]
            )
        count = min(count, len(images))
        evenly_spread = [number * len(images) // count for number in range(count)]
        images, problems = images.subset(evenly_spread).upright_where_possible()
        faulty = {problem.file for problem in problems}
        images = images.subset([path not in faulty for path in images.paths]).without_empty_boxes()
        return replace(images, pixel_range=self.pixel_range)

    def split_hash(self) -> str:
        return split_hash(self.labeled, self.unlabeled.paths, self.val)

    def stored_split(self) -> StoredSplit:
        return self.splitter.stored

    def describe_val(self) -> str:
        return self.splitter.describe_val()

    def describe(self) -> str:
        return (
            f"{len(self.labeled):,} labelled, {len(self.unlabeled.paths):,} unlabelled and {len(self.val):,} "
            f"validation images{self.splitter.origin}, {len(self.classes)} classes."
            + self.splitter.remarks(self._left_out)
        )

    @cached_property
    def splitter(self) -> Splitter[DetectionSet]:
        has_val = "val" in self.sources or has_split(
            self._existing(self.sources["train"].labels or ""), "val", "detection"
        )
        return Splitter(
            self.history,
            partial(self._read, "train"),
            partial(self._read, "val") if has_val else None,
            self._read_unlabeled,
            missing_labels=self.missing_labels,
            percent=self.percent,
            fold=self.fold,
            search=self.drop_val_copies,
            pick_unlabeled=self._scout if self._scouting else None,
        )

    def _scout(self, paths: PathList) -> np.ndarray:
        assert self._scouting
        return self._scouting.choose(paths, self.labeled, self.framing)

    def _large_enough(self, pool: str, sizes: np.ndarray) -> np.ndarray:
        too_small = np.asarray(((sizes > 0) & (sizes < self.min_side)).any(1))
        self._left_out[f"{pool} under {self.min_side} px"] = int(too_small.sum())
        return ~too_small

    def _source(self, name: str) -> Source:
        return self.sources.get(name) or self.sources["train"]._replace(split=name)

    def _read(self, name: str, missing_labels: str) -> DetectionSet:
        labels, images, split = self._source(name)
        if len(each(images)) > 1:
            raise UserError(f"data.{name}.images is one folder, not {images}.")
        folder = self._existing(images)[0] if images else None
        paths = self._existing(labels or "")
        return read_detection(paths, folder, split=split, missing_labels=missing_labels, validation=name == "val")

    def _read_unlabeled(self) -> Unlabeled:
        if (source := self.sources.get("unlabeled")) is None:
            return Unlabeled.of()
        if source.labels:
            is_format_1 = self.splitter.missing_labels == AS_FORMAT_1
            listed = self._read("unlabeled", AS_FORMAT_1 if is_format_1 else "background")  # every image is wanted
            return Unlabeled(listed.paths, listed.sizes)
        folders = self._existing(source.images or "")
        return Unlabeled.of(list(dict.fromkeys(path for folder in folders for path in find_images(folder))))

    def _existing(self, relative: str | Sequence[str]) -> list[Path]:
        expected = [path for source in self.sources.values() for paths in source[:2] for path in each(paths)]
        return below(self.root, relative, expected, "a COCO, Pascal VOC or YOLO data set")
