"""Box arithmetic. Boxes are x1, y1, x2, y2, and a pixel's corner is at whole numbers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_LOG_GROWTH = math.log(62.5)
_LEAST_AREA = 1e-6


def decode_deltas(centres: Tensor, sides: Tensor | float, deltas: Tensor, dim: int) -> Tensor:
    """Boxes from anchors and (dx, dy, dw, dh) along ``dim``, with standard deviations 0.1, 0.1, 0.2 and 0.2."""
    shifts, growths = deltas.float().split(2, dim)
    middles = centres + 0.1 * sides * shifts
    halves = 0.5 * sides * (0.2 * growths).clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH).exp()
    return torch.cat([middles - halves, middles + halves], dim)


def transfer_boxes(
    boxes: Tensor, matrix: Tensor, size: tuple[int, int], min_visible: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Map (M, 4) boxes through a 3 × 3 affine matrix into an image of ``size`` (height, width).

    Returns the boxes that enclose the mapped corners, cut to the image, and a mask of those that keep more than
    ``min_visible`` of their area.
    """
    corners = boxes.float()[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 1, 2)
    matrix = matrix.to(corners)
    mapped = (corners * matrix[:2, :2]).sum(3) + matrix[:2, 2]  # (M, 4, 2); a matmul may run in reduced precision
    whole = torch.cat([mapped.amin(1), mapped.amax(1)], 1)
    cut = clip_boxes(whole, size)
    return cut, _areas(cut) > min_visible * _areas(whole)


def clip_boxes(boxes: Tensor, size: tuple[int, int]) -> Tensor:
    height, width = size
    return torch.minimum(boxes.clamp(min=0), boxes.new_tensor([width, height, width, height]))


def generalised_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """The GIoU of each box with its counterpart, both (..., 4). MMDetection's and torchvision's make a GPU wait."""
    (starts, ends), (other_starts, other_ends) = boxes.split(2, -1), others.split(2, -1)
    areas = _product(ends - starts) + _product(other_ends - other_starts)
    overlaps = _product((torch.minimum(ends, other_ends) - torch.maximum(starts, other_starts)).clamp(min=0))
    unions = (areas - overlaps).clamp(min=_LEAST_AREA)
    hull_sides = (torch.maximum(ends, other_ends) - torch.minimum(starts, other_starts)).clamp(min=0)
    hulls = _product(hull_sides).clamp(min=_LEAST_AREA)
    return overlaps / unions - (hulls - unions) / hulls


def padded_truth(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each image's boxes and labels as (B, M, 4) and (B, M). Every image ends in empty boxes with the label -1."""
    rows = max(map(len, boxes)) + 1

    def stacked(tensors: Sequence[Tensor], value: int) -> Tensor:
        filler = tensors[0].new_full((rows, *tensors[0].shape[1:]), value)
        return torch.cat([part for own in tensors for part in (own, filler[len(own) :])]).unflatten(0, (-1, rows))

    return stacked(boxes, 0), stacked(labels, -1)


def _areas(boxes: Tensor) -> Tensor:
    return _product(boxes[:, 2:] - boxes[:, :2])


def _product(sides: Tensor) -> Tensor:
    widths, heights = sides.unbind(-1)  # the gradient of ``prod`` looks for zeros, for which a GPU waits
    return widths * heights
