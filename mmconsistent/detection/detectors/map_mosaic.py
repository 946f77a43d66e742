"""Mosaics of a backbone's maps. They give a head new scenes without another pass through a frozen backbone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.boxes import transfer_boxes

MIN_VISIBLE = 0.3


class Piece(NamedTuple):
    """A window of one image of the batch, and where it goes. All in pixels, as (y, x)."""

    image: int
    start: Sequence[int]
    size: Sequence[int]
    place: Sequence[int]

    def of(self, maps: Tensor, stride: int) -> Tensor:
        rows, columns = (slice(a // stride, (a + b) // stride) for a, b in zip(self.start, self.size, strict=True))
        return maps[self.image : self.image + 1, :, rows, columns]

    def moved(self, instances: InstanceData, min_visible: float) -> InstanceData:
        shift = torch.tensor([[1.0, 0, -self.start[1]], [0, 1, -self.start[0]], [0, 0, 1]])
        boxes, kept = transfer_boxes(instances.bboxes, shift, (self.size[0], self.size[1]), min_visible)
        return InstanceData(bboxes=boxes + boxes.new_tensor([*self.place[::-1]] * 2), labels=instances.labels)[kept]


def map_mosaics(
    maps: Sequence[Tensor], samples: Sequence[DetDataSample], chance: float
) -> tuple[list[Tensor], list[DetDataSample]]:
    """Every four images give one: with this ``chance`` a window of each, cut at whole cells, and otherwise the first.

    The gain comes from a step's seeing so many images. Four mosaics of the same four images gain nothing.
    """
    shape = samples[0].batch_input_shape
    strides = [shape[0] // level.shape[2] for level in maps]
    per_image, mixed = [], []
    for image in range(0, len(samples), 4):
        sample = samples[image]
        if torch.rand(()) >= chance or min(shape) < 2 * max(strides):
            per_image.append([level[image : image + 1] for level in maps])
            mixed.append(sample)
            continue
        pieces = _draw_pieces(samples, image, max(strides))
        per_image.append([_joined([piece.of(*level) for piece in pieces]) for level in zip(maps, strides, strict=True)])
        mixed.append(joined := DetDataSample(metainfo={"pad_shape": shape}))
        for field, min_visible in (("gt_instances", MIN_VISIBLE), ("ignored_instances", 0.0)):
            if field in sample:
                parts = [piece.moved(getattr(samples[piece.image], field), min_visible) for piece in pieces]
                setattr(joined, field, InstanceData.cat(parts))
    return [torch.cat(level) for level in zip(*per_image, strict=True)], mixed


def _draw_pieces(samples: Sequence[DetDataSample], first: int, cell: int) -> list[Piece]:
    """Top left, top right, bottom left and bottom right."""
    spans = []
    for side in samples[0].batch_input_shape:
        margin = max(1, side // cell // 4)
        cut = cell * (margin + _draw_up_to(side // cell - 2 * margin))
        spans.append([(0, cut), (cut, side - cut)])
    pieces: list[Piece] = []
    for top, height in spans[0]:
        for left, width in spans[1]:
            image, size = (first + len(pieces)) % len(samples), (height, width)
            room = [max(0, own - side) for own, side in zip(samples[image].pad_shape, size, strict=True)]
            pieces.append(Piece(image, [cell * _draw_up_to(side // cell) for side in room], size, (top, left)))
    return pieces


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([torch.cat(list(parts[:2]), 3), torch.cat(list(parts[2:]), 3)], 2)


def _draw_up_to(most: int) -> int:
    return int(torch.randint(most + 1, ()))
