"""How an image is shown to a detector outside training."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmconsistent.data.images import StrPath, image_size, read_image
from mmconsistent.data.pixel_range import PixelRange
from mmconsistent.detection.data.views import Photo, View, plain_view

LEAST_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Framing:
    """An image is resized to fit ``image_size`` and ``short_side``. No ``short_side`` means a square."""

    image_size: int
    short_side: int | None = None
    pixel_range: PixelRange = None

    @classmethod
    def of(cls, data_settings: Mapping[str, Any], pixel_range: PixelRange = None) -> "Framing":
        return cls(data_settings["image_size"], data_settings.get("short_side"), pixel_range)

    def resized(self, image_size: int) -> "Framing":
        short_side = self.short_side and round(self.short_side * image_size / self.image_size)
        return replace(self, image_size=image_size, short_side=short_side)

    def read(self, path: StrPath) -> list[View]:
        pixels = read_image(path, min_long_side=self.image_size, pixel_range=self.pixel_range)
        return self.views(Photo(pixels, image_size(path), path=str(path)))

    def views(self, photo: Photo) -> list[View]:
        """What ``detect`` takes for one image."""
        return [plain_view(photo, self.image_size, self.short_side)]
