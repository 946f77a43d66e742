"""Large and small views of labelled and unlabelled images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mmconsistent.classification.views import Augmentation, stack_views
from mmconsistent.data.samplers import ShuffledStream, keyed_rng, share_of
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import BatchSource, MicroBatch
from mmconsistent.engine.registry import BATCHES, call_with_settings
from mmconsistent.openworld.discovery.data import DiscoveryData
from mmconsistent.openworld.samples import Squares

UNLABELED = -1
SMALL_SCALE = 18 / 32  # a small view's side over a large one's, as released for CIFAR


class MixedBatches(BatchSource):
    """The two kinds of image share a batch as they share the data, but neither gets under an eighth of it."""

    micro_batches = 1

    def __init__(self, data: DiscoveryData, seed: int, batch_size: int, with_unlabeled: bool = True) -> None:
        check_count("batch_size", batch_size, 8)
        self.seed, self.global_batch, self.max_parts = seed, batch_size, batch_size // 2
        self._orders = [
            ShuffledStream(np.arange(len(part)), seed, number)
            for number, part in enumerate((data.labeled, data.unlabeled))
        ]
        images = len(data.labeled) + with_unlabeled * len(data.unlabeled)
        labeled_share = np.clip(len(data.labeled) / images, 1 / 8, 7 / 8) if with_unlabeled else 1
        self.counts = (round(labeled_share * batch_size), batch_size - round(labeled_share * batch_size))
        self.steps_per_epoch = max(1, images // batch_size)

    def draw(self, step: int, part: int, parts: int) -> list[tuple[bool, int, np.random.Generator]]:
        """For each image of a micro-batch: whether it is labelled, its position among its kind, and its generator."""
        drawn = [
            position
            for order, count in zip(self._orders, self.counts, strict=True)
            for position in order.take(step * count, count)
        ]
        # Shuffled, so that each rank's batch norm sees both kinds.
        slots = keyed_rng(self.seed, step).permutation(self.global_batch)[share_of(self.global_batch, part, parts)]
        return [(slot < self.counts[0], drawn[slot], keyed_rng(self.seed, step, slot)) for slot in slots]


@BATCHES.register_module()
class DiscoveryBatches(MixedBatches):
    """Augmented views, for a backbone that trains.

    Args:
        batch_size: Images in a step, over all ranks. Each rank takes its share in one pass.
        with_unlabeled: False gives labelled images alone, for the first stage.
        augment, small_augment: The settings of ``Augmentation``; the second changes the first for the small views.
    """

    def __init__(
        self,
        data: DiscoveryData,
        seed: int,
        batch_size: int,
        with_unlabeled: bool = True,
        large_views: int = 2,
        small_views: int = 2,
        augment: Mapping[str, Any] | None = None,
        small_augment: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data, seed, batch_size, with_unlabeled)
        check_count("large_views", large_views, 2 if with_unlabeled else 1)
        check_count("small_views", small_views, 0)
        large = call_with_settings(Augmentation, augment or {}, "augment")
        small = call_with_settings(Augmentation, {**(augment or {}), **(small_augment or {})}, "small_augment")
        kinds = [(large, data.image_size, large_views), (small, round(SMALL_SCALE * data.image_size), small_views)]
        self.view_kinds = [kind for kind in kinds if kind[2]]

        self.labeled, self.unlabeled = (
            Squares(part, large.source_size(data.image_size)) for part in (data.labeled, data.unlabeled)
        )

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        labels, views = [], []
        for is_labeled, position, rng in self.draw(step, part, parts):
            if is_labeled:
                source, label = self.labeled.pixels(position), self.labeled.samples.labels[position]
            else:
                source, label = self.unlabeled.pixels(position), UNLABELED
            labels.append(label)
            views.append(
                [
                    [augment.draw(source, size, view, rng) for view in range(count)]
                    for augment, size, count in self.view_kinds
                ]
            )
        crops = [
            {"views": stack_views([own[kind] for own in views]), "image_size": size}
            for kind, (_, size, _) in enumerate(self.view_kinds)
        ]
        return {"crops": crops, "labels": torch.tensor(labels)}

    def describe(self) -> str:
        views = sum(count for _, _, count in self.view_kinds)
        return f"{self.counts[0]} labelled + {self.counts[1]} unlabelled images × {views} views"
