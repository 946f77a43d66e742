"""A plain folder of images, and batches of two views of each."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmconsistent.classification.views import Augmentation, stack_views
from mmconsistent.data.duplicates import find_copies
from mmconsistent.data.images import PathList, find_images, read_image
from mmconsistent.data.samplers import ShuffledStream, keyed_rng, share_of
from mmconsistent.data.splits import split_hash
from mmconsistent.data.stored_split import StoredSplit
from mmconsistent.data.trained_images import TrainedImages
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import BatchSource, MicroBatch, TaskData
from mmconsistent.engine.registry import BATCHES, DATA, call_with_settings
from mmconsistent.engine.units import Pixels
from mmconsistent.engine.unreadable import read_or_replace
from mmconsistent.errors import UserError
from mmconsistent.inference.squares import decoded_side, resize_square


@DATA.register_module()
class UnlabeledData(TaskData):
    """Every image below ``root``, nested or not.

    Args:
        exclude: A folder of images that a later model will be scored on. They and their copies are left out.
    """

    def __init__(
        self, root: str, image_size: Pixels, exclude: str | None = None, classes: Sequence[str] | None = None
    ) -> None:
        check_count("data.image_size", image_size, 16)
        self.root, self.image_size, self.exclude = Path(root), image_size, exclude

    @property
    def classes(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def paths(self) -> PathList:
        if not self.root.is_dir():
            raise UserError(f"There is no folder {self.root}. Point --data-root at a folder of images.")
        paths = find_images(self.root)
        if resumed := self.history.resumed:
            return resumed.restore_unlabeled(paths)
        if self.exclude is not None:
            paths = paths.subset(~find_copies(paths, find_images(self.root / self.exclude)))
        if len(paths) < 2:
            raise UserError(f"Pre-training needs at least two images, but {self.root} gives {len(paths)}.")
        return paths

    def training_images(self) -> PathList:
        return self.paths

    def read(self, index: int, min_long_side: int, problems: list[str]) -> np.ndarray:
        """The image, or else a readable one, always the same. What was wrong is added to ``problems``."""

        def read(number: int) -> np.ndarray:
            return read_image(self.paths[number], min_long_side=min_long_side, pixel_range=self.pixel_range)

        return read_or_replace(read, index, len(self.paths), keyed_rng(index, "replacement"), problems)

    def split_hash(self) -> str:
        return split_hash(self.paths)

    def stored_split(self) -> StoredSplit:
        trained = (self.history.trained or TrainedImages()).extended(self.paths, [], by_content=bool(self.exclude))
        return StoredSplit(unlabeled=[(path, 0, 0) for path in self.paths], trained=trained)

    def describe(self) -> str:
        return f"{len(self.paths):,} unlabelled images."


@BATCHES.register_module()
class UnlabeledBatches(BatchSource):
    """The settings are those of ``ImageBatches``."""

    def __init__(
        self, data: UnlabeledData, seed: int, batch_size: int, augment: Mapping[str, Any], micro_batches: int = 1
    ) -> None:
        check_count("batch_size", batch_size, 2)
        check_count("micro_batches", micro_batches)
        if batch_size > len(data.paths):
            raise UserError(
                f"A batch of {batch_size} would make copies of one image each other's negatives: there are only "
                f"{len(data.paths)}. Lower batches.batch_size, and batches.micro_batches with it."
            )
        self.data, self.seed = data, seed
        self.augmentation = call_with_settings(Augmentation, augment, "augment")
        self.stream = ShuffledStream(np.arange(len(data.paths)), seed, "unlabeled")
        self.global_batch, self.micro_batches, self.max_parts = batch_size, micro_batches, batch_size // 2
        self.steps_per_epoch = len(data.paths) // batch_size

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        size, slots = self.data.image_size, share_of(self.global_batch, part, parts)
        source_size = self.augmentation.source_size(size)
        epoch, turn = divmod(step, self.steps_per_epoch)  # no batch spans two epochs, so none holds an image twice
        indices = self.stream.take(epoch * len(self.data.paths) + turn * self.global_batch + slots.start, len(slots))
        views, problems = [], list[str]()
        for slot, index in zip(slots, indices, strict=True):
            source = resize_square(self.data.read(index, decoded_side(source_size), problems), source_size)
            rng = keyed_rng(self.seed, step, slot)
            views.append([self.augmentation.draw(source, size, view, rng) for view in range(2)])
        return {"views": stack_views(views), "image_size": size, "unreadable": problems}

    def describe(self) -> str:
        return f"{self.global_batch} images × 2 views at {self.data.image_size} px"
