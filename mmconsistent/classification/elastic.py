"""Elastic deformation (Simard et al. 2003)."""

import cv2
import numpy as np


def elastic_field(height: int, width: int, rng: np.random.Generator, *, sigma: float, alpha: float) -> np.ndarray:
    """(H, W, 2) x and y displacements in pixels: α · (G_σ ∗ u), with u uniform in [−1, 1]."""
    noise = rng.uniform(-1, 1, (height, width, 2)).astype(np.float32)
    return alpha * cv2.GaussianBlur(noise, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def deform(image: np.ndarray, field: np.ndarray) -> np.ndarray:
    """output(p) = image(p + field(p)), sampled bilinearly with reflected borders."""
    rows, columns = np.indices(image.shape[:2], np.float32)
    return cv2.remap(image, columns + field[..., 0], rows + field[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT)
