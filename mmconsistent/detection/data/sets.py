"""The labelled, unlabelled and validation images of a detection recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.duplicates import find_copies
from mmconsistent.data.formats import has_split, read_detection
from mmconsistent.data.images import PathList, find_images, read_image
from mmconsistent.data.pixel_range import checked_range
from mmconsistent.data.splits import draw_fold, hold_out, split_hash
from mmconsistent.detection.data.framing import Framing
from mmconsistent.detection.data.views import Photo
from mmconsistent.engine.interfaces import TaskData
from mmconsistent.engine.registry import DATA, call_with_settings
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError


class Source(NamedTuple):
    """Paths below the data root, or absolute. ``labels`` is in any format that ``read_detection`` reads."""

    labels: str | None = None
    images: str | None = None
    split: str | None = None  # the part to read, where ``labels`` holds several


class Unlabeled(NamedTuple):
    """No boxes are kept, so none can reach training."""

    paths: PathList
    sizes: np.ndarray  # (N, 2) width, height; 0 where unknown


@DATA.register_module()
class DetectionData(TaskData):
    """Draws the labelled fold, and keeps the validation images out of both training pools.

    Args:
        image_size, short_side: At test time an image is resized to fit these two. No ``short_side`` means a square.
        train, val: Each a ``Source``. None finds the split below ``root``; if there is no validation split, about a
            fifth of the training images is held out.
        unlabeled: A ``Source`` of further images; its labels only list them.
        percent, fold: The share of ``train`` that keeps its labels, and the seed of that draw. The rest is unlabelled.
        keep_empty: Whether labelled images without boxes are trained on, as background.
        min_side: Training images with a shorter side are left out.
        drop_val_copies: Whether to search the training images for copies of validation images and leave those out.
        pixel_range: The values that are black and white in deep images. None finds them in the training images.
    """

    def __init__(
        self,
        root: str,
        image_size: Pixels,
        short_side: Pixels | None = None,
        train: Mapping[str, str] | None = None,
        val: Mapping[str, str] | None = None,
        unlabeled: Mapping[str, str] | None = None,
        percent: float = 100,
        fold: int = 1,
        keep_empty: bool = True,
        min_side: int = 0,
        drop_val_copies: bool = True,
        classes: Sequence[str] | None = None,
        pixel_range: Sequence[float] | None = None,
    ) -> None:
        self.root, self.image_size, self.short_side = Path(root), image_size, short_side
        named = {"train": train or {"labels": ""}, "val": val, "unlabeled": unlabeled}
        self.sources = {
            name: call_with_settings(Source, paths, f"data.{name}") for name, paths in named.items() if paths
        }
        self.percent, self.fold = percent, fold
        self.keep_empty, self.min_side, self.drop_val_copies = keep_empty, min_side, drop_val_copies
        self._classes = classes
        if pixel_range is not None:
            self.pixel_range = checked_range(pixel_range)
        self._left_out: dict[str, int] = {}

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self._classes) if self._classes else self._train_and_held_out[0].classes

    @property
    def framing(self) -> Framing:
        return Framing(self.image_size, self.short_side, self.pixel_range)

    def training_images(self) -> PathList:
        return self._train_and_held_out[0].paths

    @cached_property
    def labeled(self) -> DetectionSet:
        labeled = self._train_and_held_out[0].subset(self._fold).with_classes(self.classes).upright()
        labeled = labeled.without_empty_boxes()
        wanted = self._trainable("labelled", labeled.paths, labeled.sizes)
        has_objects = np.bincount(labeled.owners[~labeled.crowd], minlength=len(labeled)) > 0
        if not self.keep_empty:
            self._left_out["labelled without boxes"] = int((wanted & ~has_objects).sum())
            wanted &= has_objects
        if not (wanted & has_objects).any():
            raise UserError(f"No labelled image with a box is left to train on, of {len(labeled)}.{self._omissions()}")
        return replace(labeled.subset(wanted), pixel_range=self.pixel_range)

    @cached_property
    def unlabeled(self) -> Unlabeled:
        train = self._train_and_held_out[0]
        rest = np.setdiff1d(np.arange(len(train)), self._fold)
        paths, sizes = list(train.paths.subset(rest)), [train.sizes[rest]]
        if (source := self.sources.get("unlabeled")) and source.labels:
            listed = self._read("unlabeled")
            paths, sizes = [*paths, *listed.paths], [*sizes, listed.sizes]
        elif source:
            found = find_images(self._existing(source.images or ""))
            paths, sizes = [*paths, *found], [*sizes, np.zeros((len(found), 2), np.int64)]
        all_paths, all_sizes = PathList(paths), np.concatenate(sizes)
        wanted = self._trainable("unlabelled", all_paths, all_sizes)
        return Unlabeled(all_paths.subset(wanted), all_sizes[wanted])

    @cached_property
    def val(self) -> DetectionSet:
        val = self._read("val") if self._has_val else self._train_and_held_out[1]
        val = val.with_classes(self.classes).upright().without_empty_boxes()
        if val.crowd.all():
            raise UserError(f"The {len(val)} validation images have no boxes, so nothing can be scored.")
        return replace(val, pixel_range=self.pixel_range)

    def probe(self, count: int) -> DetectionSet:
        """Up to ``count`` readable unlabelled images, always the same, for the report's diagnostics alone.

        Where ``percent`` hides labels, they are among those images and have their boxes. Otherwise they have none.
        """
        train, unlabeled = self._train_and_held_out[0], self.unlabeled.paths
        if len(self._fold) < len(train):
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

    def describe(self) -> str:
        return (
            f"{len(self.labeled):,} labelled, {len(self.unlabeled.paths):,} unlabelled and {len(self.val):,} "
            f"validation images{'' if self._has_val else ' (held out from the labels)'}, {len(self.classes)} classes."
            + self._omissions()
        )

    @cached_property
    def _has_val(self) -> bool:
        return "val" in self.sources or has_split(self._existing(self.sources["train"].labels or ""), "val")

    @cached_property
    def _train_and_held_out(self) -> tuple[DetectionSet, DetectionSet]:
        train = self._read("train")
        if self._has_val:
            return train, train.subset([])
        kept, held_out = hold_out(train)
        return train.subset(kept), train.subset(held_out)

    @cached_property
    def _fold(self) -> np.ndarray:
        return draw_fold(len(self._train_and_held_out[0]), self.percent, self.fold)

    def _trainable(self, pool: str, paths: PathList, sizes: np.ndarray) -> np.ndarray:
        val_paths = set(self.val.paths)
        in_val = np.array([path in val_paths for path in paths], bool)
        if self.drop_val_copies and len(paths):
            in_val |= find_copies(paths, self.val.paths)
        too_small = ((sizes > 0) & (sizes < self.min_side)).any(1)
        self._left_out[f"{pool} that are validation images or their copies"] = int(in_val.sum())
        self._left_out[f"{pool} under {self.min_side} px"] = int(too_small.sum())
        return ~(in_val | too_small)

    def _omissions(self) -> str:
        counts = [f"{count:,} {reason}" for reason, count in sorted(self._left_out.items()) if count]
        return f" Left out: {'; '.join(counts)}." if counts else ""

    def _read(self, name: str) -> DetectionSet:
        labels, images, split = self.sources.get(name) or self.sources["train"]._replace(split=name)
        return read_detection(self._existing(labels or ""), self._existing(images) if images else None, split=split)

    def _existing(self, relative: str) -> Path:
        if (self.root / relative).exists():
            return self.root / relative
        expected = sorted({path for source in self.sources.values() for path in source[:2] if path})
        layout = "".join(f"\n    {path}{'' if (self.root / path).exists() else '   <- missing'}" for path in expected)
        raise UserError(
            f"There is no {self.root / relative}. Put the data there, or point --data-root at it. Expected:\n"
            f"  {self.root}/{layout or '  (a COCO, Pascal VOC or YOLO data set)'}"
        )


def read_photo(images: DetectionSet, index: int, long_side: int) -> Photo:
    """An image of an upright set, with the boxes that are training targets."""
    span = images.span(index)
    objects = ~images.crowd[span]
    width, height = images.sizes[index].tolist()
    pixels = read_image(images.paths[index], min_long_side=long_side, pixel_range=images.pixel_range)
    return Photo(
        pixels, (width, height), images.boxes[span][objects], images.labels[span][objects], images.paths[index]
    )
