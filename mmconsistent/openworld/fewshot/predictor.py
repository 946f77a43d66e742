"""Classifying new images from a folder of a few examples of each class, without training."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from mmconsistent.backbones import backbone_settings
from mmconsistent.classification.inference import prepare_image
from mmconsistent.data.images import find_pixel_range
from mmconsistent.engine.checkpoint import Checkpoint, load_checkpoint, restore_model
from mmconsistent.engine.devices import chosen_device
from mmconsistent.errors import UserError
from mmconsistent.openworld.fewshot.learner import FewShotLearner
from mmconsistent.openworld.fewshot.methods import NearestClassMean
from mmconsistent.openworld.samples import Squares, read_samples

PRETRAINED_SIZE = 224
MAX_EXAMPLES = 2000  # a few-shot model holds their feature maps in memory


class FewShotPredictor:
    """It has the interface of ``ClassifierPredictor``.

    Args:
        model: A few-shot run or checkpoint, which brings its method; or whatever ``--backbone`` takes, for which
            the nearest class mean decides.
        examples: Class folders, or a detection set whose boxes are the examples.
    """

    @torch.no_grad()
    def __init__(self, model: str, examples: Path, device: str | int | None = None) -> None:
        samples = read_samples(examples, None, None, min_box=1).without_empty_classes()
        if len(samples.classes) < 2 or len(samples) > MAX_EXAMPLES:
            raise UserError(
                f"{examples} has {len(samples):,} examples of {len(samples.classes)} classes. Give at least two "
                f"classes; with over {MAX_EXAMPLES:,} examples, train with `fit classification`."
            )
        checkpoint = _few_shot_checkpoint(Path(model))
        self.pixel_ranges = [(checkpoint and checkpoint.meta.pixel_range) or find_pixel_range(samples.paths)]
        samples = replace(samples, pixel_range=self.pixel_ranges[0])
        self.device = chosen_device(device)
        self.learner = _learner(model, checkpoint).to(self.device).eval()
        self.classes, self.image_size = samples.classes, self.learner.image_size
        self.label_numbers = list(range(len(self.classes)))
        squares = Squares(samples, self.image_size)
        self.support = [self._describe(squares.stack(members)) for members in samples.members()]

    def to(self, device: str | int | None) -> None:
        self.device = chosen_device(device)
        self.learner.to(self.device)
        self.support = [examples.to(self.device) for examples in self.support]

    @torch.no_grad()
    def probabilities(self, images: Sequence[np.ndarray]) -> np.ndarray:
        if not len(images):
            return np.zeros((0, len(self.classes)), np.float32)
        queries = self._describe(torch.stack([prepare_image(image, self.image_size) for image in images]))
        return self.learner.method(queries, self.support).softmax(1).cpu().numpy()

    def _describe(self, images: Tensor) -> Tensor:
        described = (self.learner(group.to(self.device)) for group in images.split(16))
        if isinstance(self.learner.method, NearestClassMean):  # it reads only the mean, so the maps need not be kept
            described = (descriptors.mean(1, keepdim=True) for descriptors in described)
        return torch.cat(list(described))


def _few_shot_checkpoint(path: Path) -> Checkpoint | None:
    if path.is_dir() or path.suffix == ".pth":
        with suppress(UserError):  # it may be another tool's weights; if not, reading them says what is wrong
            checkpoint = load_checkpoint(path)
            if checkpoint.meta.config["model"]["type"] == FewShotLearner.__name__:
                return checkpoint
    return None


def _learner(model: str, checkpoint: Checkpoint | None) -> FewShotLearner:
    if checkpoint is not None:
        return cast(FewShotLearner, restore_model(checkpoint))
    backbone = {"type": "TimmBackbone", **backbone_settings(model)}
    if "name" not in backbone:
        raise UserError(f"{model} does not say its architecture. Give a timm name, or a file from `export`.")
    learner = FewShotLearner((), backbone, {"type": "NearestClassMean"}, PRETRAINED_SIZE)
    learner.init_weights()
    return learner
