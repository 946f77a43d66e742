"""The default classifier's frozen features, kept in a file, and its head stage on them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmconsistent.classification.frozen_encoder import FrozenEncoder
from mmconsistent.classification.head import ClassifierHead
from mmconsistent.classification.inference import encode_images
from mmconsistent.classification.sampling import BalancedSampler
from mmconsistent.data.formats import read_classification
from mmconsistent.engine.config import read_config
from mmconsistent.engine.schedule import LRSchedule
from mmconsistent.engine.updater import Updater
from mmconsistent.scoring.class_metrics import overall_scores

RECIPE = read_config("classifier_tiny")


class Samples(NamedTuple):
    features: Tensor  # (N, D)
    labels: np.ndarray  # (N,)

    def subset(self, rows: np.ndarray) -> "Samples":
        return Samples(self.features[rows], self.labels[rows])


def stored_samples(data: Path, split: str, folder: Path) -> Samples:
    """``folder`` is for one data set."""
    images = read_classification(data, split=split)
    if not (file := folder / f"{split}.npy").exists():
        encoder = FrozenEncoder(RECIPE.model.backbone).eval()
        encoder.backbone.init_weights()
        encoder.remember_features()
        folder.mkdir(parents=True, exist_ok=True)
        np.save(file, encode_images(encoder, images.read, len(images), RECIPE.data.image_size))
    return Samples(torch.from_numpy(np.load(file)), images.labels)


def train_head(parts: Sequence[tuple[Samples, int]], class_count: int, seed: int = 0) -> nn.Module:
    """The recipe's stage "head". Each part gives so many samples to a step, balanced over its classes."""
    head = ClassifierHead(parts[0][0].features.shape[1], class_count, standardise=True)
    updater, schedule = Updater(head, **RECIPE.optim_wrapper), LRSchedule(**RECIPE.lr_schedule)
    samplers = [(part, BalancedSampler(part.labels, class_count, count, seed)) for part, count in parts]
    for step in range(steps := RECIPE.stages.head.steps):
        features, labels = zip(*(part.subset(sampler.batch(step)) for part, sampler in samplers), strict=True)
        loss = F.cross_entropy(head(torch.cat(features)), torch.from_numpy(np.concatenate(labels)))
        loss.backward()
        updater.update(updater.peak_lr * schedule.factor(step, steps), updater.exchange_gradients().item())
    return head.eval()


@torch.no_grad()
def macro_f1(model: nn.Module, samples: Samples) -> float:
    return 100 * overall_scores(samples.labels, model(samples.features).argmax(dim=1).numpy())["macro_f1"]
