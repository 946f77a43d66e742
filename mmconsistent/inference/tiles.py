"""Cutting a large image into overlapping tiles, so that its small objects keep their size."""

import math
from typing import NamedTuple

import numpy as np

OVERLAP = 0.25  # of a tile's side. An object up to this size lies whole in some tile
COARSER = 3  # larger objects are left to tiles this many times as wide, and so on up to the whole image
SLACK = 1.15  # neighbouring tiles and levels both answer near their border, so that no object falls between them

Window = tuple[int, int, int, int]  # x1, y1, x2, y2 in the original's pixels


class Tile(NamedTuple):
    """It answers for the objects whose middle is in ``core``, and whose longer side is within ``sizes``."""

    window: Window
    core: tuple[float, float, float, float]
    sizes: tuple[float, float]

    def answers_for(self, boxes: np.ndarray) -> np.ndarray:
        """A mask of (M, 4) boxes in the original's pixels. It leaves out what the tile's border has cut."""
        middles, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).max(1)
        in_core = ((middles >= self.core[:2]) & (middles <= self.core[2:])).all(1)
        return in_core & (sides >= self.sizes[0]) & (sides <= self.sizes[1])


def lay_tiles(size: tuple[int, int], side: float) -> list[Tile]:
    """The tiles of an image of ``size`` (width, height), from those of ``side`` pixels to the one that is all of it."""
    tiles, least = [], 0.0
    while side * SLACK < max(size):
        most = OVERLAP * side
        for top, bottom, core_top, core_bottom in _spans(size[1], round(side)):
            for left, right, core_left, core_right in _spans(size[0], round(side)):
                core = core_left, core_top, core_right, core_bottom
                tiles.append(Tile((left, top, right, bottom), core, (least, most)))
        side, least = COARSER * side, most / SLACK**2
    return [*tiles, Tile((0, 0, *size), (-math.inf, -math.inf, math.inf, math.inf), (least, math.inf))]


def _spans(length: int, side: int) -> list[tuple[int, int, float, float]]:
    """Along one axis: where each tile starts and ends, and where its core does."""
    count = 1 + max(0, math.ceil((length - side) / ((1 - OVERLAP) * side)))
    margin = OVERLAP * side / 2 / SLACK
    return [
        (
            start,
            min(length, start + side),
            start + margin if number > 0 else -math.inf,
            start + side - margin if number < count - 1 else math.inf,
        )
        for number, start in enumerate(np.linspace(0, max(0, length - side), count).round().astype(int).tolist())
    ]
