"""Changes to a view's pixels that leave its boxes where they are.

The colour operations give the pixels of Pillow's ``ImageOps`` and ``ImageEnhance``, several times faster. Most are
functions of a pixel's value, so Pillow works on the 256 values, and OpenCV looks the image up in the result.
"""

from collections.abc import Callable, Sequence
from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageOps

FILL = 125

ColourOp = Callable[[np.ndarray, int], np.ndarray]  # takes (H, W, 3) uint8 pixels, and a level from 1 to 9

_VALUES = np.arange(256, dtype=np.uint8)[None]
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def _autocontrast(pixels: np.ndarray, _level: int) -> np.ndarray:
    values = _VALUES[..., None].clip(pixels.min(0).min(0), pixels.max(0).max(0))  # (1, 256, 3)
    return _look_up(pixels, np.asarray(ImageOps.autocontrast(Image.fromarray(values))))


def _equalize(pixels: np.ndarray, _level: int) -> np.ndarray:
    tables = []
    for counts in np.reshape(Image.fromarray(pixels).histogram(), (3, 256)):
        step = counts[counts > 0][:-1].sum() // 255
        tables.append((step // 2 + counts.cumsum() - counts) // step if step else _VALUES[0])
    return _look_up(pixels, np.dstack(tables).clip(max=255).astype(np.uint8))


def _saturation(pixels: np.ndarray, level: int) -> np.ndarray:
    return _enhanced(cv2.cvtColor(_grey(pixels), cv2.COLOR_GRAY2RGB), pixels, level)


def _contrast(pixels: np.ndarray, level: int) -> np.ndarray:
    mean = int(cv2.mean(_grey(pixels))[0] + 0.5)
    return _look_up(pixels, _blend(np.full_like(_VALUES, mean), _VALUES, level))


def _brightness(pixels: np.ndarray, level: int) -> np.ndarray:
    return _look_up(pixels, _blend(np.zeros_like(_VALUES), _VALUES, level))


def _sharpness(pixels: np.ndarray, level: int) -> np.ndarray:
    smooth = cv2.filter2D(pixels, -1, _SMOOTH)
    smooth[[0, -1]], smooth[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return _enhanced(smooth, pixels, level)


def _solarize(pixels: np.ndarray, level: int) -> np.ndarray:
    return _look_up(pixels, np.asarray(ImageOps.solarize(Image.fromarray(_VALUES), 256 * level // 10)))


def _posterize(pixels: np.ndarray, level: int) -> np.ndarray:
    return _look_up(pixels, np.asarray(ImageOps.posterize(Image.fromarray(_VALUES), 4 - 4 * level // 10)))


COLOUR_OPS: dict[str, ColourOp] = {
    "identity": lambda pixels, level: pixels,
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "saturation": _saturation,
    "contrast": _contrast,
    "brightness": _brightness,
    "sharpness": _sharpness,
    "solarize": _solarize,
    "posterize": _posterize,
}


def recolour(pixels: np.ndarray, names: Sequence[str], rng: np.random.Generator) -> np.ndarray:
    """One of the named operations, which may overwrite ``pixels``."""
    operation = COLOUR_OPS[names[int(rng.integers(len(names)))]]
    return operation(pixels, int(rng.integers(1, 10)))


def erase_patches(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill one to four patches, each up to a fifth of the image's sides, in place."""
    sides = np.array(pixels.shape[:2])
    for share in rng.uniform(0, 0.2, rng.integers(1, 5)):
        height, width = (share * sides).astype(int)
        top, left = rng.integers(sides - (height, width) + 1)
        pixels[top : top + height, left : left + width] = FILL
    return pixels


def _look_up(pixels: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.LUT(pixels, table, dst=pixels)


def _grey(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).convert("L"))  # OpenCV rounds its weights otherwise


def _enhanced(plain: np.ndarray, pixels: np.ndarray, level: int) -> np.ndarray:
    return (_quick_blend if _blends_agree(level) else _blend)(plain, pixels, level)


def _factor(level: int) -> float:
    return 0.1 + 0.18 * level


def _blend(plain: np.ndarray, pixels: np.ndarray, level: int) -> np.ndarray:
    """``plain`` at a factor of 0, ``pixels`` at 1, and beyond them above 1."""
    return np.array(Image.blend(Image.fromarray(plain), Image.fromarray(pixels), _factor(level)))


def _quick_blend(plain: np.ndarray, pixels: np.ndarray, level: int) -> np.ndarray:
    return cv2.addWeighted(plain, 1 - _factor(level), pixels, _factor(level), -0.49)  # Pillow rounds down


@cache
def _blends_agree(level: int) -> bool:
    """For all pairs of values. At a factor of 1.18, float32 leaves Pillow just short of some whole numbers."""
    plain, pixels = np.indices((256, 256), np.uint8)
    return np.array_equal(_quick_blend(plain, pixels, level), _blend(plain, pixels, level))
