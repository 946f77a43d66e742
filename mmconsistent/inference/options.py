"""Refusing the options of ``load`` that do not fit a model."""

from mmconsistent.errors import UserError
from mmconsistent.inference.cutting import LEAST_IMAGE_SIZE


def check_detector_options(
    threshold: float | None = None, image_size: int | None = None, models: int = 1, flips: bool = False
) -> None:
    if models > 1 or flips:
        raise UserError("Averaging several models, or flips, applies to classifiers only.")
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold is a score from 0 to 1, not {threshold}.")
    if image_size is not None and image_size < LEAST_IMAGE_SIZE:
        raise UserError(f"--image-size must be at least {LEAST_IMAGE_SIZE}, not {image_size}.")


def check_classifier_options(threshold: float | None = None, image_size: int | None = None) -> None:
    if threshold is not None:
        raise UserError("A threshold applies to detectors only.")
    if image_size is not None:
        raise UserError("--image-size applies to detectors only: a classifier sees the size that it was trained at.")
