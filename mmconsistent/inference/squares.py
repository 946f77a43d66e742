"""How an image is shown to a classifier."""

import cv2
import numpy as np


def resize_square(image: np.ndarray, size: int) -> np.ndarray:
    """The whole image (H, W, 3), stretched to a square. Evaluation does nothing else."""
    shrinks = min(image.shape[:2]) >= size
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def decoded_side(size: int) -> int:
    """The long side to decode at least, so that the short side too covers ``size`` in all but panoramas."""
    return 2 * size
