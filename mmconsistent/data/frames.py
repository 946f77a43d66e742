"""Moving boxes from the frame in which they were drawn to the upright, full-size picture."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.data.images import ImageHeader
from mmconsistent.errors import UserError

FRAME_TOLERANCE = 1.0  # pixels; tools that count from 1 overshoot the frame by this much


def boxes_to_upright(boxes: np.ndarray, stated_size: tuple[int, int], header: ImageHeader) -> tuple[np.ndarray, float]:
    """Boxes (K, 4) in the upright picture's pixels, and the factor by which their areas grew.

    ``stated_size`` is the width and height that the labels give, 0 when unknown. It tells which frame the labelling
    tool showed. When it fits both the stored and the upright frame (a half turn, a square), upright is assumed.
    """
    upright, stored = header.upright_size, header.stored_size
    if stated_size == upright or not len(boxes):
        return boxes, 1.0
    if min(stated_size) <= 0:
        stated_size = stored if _fit(boxes, stored) and not _fit(boxes, upright) else upright
    drawn_on_its_side = _same_aspect(stated_size, upright[::-1]) and not _same_aspect(stated_size, upright)
    if not drawn_on_its_side:
        return _resize(boxes, stated_size, upright)
    if stated_size == upright[::-1] and _fit(boxes, upright) and not _fit(boxes, stated_size):
        return boxes, 1.0  # only the two size fields are swapped
    if header.orientation < 5:
        raise UserError(
            f"the labels say {stated_size[0]}x{stated_size[1]}, but the image is {upright[0]}x{upright[1]} and has "
            "no EXIF rotation; turn the image as it was when labelled, or correct the stated size"
        )
    boxes, growth = _resize(boxes, stated_size, stored)
    boxes = boxes[:, [1, 0, 3, 2]]  # orientations 5 to 8 are a transposition, then mirrorings
    if header.orientation in (6, 7):
        boxes[:, [0, 2]] = upright[0] - boxes[:, [2, 0]]
    if header.orientation in (7, 8):
        boxes[:, [1, 3]] = upright[1] - boxes[:, [3, 1]]
    return boxes, growth


def frame_is_unknown(boxes: np.ndarray, stated_size: Sequence[int], header: ImageHeader) -> bool:
    """Whether the boxes could as well have been drawn on the stored pixels as on the upright picture."""
    if min(stated_size) <= 0:
        return _fit(boxes, header.stored_size) and _fit(boxes, header.upright_size)
    return _same_aspect(header.stored_size, header.upright_size)


def _fit(boxes: np.ndarray, size: tuple[int, int]) -> bool:
    return bool((boxes[:, 2:] <= np.add(size, FRAME_TOLERANCE)).all())


def _same_aspect(size: tuple[int, int], other: tuple[int, int]) -> bool:
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) < 0.02  # resized sides are rounded


def _resize(boxes: np.ndarray, size: tuple[int, int], new_size: tuple[int, int]) -> tuple[np.ndarray, float]:
    scale = np.divide(new_size, size)
    return boxes * np.tile(scale, 2), float(scale.prod())
