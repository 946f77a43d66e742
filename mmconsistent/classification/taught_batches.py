"""Batches whose targets come from a teacher: pseudo labels for the head, and the large model for the small one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmconsistent.classification.batches import ImageBatches
from mmconsistent.classification.data import ClassificationData
from mmconsistent.classification.feature_batches import FeatureBatches
from mmconsistent.classification.inference import encode_images, map_images
from mmconsistent.classification.pseudo_labels import pseudo_labels
from mmconsistent.classification.sampling import BalancedSampler
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.images import PathList, UnreadableImage, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.data.samplers import share_of
from mmconsistent.engine.checks import check_count
from mmconsistent.engine.interfaces import MicroBatch
from mmconsistent.engine.registry import BATCHES
from mmconsistent.engine.whole_set import is_sampling
from mmconsistent.errors import UserError

MAX_POOL = 50_000  # unlabelled images, whose features are all in memory
TEMPERATURE = 2.0  # softens the large model's probabilities, so that its second guesses count


@BATCHES.register_module()
class PseudoLabelBatches(FeatureBatches):
    """Stored features, balanced over the classes: of labelled images, and of unlabelled ones with pseudo labels.

    Args:
        batch_size, unlabeled: Features of each kind in a step, over all ranks.
    """

    def __init__(self, data: ClassificationData, seed: int, batch_size: int, unlabeled: int = 0) -> None:
        super().__init__(data, seed, batch_size, sampling="balanced")
        check_count("batches.unlabeled", unlabeled, 0)
        if unlabeled and not len(data.unlabeled_paths):
            raise UserError(f"batches.unlabeled is {unlabeled}, but data.unlabeled gives no images to draw them from.")
        self.data, self.unlabeled, self.global_batch = data, unlabeled, batch_size + unlabeled

    def prepare(self, model: Any) -> None:
        super().prepare(model)
        if self.unlabeled:
            _, features = encode_pool(model.encoder, self.data)
            guessed = pseudo_labels(self.features, self.train.labels, features)
            self.pool_features, self.pool_labels = features[guessed >= 0], guessed[guessed >= 0]
            self.pool_sampler = BalancedSampler(self.pool_labels, len(self.train.classes), self.unlabeled, self.seed)

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        batch = super().load(step, part, parts)
        if not self.unlabeled:
            return batch
        rows = self.pool_sampler.batch(step)[share_of(self.unlabeled, part, parts)]
        features = torch.cat([batch["features"], torch.from_numpy(self.pool_features[rows])])
        targets = torch.cat([batch["targets"], torch.eye(len(self.train.classes))[self.pool_labels[rows]]])
        return batch | {"features": features, "targets": targets, "share": len(features) / self.global_batch}

    def describe(self) -> str:
        unlabeled = f" + {self.unlabeled} unlabelled" if self.unlabeled else ""
        return f"{self.batch_size} labelled{unlabeled} images' stored features"


@BATCHES.register_module()
class TeacherBatches(ImageBatches):
    """Augmented labelled and unlabelled images, with what the large model made of each before augmentation.

    Args:
        batch_size, micro_batches, balance_power, augment: As in ``ImageBatches`` with weighted sampling. An unlabelled
            image has the class that the large model gives it.
    """

    def __init__(
        self,
        data: ClassificationData,
        seed: int,
        batch_size: int,
        micro_batches: int = 1,
        balance_power: float = 0.5,
        augment: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data, seed, batch_size, micro_batches, 1, "weighted", balance_power, augment)
        self.data = data

    @torch.no_grad()
    def prepare(self, model: Any) -> None:
        def teach(features: np.ndarray) -> tuple[Tensor, Tensor]:
            """Probabilities (N, C), and the features (N, D) as the head standardises them."""
            rows = torch.from_numpy(features).to(model.logit_shift)
            return (model.classify(rows) / TEMPERATURE).softmax(dim=1).cpu(), model.head.body(rows).half().cpu()

        labeled, model = self.data.train_set, model.eval()
        taught = [teach(encode_images(model.encoder, labeled.read, len(labeled), self.image_size))]
        if len(self.data.unlabeled_paths):
            paths, features = encode_pool(model.encoder, self.data)
            taught.append(teach(features))
            pool = ClassificationSet(labeled.classes, paths, taught[1][0].argmax(dim=1).numpy())
            self.train = replace(ClassificationSet.join([labeled, pool]), pixel_range=labeled.pixel_range)
        self.teacher, self.teacher_features = map(torch.cat, zip(*taught, strict=True))
        self.pool = np.arange(len(self.train))
        self.sampler = self._make_sampler()

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        rows = self.sampler.batch(step)[share_of(self.global_batch, part, parts)]
        taught = {"teacher": self.teacher[rows], "teacher_features": self.teacher_features[rows]}
        return super().load(step, part, parts) | taught

    def describe(self) -> str:
        return f"{self.global_batch} images at {self.image_size} px, for the small model"


def encode_pool(encoder: Any, data: ClassificationData) -> tuple[PathList, np.ndarray]:
    """Up to ``MAX_POOL`` unlabelled images, evenly spread, and their features; none that is unreadable or black."""
    count = min(len(data.unlabeled_paths), MAX_POOL)
    paths = data.unlabeled_paths.subset(np.arange(count) * len(data.unlabeled_paths) // count)
    read = partial(_read_or_black, paths, data.pixel_range)
    features, shown = map_images(
        lambda images: [encoder(images), images.flatten(1).amax(1)], read, count, data.image_size
    )
    if is_sampling():  # only the first batch was read, and a video may begin in black
        return paths, features
    if not shown.any():
        raise UserError(f"All {count:,} unlabelled images are unreadable or black. `mmconsistent check` lists them.")
    return paths.subset(shown > 0), features[shown > 0]


def _read_or_black(paths: PathList, pixel_range: PixelRange, index: int, min_long_side: int) -> np.ndarray:
    try:
        return read_image(paths[index], min_long_side=min_long_side, pixel_range=pixel_range)
    except UnreadableImage:
        return np.zeros((1, 1, 3), np.uint8)
