"""The TIFF files of sensors and maps, which Pillow misreads or refuses: deep, signed, or with further bands."""

from math import prod
from typing import IO, Any

import numpy as np

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_ASSOCIATED_ALPHA, _ALPHA = 1, 2
_MAX_UNNAMED_BANDS = 16


class Tiff:
    """The first picture of a file. Only ``values`` decodes it."""

    def __init__(self, file: IO[bytes]) -> None:
        import tifffile  # most sets have no TIFF

        self._series: Any = tifffile.TiffFile(file, name="image.tif", is_ome=False).series[0]
        self._page = page = self._series.keyframe
        axes, shape = self._series.axes, self._series.shape
        if axes == "QYX" and shape[2] <= _MAX_UNNAMED_BANDS < shape[0]:  # an (H, W, C) array saved as H pages
            axes = "YXS"
        elif "S" not in axes:
            axes = axes.replace("C", "S")
        self._axes, lengths = axes, dict(zip(axes, shape, strict=True))
        self.size: tuple[int, int] = (lengths.get("X", 1), lengths.get("Y", 1))
        self.bands: int = lengths.get("S", 1)
        self.pages = prod(shape) // max(prod(self.size) * self.bands, 1)
        self.orientation = int(page.tags.valueof("Orientation", 1))
        self.is_deep = page.bitspersample > 8 or page.sampleformat != 1
        self._colours = 3 if self.bands > 2 else 1
        self._alpha = next(iter(page.extrasamples), None) if self.bands == self._colours + 1 else None
        is_photo = self.bands == page.samplesperpixel == (3 if page.photometric == _RGB else 1) and not self.is_deep
        self.needs_own_reader = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) and not is_photo

    def values(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The first band or the first three, (H, W, 1 or 3), and the opacity, (H, W) from 0 to 1, if there is any."""
        whole = self._series.asarray() if self.pages == 1 else self._first_page()
        axes = [axis for axis in self._axes if axis in "YXS"]
        lengths = {"Y": self.size[1], "X": self.size[0], "S": self.bands}
        axes += [axis for axis in "YXS" if axis not in axes]
        bands = whole.reshape([lengths[axis] for axis in axes]).transpose([axes.index(axis) for axis in "YXS"])
        if bands.dtype.kind not in "uif":
            raise ValueError(f"its pixels are of the type {bands.dtype}")
        colours = bands[..., : self._colours]
        if self._page.photometric == _MIN_IS_WHITE:
            colours = 2**self._page.bitspersample - 1 - colours if bands.dtype.kind == "u" else -colours
        return colours, _as_opacity(bands[..., -1]) if self._alpha in (_ASSOCIATED_ALPHA, _ALPHA) else None

    def _first_page(self) -> np.ndarray:
        """Of a stack, whose channels may lie on pages of their own."""
        if self.bands == self._page.samplesperpixel:
            return self._page.asarray()
        stride = prod(self._series.shape[self._axes.index("S") + 1 : -2])
        return np.stack([self._series.asarray(key=band * stride) for band in range(self.bands)])


def _as_opacity(band: np.ndarray) -> np.ndarray | None:
    """Writers tag any fourth band as alpha, also infrared. A true one is a mask: nearly all clear or opaque."""
    opaque = 1 if band.dtype.kind == "f" else np.iinfo(band.dtype).max
    is_mask = (band == opaque).any() and ((band == 0) | (band == opaque)).mean() >= 0.9
    return np.nan_to_num(band / opaque).clip(0, 1) if is_mask else None
