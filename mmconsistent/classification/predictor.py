"""Classifying new images with one model, or with the mean of several."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmconsistent.classification.classifier import Classifier
from mmconsistent.classification.inference import prepare_image, probabilities_and_features
from mmconsistent.engine.checkpoint import Checkpoint, restore_model
from mmconsistent.engine.devices import chosen_device
from mmconsistent.errors import UserError


class ClassifierPredictor:
    """Averages the probabilities of loaded checkpoints, such as the folds of one recipe.

    They may differ in recipe, backbone, image size and the order of their classes.

    Attributes:
        classes, image_size: The first checkpoint's.
        label_numbers: The number of each class in the label map that it was trained with.
        pixel_ranges: The distinct ones among the checkpoints'.
        models: In eval mode, on ``device``; by default on the GPU if there is one.
    """

    def __init__(self, checkpoints: Sequence[Checkpoint], flips: bool = False, device: str | int | None = None) -> None:
        if not checkpoints:
            raise UserError("Give at least one model.")
        self.models = [_restore_classifier(checkpoint) for checkpoint in checkpoints]
        self.to(device)
        if len(self.models) > 1 and not all(model.has_named_classes for model in self.models):
            raise UserError("Discovery models do not average: each run numbers its groups in its own way.")
        self.classes, self.flips = self.models[0].classes, flips
        for model in self.models:
            if sorted(model.classes) != sorted(self.classes):
                raise UserError(f"Only models of the same classes average; got {self.classes} and {model.classes}.")
        self._sizes: list[int] = [checkpoint.meta.config["data"]["image_size"] for checkpoint in checkpoints]
        self.image_size = self._sizes[0]
        ranges = [checkpoint.meta.pixel_range for checkpoint in checkpoints]
        self.pixel_ranges = [values for number, values in enumerate(ranges) if values not in ranges[:number]]
        self._range_numbers = [self.pixel_ranges.index(values) for values in ranges]
        self.label_numbers: list[int] = checkpoints[0].meta.details.get("label_numbers", list(range(len(self.classes))))

    def to(self, device: str | int | None) -> None:
        for model in self.models:
            model.to(chosen_device(device))

    def prepare(self, image: np.ndarray) -> Tensor:
        """uint8 RGB (H, W, 3) -> uint8 (3, image_size, image_size), as in validation."""
        return prepare_image(image, self.image_size)

    @torch.no_grad()
    def probabilities(self, images: Sequence[np.ndarray], *under_other_ranges: Sequence[np.ndarray]) -> np.ndarray:
        """(N, C) for uint8 RGB images of any sizes, which go through each model as one batch.

        Deep images come as read under each of the ``pixel_ranges``.
        """
        total = np.zeros((len(images), len(self.classes)), np.float32)
        if not len(images):
            return total
        versions = (images, *under_other_ranges) if under_other_ranges else (images,) * len(self.pixel_ranges)
        kinds = list(zip(self._range_numbers, self._sizes, strict=True))
        batches = {
            (number, size): torch.stack([prepare_image(image, size) for image in versions[number]])
            for number, size in set(kinds)
        }
        for model, kind in zip(self.models, kinds, strict=True):
            own, _ = probabilities_and_features(model, batches[kind].to(model.logit_shift.device), self.flips)
            total += own.cpu().numpy()[:, [model.classes.index(name) for name in self.classes]]
        return total / len(self.models)


def _restore_classifier(checkpoint: Checkpoint) -> Classifier:
    model = restore_model(checkpoint)
    if not isinstance(model, Classifier):
        raise UserError(
            f"A {type(model).__name__} model has no classes of its own. Train a classifier on its backbone with "
            "--backbone, or give `predict` a few --examples of each class."
        )
    return model
