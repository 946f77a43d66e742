"""The upright box around whatever was drawn."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmconsistent.data.formats.files import coordinate
from mmconsistent.data.images import UnreadableImage, image_size

Box = tuple[float, float, float, float]  # x1, y1, x2, y2

FRACTION_LIMIT = 1.5  # no object ends within an image's first pixel, and a box in fractions may overshoot 1


def around_points(points: Any) -> Box:
    """``points`` is a list of x, y pairs."""
    if not isinstance(points, list) or not points or not all(isinstance(p, list) and len(p) == 2 for p in points):
        raise ValueError("its points must be a list of x, y pairs")
    xs, ys = ([coordinate(point[axis]) for point in points] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def around_turned(box: Sequence[float], degrees: float, pivot: tuple[float, float] | None = None) -> Box:
    """The box is turned clockwise, as seen on the screen, about ``pivot`` or else its centre."""
    x1, y1, x2, y2 = box
    if not degrees:
        return x1, y1, x2, y2
    x0, y0 = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = [(x - x0, y - y0) for x in (x1, x2) for y in (y1, y2)]
    return around_points([[x0 + x * cos - y * sin, y0 + x * sin + y * cos] for x, y in offsets])


def around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height


def stated_rotation(value: Any) -> float:
    """The degrees in an attribute called "rotation". Users make attributes of that name too, with words in them."""
    try:
        return 0 if isinstance(value, bool) else coordinate(value or 0)
    except ValueError:
        return 0


def in_fractions(boxes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """(M,) which of the boxes (M, 4), in a format that counts pixels, are really fractions of the image.

    Those are all of them, or else those of an image on which every box ends within the first pixel. Among pixels, a
    box of whole numbers such as 0, 0, 1, 1 is a placeholder.
    """
    is_small = boxes.max(axis=1) < FRACTION_LIMIT
    if is_small.all():
        return is_small
    return np.isin(owners, owners[is_small & (boxes % 1 != 0).any(axis=1)]) & ~np.isin(owners, owners[~is_small])


def to_pixels(
    boxes: np.ndarray, owners: np.ndarray, are_fractions: np.ndarray, paths: Sequence[str], sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Boxes (M, 4) and sizes (N, 2), with the fractions scaled by the stated size or else the upright image's."""
    sizes = sizes.copy()
    for owner in np.unique(owners[are_fractions]).tolist():
        if not sizes[owner].all():
            try:
                sizes[owner] = image_size(paths[owner])
            except UnreadableImage:
                sizes[owner] = 1  # the fractions stay as they are, and `upright` reports the image
    return np.where(are_fractions[:, None], boxes * np.tile(sizes[owners], 2), boxes), sizes
