"""From the boxes in an image's views to those of the image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SAME_OBJECT_IOU = 0.6


class Found(NamedTuple):
    """Boxes, best first."""

    boxes: np.ndarray  # (K, 4) float32 x1, y1, x2, y2
    scores: np.ndarray  # (K,) float32
    labels: np.ndarray  # (K,) int64

    def take(self, rows: Any) -> "Found":
        return Found(*(column[rows] for column in self))


def join_views(views: Sequence[Any], found: Sequence[Found], min_side: float, max_boxes: int) -> Found:
    """An image's boxes in its own pixels, from those in each view that a ``Cutting`` made of it."""
    parts = [_in_original(boxes, view, min_side) for view, boxes in zip(views, found, strict=True)]
    if len(parts) == 1:
        return parts[0]
    joined = Found(*map(np.concatenate, zip(*parts, strict=True)))
    return joined.take(_best_apart(joined, max_boxes))


def _in_original(found: Found, view: Any, min_side: float) -> Found:
    corners = found.boxes.reshape(-1, 2, 2).clip(0, tuple(view.image.shape[:0:-1]))
    back = np.linalg.inv(view.matrix)
    corners = np.sort(corners @ back[:2, :2].T + back[:2, 2], axis=1).clip(0, view.original_size)
    boxes = corners.reshape(-1, 4).astype(np.float32)
    kept = (boxes[:, 2:] - boxes[:, :2] > min_side).all(1)
    if view.tile is not None:
        kept &= view.tile.answers_for(boxes)
    return found._replace(boxes=boxes).take(kept)


def _best_apart(found: Found, count: int) -> list[int]:
    """NMS within each class, which stops once it has ``count`` boxes."""
    areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
    waiting, kept = np.argsort(-found.scores, kind="stable"), list[int]()
    while len(waiting) and len(kept) < count:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        box, others = found.boxes[best], found.boxes[waiting]
        shared = (np.minimum(others[:, 2:], box[2:]) - np.maximum(others[:, :2], box[:2])).clip(min=0).prod(1)
        overlaps = shared > SAME_OBJECT_IOU * (areas[waiting] + areas[best] - shared)
        waiting = waiting[~(overlaps & (found.labels[waiting] == found.labels[best]))]
    return kept
