"""How an image is shown to a detector: whole, or in tiles."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mmconsistent.data.images import StrPath, image_size, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.detection.data.views import Photo, View, plain_view
from mmconsistent.errors import UserError
from mmconsistent.inference.tiles import Tile, lay_tiles

LEAST_IMAGE_SIZE = 32
TILES_AT_OBJECTS = 0.75  # the share of labelled views that are drawn where an object is, however rare objects are


@dataclass(frozen=True)
class Framing:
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

    @classmethod
    def of(cls, data_settings: Mapping[str, Any], pixel_range: PixelRange = None) -> "Framing":
        return cls(
            data_settings["image_size"], data_settings.get("short_side"), pixel_range, data_settings.get("tiling", 1.0)
        )

    def resized(self, image_size: int) -> "Framing":
        short_side = self.short_side and round(self.short_side * image_size / self.image_size)
        return replace(self, image_size=image_size, short_side=short_side)

    def photo(self, path: StrPath, long_side: int | None = None) -> Photo:
        """Decoded with as many pixels as views of ``long_side`` need; by default, this framing's own."""
        needed = math.ceil(self.tiling * (long_side or self.image_size))
        pixels = read_image(path, min_long_side=needed, pixel_range=self.pixel_range)
        return Photo(pixels, image_size(path), path=str(path))

    def read(self, path: StrPath) -> list[View]:
        return self.views(self.photo(path))

    def views(self, photo: Photo) -> list[View]:
        """What ``detect`` takes for one image."""
        tiles = self.tiles(photo.size)
        if len(tiles) == 1:
            return [self.view(photo)]
        return [self.view(photo.crop(tile.window))._replace(tile=tile) for tile in tiles]

    def view(self, photo: Photo) -> View:
        return plain_view(photo, self.image_size, self.short_side)

    def tiles(self, size: tuple[int, int]) -> list[Tile]:
        return lay_tiles(size, max(max(size) / self.tiling, self.image_size))

    def draw_tile(self, photo: Photo, rng: np.random.Generator) -> Photo:
        """The part of a photo that a training view shows."""
        tiles = self.tiles(photo.size)
        if len(tiles) == 1:
            return photo
        if len(photo.boxes) and rng.random() < TILES_AT_OBJECTS:
            box = photo.boxes[rng.integers(len(photo.boxes))][None]
            tiles = [tile for tile in tiles if tile.answers_for(box)[0]]
        return photo.crop(tiles[rng.integers(len(tiles))].window)
