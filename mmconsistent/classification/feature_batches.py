"""Batches of a frozen encoder's features, for training the head alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mmconsistent.classification.data import ClassificationData
from mmconsistent.classification.inference import encode_images, unit_rows
from mmconsistent.classification.sampling import Sampler, make_sampler
from mmconsistent.classification.smote import smote
from mmconsistent.classification.soft_labels import class_centroids, inverse_distance_weights
from mmconsistent.data.class_names import relabel
from mmconsistent.data.samplers import keyed_rng, share_of
from mmconsistent.engine.checks import check_count, check_range
from mmconsistent.engine.interfaces import BatchSource, MicroBatch
from mmconsistent.engine.registry import BATCHES
from mmconsistent.errors import UserError

DEFAULT_SOFT_SHARE = 0.2


@BATCHES.register_module()
class FeatureBatches(BatchSource):
    """Encodes the unaugmented training images once, so that a step costs next to nothing.

    Neighbours and centroids come from the training images alone.

    Args:
        batch_size: Features in a step, over all ranks.
        sampling, balance_power: As in ``ImageBatches``, over real and synthetic features.
        smote: The classes that SMOTE fills up to the size of the largest. True takes all.
        soft_labels: The share β of the target that goes by the distances to the class centroids. True is 0.2.
    """

    micro_batches = 1

    def __init__(
        self,
        data: ClassificationData,
        seed: int,
        batch_size: int,
        sampling: str = "natural",
        balance_power: float = 1.0,
        smote: bool | Sequence[str] = False,
        soft_labels: bool | float = False,
    ) -> None:
        check_count("batch_size", batch_size, 2)
        check_range("soft_labels", soft_labels, 0, 1)
        self.train, self.image_size, self.seed = data.train_set, data.image_size, seed
        self.sampling, self.balance_power = sampling, balance_power
        self.soft_share = DEFAULT_SOFT_SHARE if soft_labels is True else float(soft_labels)
        names = (data.classes if smote else ()) if isinstance(smote, bool) else smote
        self.wanted_counts = data.class_counts.copy()
        self.wanted_counts[relabel(np.arange(len(names)), names, data.classes)] = data.class_counts.max()
        self.batch_size, self.global_batch, self.max_parts = batch_size, batch_size, batch_size // 2
        self.steps_per_epoch = max(1, len(self.train) // batch_size)
        self.sampler = self._make_sampler(self.train.labels)

    def prepare(self, model: Any) -> None:
        if not model.encoder.is_frozen:
            raise UserError(
                "FeatureBatches needs an encoder with nothing to train. Give the stage model=dict(encoder='frozen') "
                "and no new position table, or use ImageBatches."
            )
        self.features = encode_images(model.encoder.eval(), self.train.read, len(self.train), self.image_size)
        self.blends = smote(self.features, self.train.labels, self.wanted_counts, keyed_rng(self.seed, "smote"))
        self.centroids = class_centroids(self.features, self.train.labels, len(self.train.classes))
        self.labels = self.train.labels[self.blends.first]
        self.sampler = self._make_sampler(self.labels)

    def load(self, step: int, part: int, parts: int) -> MicroBatch:
        rows = self.sampler.batch(step)[share_of(self.batch_size, part, parts)]
        features = self.blends.features(self.features, rows)
        targets = (self.labels[rows, None] == np.arange(len(self.train.classes))).astype(np.float32)
        if self.soft_share:
            targets += self.soft_share * (inverse_distance_weights(unit_rows(features), self.centroids) - targets)
        return {
            "features": torch.from_numpy(features),
            "targets": torch.from_numpy(targets),
            "share": len(rows) / self.global_batch,
            "class_shares": torch.from_numpy(self.sampler.class_shares),
        }

    def describe(self) -> str:
        return f"{self.global_batch} stored features ({self.sampling} sampling)"

    def _make_sampler(self, labels: np.ndarray) -> Sampler:
        class_count = len(self.train.classes)
        return make_sampler(self.sampling, labels, class_count, self.batch_size, self.seed, self.balance_power)
