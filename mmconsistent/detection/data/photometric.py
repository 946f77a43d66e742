"""Changes to a view's pixels that leave its boxes where they are."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

FILL = 125

ColourOp = Callable[[Image.Image, int], Image.Image]  # takes a level from 1 to 9


def _enhancing(enhancer: type) -> ColourOp:
    return lambda image, level: enhancer(image).enhance(0.1 + 0.18 * level)


COLOUR_OPS: dict[str, ColourOp] = {
    "identity": lambda image, level: image,
    "autocontrast": lambda image, level: ImageOps.autocontrast(image),
    "equalize": lambda image, level: ImageOps.equalize(image),
    "saturation": _enhancing(ImageEnhance.Color),
    "contrast": _enhancing(ImageEnhance.Contrast),
    "brightness": _enhancing(ImageEnhance.Brightness),
    "sharpness": _enhancing(ImageEnhance.Sharpness),
    "solarize": lambda image, level: ImageOps.solarize(image, 256 * level // 10),
    "posterize": lambda image, level: ImageOps.posterize(image, 4 - 4 * level // 10),
}


def recolour(pixels: np.ndarray, names: Sequence[str], rng: np.random.Generator) -> np.ndarray:
    operation = COLOUR_OPS[names[int(rng.integers(len(names)))]]
    return np.array(operation(Image.fromarray(pixels), int(rng.integers(1, 10))))


def erase_patches(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fill one to four patches, each up to a fifth of the image's sides, in place."""
    sides = np.array(pixels.shape[:2])
    for share in rng.uniform(0, 0.2, rng.integers(1, 5)):
        height, width = (share * sides).astype(int)
        top, left = rng.integers(sides - (height, width) + 1)
        pixels[top : top + height, left : left + width] = FILL
    return pixels
