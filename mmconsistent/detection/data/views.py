"""Augmented views of an image, each with the matrix that maps the original's coordinates into it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from mmconsistent.detection.boxes import transfer_boxes
from mmconsistent.detection.data.photometric import COLOUR_OPS, FILL, erase_patches, recolour
from mmconsistent.detection.data.stock_transforms import StockTransforms
from mmconsistent.engine.units import Pixels
from mmconsistent.errors import UserError, suggest
from mmconsistent.inference.cutting import Photo, resize_photo
from mmconsistent.inference.tiles import Tile, Window

WARPS = ("shift_x", "shift_y", "rotate", "shear", "zoom")


class View(NamedTuple):
    image: Tensor  # (3, H, W) uint8 RGB
    matrix: np.ndarray  # (3, 3), from the original
    original_size: tuple[int, int]  # width, height
    boxes: np.ndarray
    labels: np.ndarray
    min_visible: float = 0.0
    path: str | None = None
    window: Window | None = None
    tile: Tile | None = None  # where it is one of several views that ``detect`` merges
    canvas: tuple[int, int] = (0, 0)  # the width and height that its batch is padded to, at least

    def to_sample(self, device: torch.device | str = "cpu", **metainfo: Any) -> DetDataSample:
        height, width = self.image.shape[1:]
        sample = DetDataSample(
            metainfo={
                "img_shape": (height, width),
                "ori_shape": self.original_size[::-1],
                "scale_factor": (width / self.original_size[0], height / self.original_size[1]),
                "homography_matrix": self.matrix,
                "min_visible": self.min_visible,
                "img_path": self.path,
                "window": self.window,
                **metainfo,
            }
        )
        boxes, labels = (torch.tensor(values).to(device, non_blocking=True) for values in (self.boxes, self.labels))
        sample.gt_instances = InstanceData(bboxes=boxes, labels=labels)
        return sample


@dataclass
class ViewRecipe:
    """Resize, flip, one colour operation, one warp and erasing.

    Attributes:
        long_side: The most that the long side may measure.
        short_side: The range from which the short side is drawn.
        flip, vertical_flip: The chances of a mirror image.
        quarter_turn: The chance of a turn by 90 degrees, either way. With both flips, images have no "up".
        colour: The operations of which one is drawn; True for the paper's nine.
        transforms: MMDetection's photometric transforms, such as ``dict(type="PhotoMetricDistortion")``. All apply.
        warps: The warps of which one is drawn. The canvas keeps its size.
        zoom: The range of the "zoom" warp, which also shifts.
        min_visible: A box is dropped unless more than this share of it stays on the canvas.
    """

    long_side: Pixels
    short_side: Sequence[Pixels]
    flip: float = 0.5
    vertical_flip: float = 0.0
    quarter_turn: float = 0.0
    colour: bool | Sequence[str] = False
    transforms: Sequence[Mapping[str, Any]] = ()
    warps: Sequence[str] = ()
    zoom: Sequence[float] = (0.6, 1.5)
    erase: bool = False
    min_visible: float = 0.0

    def __post_init__(self) -> None:
        if len(self.short_side) != 2 or not 0 < self.short_side[0] <= self.short_side[1]:
            raise UserError(f"A view's short_side is [least, most], not {self.short_side}.")
        for names, valid in ((self.warps, WARPS), (self._colour_ops(), COLOUR_OPS)):
            for name in names:
                if name not in valid:
                    raise UserError(f"A view has no operation '{name}'. {suggest(name, valid)}")
        self._transforms = StockTransforms(self.transforms)

    def draw_short_side(self, rng: np.random.Generator) -> int:
        return int(rng.integers(self.short_side[0], self.short_side[1] + 1))

    def __call__(
        self, photo: Photo, rng: np.random.Generator, short_side: int | None = None, canvas: tuple[int, int] = (0, 0)
    ) -> View:
        short_side = short_side or self.draw_short_side(rng)
        pixels, matrix = resize_photo(photo, self.long_side, short_side)
        pixels, matrix = self._turned(pixels, matrix, rng)
        height, width = pixels.shape[:2]
        if self.transforms:
            pixels = self._transforms(pixels, rng)
        colour_first = rng.random() < 0.5
        if self.colour and colour_first:
            pixels = recolour(pixels, self._colour_ops(), rng)
        if self.warps:
            warp = self._draw_warp(width, height, rng)
            pixels, matrix = _warped(pixels, warp), warp @ matrix
        if self.colour and not colour_first:
            pixels = recolour(pixels, self._colour_ops(), rng)
        if self.erase:
            pixels = erase_patches(pixels, rng)
        boxes, labels = photo.boxes, photo.labels
        if len(boxes):
            moved, kept = transfer_boxes(torch.tensor(boxes), torch.tensor(matrix), (height, width), self.min_visible)
            boxes, labels = moved[kept].numpy(), labels[kept.numpy()]
        image = _channels_first(pixels)
        return View(image, matrix, photo.size, boxes, labels, self.min_visible, photo.path, photo.window, canvas=canvas)

    def _turned(
        self, pixels: np.ndarray, matrix: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        height, width = pixels.shape[:2]
        if rng.random() < self.flip:
            pixels, matrix = cv2.flip(pixels, 1, dst=pixels), _affine(-1, 0, width, 0, 1, 0) @ matrix
        if self.vertical_flip and rng.random() < self.vertical_flip:
            pixels, matrix = cv2.flip(pixels, 0), _affine(1, 0, 0, 0, -1, height) @ matrix
        if self.quarter_turn and rng.random() < self.quarter_turn:
            if rng.random() < 0.5:
                return cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE), _affine(0, -1, height, 1, 0, 0) @ matrix
            return cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE), _affine(0, 1, 0, -1, 0, width) @ matrix
        return pixels, matrix

    def _colour_ops(self) -> Sequence[str]:
        return tuple(COLOUR_OPS) if isinstance(self.colour, bool) else self.colour

    def _draw_warp(self, width: int, height: int, rng: np.random.Generator) -> np.ndarray:
        name = self.warps[int(rng.integers(len(self.warps)))]
        if name == "shift_x":
            return _shift(rng.uniform(-0.1, 0.1) * width, 0)
        if name == "shift_y":
            return _shift(0, rng.uniform(-0.1, 0.1) * height)
        if name == "zoom":
            factor = math.exp(rng.uniform(*np.log(self.zoom)))
            left, top = (1 - factor) * rng.random(2) * (width, height)
            return _affine(factor, 0, left, 0, factor, top)
        first, second = np.radians(rng.uniform(-30, 30, 2))
        if name == "shear":
            return _affine(1, 0, 0, math.tan(second), 1, 0) @ _affine(1, math.tan(first), 0, 0, 1, 0)
        rotation = _affine(math.cos(first), -math.sin(first), 0, math.sin(first), math.cos(first), 0)
        return _shift(width / 2, height / 2) @ rotation @ _shift(-width / 2, -height / 2)


def plain_view(photo: Photo, long_side: int, short_side: int | None = None) -> View:
    """The view for scoring and predicting: only resized, and without labels."""
    pixels, matrix = resize_photo(photo, long_side, short_side or long_side)
    return View(
        _channels_first(pixels), matrix, photo.size, photo.boxes[:0], photo.labels[:0], 0.0, photo.path, photo.window
    )


def _warped(pixels: np.ndarray, warp: np.ndarray) -> np.ndarray:
    between_centres = _shift(-0.5, -0.5) @ warp @ _shift(0.5, 0.5)  # OpenCV puts a pixel's centre at whole numbers
    is_slanted = warp[0, 1] or warp[1, 0]  # for that, OpenCV is nearly twice as fast on four channels
    source = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA) if is_slanted else pixels
    warped = cv2.warpAffine(source, between_centres[:2], pixels.shape[1::-1], borderValue=(FILL,) * 3)
    return cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB, dst=pixels) if is_slanted else warped


def _channels_first(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).permute(2, 0, 1)


def _affine(*first_two_rows: float) -> np.ndarray:
    return np.array([*first_two_rows, 0, 0, 1], np.float64).reshape(3, 3)


def _shift(x: float, y: float) -> np.ndarray:
    return _affine(1, 0, x, 0, 1, y)
