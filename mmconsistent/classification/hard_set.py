"""Choosing poor photos for a validation set of their own, without looking at any model."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.inference.squares import resize_square

_SIDE = 256  # sharpness compares only at one size
_OVEREXPOSED = 250


def photo_quality(image: np.ndarray) -> tuple[float, float]:
    """The variance of the Laplacian, which blur lowers, and the share of overexposed pixels."""
    grey = cv2.cvtColor(resize_square(image, _SIDE), cv2.COLOR_RGB2GRAY)
    return float(cv2.Laplacian(grey, cv2.CV_32F).var()), float((grey >= _OVEREXPOSED).mean())


def poorest_photos(samples: ClassificationSet, count: int) -> np.ndarray:
    """Sorted positions of the ``count`` worst by blur or by exposure, with each class in proportion to its size."""
    with ThreadPoolExecutor() as threads:
        quality = np.array(
            list(threads.map(lambda index: photo_quality(samples.read(index, _SIDE)), range(len(samples))))
        )
    standing = np.empty(len(samples))
    for label in np.unique(samples.labels):
        members = np.flatnonzero(samples.labels == label)
        sharpness, glare = quality[members].T
        worst_rank = np.minimum(_ranks(sharpness), _ranks(-glare))
        standing[members[np.lexsort((sharpness, worst_rank))]] = np.arange(1, len(members) + 1) / len(members)
    return np.sort(np.argsort(standing, kind="stable")[:count])


def _ranks(values: np.ndarray) -> np.ndarray:
    """1 for the lowest. Ties share the last of their places, so photos without any glare are not the worst in it."""
    return np.searchsorted(np.sort(values), values, side="right")
