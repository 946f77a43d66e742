"""Batches of labelled images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmconsistent.classification.data import ClassificationData
from mmconsistent.classification.elastic import deform, elastic_field
from mmconsistent.classification.sampling import Sampler, make_sampler
from mmconsistent.classification.subclusters import Subclusters
from mmconsistent.classification.views import Augmentation, View, stack_views
from mmconsistent.data.samplers import keyed_rng, share_of
from mmconsistent.engine.checks import check_count, check_range
from mmconsistent.engine.interfaces import BatchSource, MicroBatch, TrainableModel
from mmconsistent.engine.registry import BATCHES, call_with_settings
from mmconsistent.engine.units import Pixels
from mmconsistent.inference.squares import decoded_side, resize_square


@BATCHES.register_module()
class ImageBatches(BatchSource):
    """Augmented views of the training images.

    A view depends on the seed, the step and its slot in the global batch, not on how the batch is split.

    Args:
        batch_size: Images in a step, over all ranks.
        micro_batches: Forward passes that a step is split into, over all ranks. More of them need less memory.
        views: Augmented views of each image.
        sampling: "natural", "balanced" or "weighted".
        balance_power: Weighted sampling draws an image of class c with weight n_c^(−power).
        augment: The settings of ``Augmentation``.
        mixup: MixUp's α; 0 for none. Images mix within a micro-batch.
        subclusters: The settings of ``Subclusters``.
        image_size: Replaces the data's in this stage.
    """

    def __init__(
        self,
        data: ClassificationData,
        seed: int,
        batch_size: int,
        micro_batches: int = 1,
        views: int = 1,
        sampling: str = "natural",
        balance_power: float = 1.0,
        augment: Mapping[str, Any] | None = None,
        mixup: float = 0.0,
        subclusters: Mapping[str, Any] | None = None,
        image_size: Pixels | None = None,
    ) -> None:
        check_count("batch_size", batch_size, 2)
        check_count("micro_batches", micro_batches)
        check_count("views", views)
        check_range("mixup", mixup, 0)
        self.train, self.seed, self.views, self.mixup = data.train_set, seed, views, mixup
        self.sampling, self.balance_power = sampling, balance_power
        self.image_size = image_size or data.image_size
        self.augmentation = call_with_settings(Augmentation, augment or {}, "augment")
        self.subclusters = None if subclusters is None else call_with_settings(Subclusters, subclusters, "subclusters")
        self.global_batch, self.micro_batches = batch_size, micro_batches
        self.max_parts = batch_size // 2  # batch norm needs two images
        self.steps_per_epoch = max(1, len(self.train) // batch_size)
        self.pool = np.arange(len(self.train))  # the training images, then the sources of the virtual copies
        self.sampler = self._make_sampler()

    def prepare(self, model: TrainableModel) -> None:
        if self.subclusters is not None:
            copies = self.subclusters.copies(self.train, self.image_size, self.seed)
            self.pool = np.concatenate([np.arange(len(self.train)), copies])
            self.sampler = self._make_sampler()

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        slots = share_of(self.global_batch, part, parts)
        entries = self.sampler.batch(step)[slots]
        views = [
            self._views(entry, keyed_rng(self.seed, step, slot)) for slot, entry in zip(slots, entries, strict=True)
        ]
        batch = {
            "views": stack_views(views),
            "image_size": self.image_size,
            "labels": torch.from_numpy(self.train.labels[self.pool[entries]]),
            "slots": torch.tensor(slots),
            "share": len(slots) / self.global_batch,
            "class_shares": torch.from_numpy(self.sampler.class_shares),
        }
        if self.mixup:
            batch["mixup"] = float(keyed_rng(self.seed, step, "mixup", part).beta(self.mixup, self.mixup))
        return batch

    def describe(self) -> str:
        views = f" × {self.views} views" if self.views > 1 else ""
        return f"{self.global_batch} images{views} at {self.image_size} px ({self.sampling} sampling)"

    def _views(self, entry: int, rng: np.random.Generator) -> list[View]:
        size = self.augmentation.source_size(self.image_size)
        source = resize_square(self.train.read(self.pool[entry], decoded_side(size)), size)
        if self.subclusters is not None and entry >= len(self.train):
            field = elastic_field(size, size, rng, sigma=self.subclusters.sigma, alpha=self.subclusters.alpha)
            source = deform(source, field)
        return [self.augmentation.draw(source, self.image_size, view, rng) for view in range(self.views)]

    def _make_sampler(self) -> Sampler:
        labels, class_count = self.train.labels[self.pool], len(self.train.classes)
        return make_sampler(self.sampling, labels, class_count, self.global_batch, self.seed, self.balance_power)
