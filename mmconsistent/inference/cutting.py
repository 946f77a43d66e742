"""How an image is shown to a detector: resized whole, or in tiles."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import cv2
import numpy as np

from mmconsistent.data.images import StrPath, image_size, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.errors import UserError
from mmconsistent.inference.tiles import Tile, Window, lay_tiles

LEAST_IMAGE_SIZE = 32

SomeView = TypeVar("SomeView")
SomeCutting = TypeVar("SomeCutting", bound="Cutting")


class Photo(NamedTuple):
    """A decoded image. The pixels may be fewer than ``size`` says, when no view needs them all."""

    pixels: np.ndarray  # (h, w, 3) uint8 RGB
    size: tuple[int, int]  # the width and height that the boxes refer to
    boxes: np.ndarray = np.zeros((0, 4), np.float32)
    labels: np.ndarray = np.zeros(0, np.int64)
    path: str | None = None  # for a teacher that reads the image in a size of its own
    window: Window | None = None  # the part of the image that ``pixels`` shows; None for all of it

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Photo":
        return cls(pixels, (pixels.shape[1], pixels.shape[0]))

    def crop(self, window: Window) -> "Photo":
        """A part of a whole photo. Its size and boxes stay the whole one's."""
        scale = np.tile(np.divide(self.pixels.shape[1::-1], self.size), 2)
        left, top, right, bottom = (scale * window).round().astype(int)
        return self._replace(pixels=self.pixels[top:bottom, left:right], window=window)


class ArrayView(NamedTuple):
    image: np.ndarray  # (3, H, W) uint8 RGB
    matrix: np.ndarray  # (3, 3), from the original
    original_size: tuple[int, int]  # width, height
    tile: Tile | None = None  # where it is one of several views, whose boxes are merged


@dataclass(frozen=True)
class Cutting(ABC, Generic[SomeView]):
    """An image, or each of its tiles, is resized to fit ``image_size`` and ``short_side``.

    Attributes:
        short_side: None means a square.
        tiling: How many tiles' widths the image's long side measures. A tile is never smaller than ``image_size``.
    """

    image_size: int
    short_side: int | None = None
    pixel_range: PixelRange = None
    tiling: float = 1.0

    def __post_init__(self) -> None:
        if self.tiling < 1:
            raise UserError(f"data.tiling is the image's long side in tiles, from 1 up; got {self.tiling}.")

    def resized(self: SomeCutting, image_size: int) -> SomeCutting:
        short_side = self.short_side and round(self.short_side * image_size / self.image_size)
        return replace(self, image_size=image_size, short_side=short_side)

    def photo(self, path: StrPath, long_side: int | None = None) -> Photo:
        """Decoded with as many pixels as views of ``long_side`` need; by default, this framing's own."""
        needed = math.ceil(self.tiling * (long_side or self.image_size))
        pixels = read_image(path, min_long_side=needed, pixel_range=self.pixel_range)
        return Photo(pixels, image_size(path), path=str(path))

    def read(self, path: StrPath) -> list[SomeView]:
        return self.views(self.photo(path))

    def views(self, photo: Photo) -> list[SomeView]:
        """What a detector takes for one image."""
        tiles = self.tiles(photo.size)
        if len(tiles) == 1:
            return [self.view(photo)]
        return [self.view(photo.crop(tile.window), tile) for tile in tiles]

    def tiles(self, size: tuple[int, int]) -> list[Tile]:
        return lay_tiles(size, max(max(size) / self.tiling, self.image_size))

    @abstractmethod
    def view(self, photo: Photo, tile: Tile | None = None) -> SomeView:
        """``resize_photo``, in the form that the runtime takes."""


class ArrayCutting(Cutting[ArrayView]):
    def view(self, photo: Photo, tile: Tile | None = None) -> ArrayView:
        pixels, matrix = resize_photo(photo, self.image_size, self.short_side or self.image_size)
        return ArrayView(pixels.transpose(2, 0, 1), matrix, photo.size, tile)


def resized_sizes(sizes: np.ndarray, long_side: int, short_side: int) -> np.ndarray:
    """What images of (..., 2) sides measure once they just fit both limits."""
    factors = np.minimum(long_side / sizes.max(-1, keepdims=True), short_side / sizes.min(-1, keepdims=True))
    return np.maximum(1, (sizes * factors + 0.5).astype(np.int64))


def resize_photo(photo: Photo, long_side: int, short_side: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels, (H, W, 3), and the (3, 3) matrix that maps the original's coordinates into them."""
    left, top, right, bottom = photo.window or (0, 0, *photo.size)
    size = right - left, bottom - top
    width, height = resized_sizes(np.array(size), long_side, short_side).tolist()
    aliases = 2 * width < photo.pixels.shape[1]  # bilinear sampling would skip pixels
    pixels = cv2.resize(photo.pixels, (width, height), interpolation=cv2.INTER_AREA if aliases else cv2.INTER_LINEAR)
    across, down = width / size[0], height / size[1]
    return pixels, np.array([[across, 0, -left * across], [0, down, -top * down], [0, 0, 1]])
