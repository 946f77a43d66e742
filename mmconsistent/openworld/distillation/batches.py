"""The batches of distillation's three stages."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mmconsistent.data.samplers import ShuffledStream, keyed_rng, share_of
from mmconsistent.engine.checks import check_choice, check_count
from mmconsistent.engine.interfaces import BatchSource, MicroBatch
from mmconsistent.engine.registry import BATCHES
from mmconsistent.openworld.distillation.augment import FAMILIES
from mmconsistent.openworld.samples import SampleData, Squares

KINDS = ("real", "by_class", "synthetic")


@BATCHES.register_module()
class DistillationBatches(BatchSource):
    """Images, with the family and the random numbers of their augmentation.

    Args:
        kind: "real" for the guides; "by_class" for matching, with ``batch_size`` real images of every class;
            "synthetic" for the pupils, as positions in the synthetic set. An epoch of the last two is one step.
        augment: The families of which a step draws one.
    """

    micro_batches = 1

    def __init__(
        self, data: SampleData, seed: int, kind: str, batch_size: int, augment: Sequence[str] = tuple(FAMILIES)
    ) -> None:
        check_choice("batches.kind", kind, KINDS)
        check_count("batches.batch_size", batch_size, 2)
        for name in augment:
            check_choice("batches.augment", name, FAMILIES)
        self.kind, self.seed, self.batch_size, self.families = kind, seed, batch_size, augment
        self.train, self.squares = data.train_set, Squares(data.train_set, data.image_size)
        self.members = self.train.members()
        self.global_batch = batch_size * (len(self.members) if kind == "by_class" else 1)
        self.max_parts = batch_size // 2
        self.steps_per_epoch = max(1, len(self.train) // batch_size) if kind == "real" else 1
        self._order = ShuffledStream(np.arange(len(self.train)), seed)

    def prepare(self, model: Any) -> None:
        self._synthetic_count = model.images.shape[:2].numel()

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        rng = keyed_rng(self.seed, step)
        if self.kind == "by_class":
            labels = share_of(len(self.members), part, parts)
            return {"network_seed": int(rng.integers(2**63)), "classes": [self._class(step, label) for label in labels]}
        if self.kind == "real":
            positions = np.array(self._order.take(step * self.batch_size, self.batch_size))
            own = positions[share_of(len(positions), part, parts)]
            labels_of_own = torch.from_numpy(self.train.labels[own])
            return {"images": self.squares.stack(own), "labels": labels_of_own, "share": len(own) / len(positions)}
        positions = rng.permutation(self._synthetic_count)[: self.batch_size]
        slots, augmentation = share_of(len(positions), part, parts), self._augmentation(rng, len(positions))
        augmentation["draws"] = augmentation["draws"][:, slots]
        return {"positions": torch.from_numpy(positions[slots]), "share": len(slots) / len(positions), **augmentation}

    def describe(self) -> str:
        return {
            "real": f"{self.batch_size} real images",
            "by_class": f"{self.batch_size} real images of each class",
            "synthetic": f"up to {self.batch_size} synthetic images",
        }[self.kind]

    def _class(self, step: int, label: int) -> MicroBatch:
        rng = keyed_rng(self.seed, step, label)
        images = self.squares.stack(rng.permutation(self.members[label])[: self.batch_size])
        return {"label": label, "images": images, **self._augmentation(rng, 1)}  # one draw for real and synthetic alike

    def _augmentation(self, rng: np.random.Generator, images: int) -> MicroBatch:
        family = self.families[int(rng.integers(len(self.families)))] if self.families else None
        return {"family": family, "draws": torch.from_numpy(rng.uniform(-1, 1, (3, images))).float()}
