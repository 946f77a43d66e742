"""Cutting an image into the views that torch takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.detection.data.views import Photo, View, plain_view
from mmconsistent.inference.cutting import Cutting
from mmconsistent.inference.tiles import Tile

TILES_AT_OBJECTS = 0.75  # the share of labelled views that are drawn where an object is, however rare objects are


class Framing(Cutting[View]):
    @classmethod
    def of(cls, data_settings: Mapping[str, Any], pixel_range: PixelRange = None) -> "Framing":
        return cls(
            data_settings["image_size"], data_settings.get("short_side"), pixel_range, data_settings.get("tiling", 1.0)
        )

    def view(self, photo: Photo, tile: Tile | None = None) -> View:
        return plain_view(photo, self.image_size, self.short_side)._replace(tile=tile)

    def draw_tile(self, photo: Photo, rng: np.random.Generator) -> Photo:
        """The part of a photo that a training view shows."""
        tiles = self.tiles(photo.size)
        if len(tiles) == 1:
            return photo
        if len(photo.boxes) and rng.random() < TILES_AT_OBJECTS:
            box = photo.boxes[rng.integers(len(photo.boxes))][None]
            tiles = [tile for tile in tiles if tile.answers_for(box)[0]]
        return photo.crop(tiles[rng.integers(len(tiles))].window)


def read_photo(images: DetectionSet, index: int, long_side: int) -> Photo:
    """An image of an upright set, with the boxes that are training targets."""
    span = images.span(index)
    objects = ~images.crowd[span]
    width, height = images.sizes[index].tolist()
    pixels = read_image(images.paths[index], min_long_side=long_side, pixel_range=images.pixel_range)
    return Photo(
        pixels, (width, height), images.boxes[span][objects], images.labels[span][objects], images.paths[index]
    )
