"""Pictures with boxes and captions."""

import colorsys
from collections.abc import Sequence
from math import ceil, sqrt

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageOps

from mmconsistent.data.images import readable_name
from mmconsistent.data.lettering import legible, lettering

MIN_LONG_SIDE = 384  # captions would hide a smaller picture


def label_colour(label: int) -> tuple[int, int, int]:
    """A bright colour on which black text reads. Golden-ratio steps of hue keep neighbouring labels apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.33 + label * 0.618034) % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw_boxes(
    image: np.ndarray | Image.Image, boxes: ArrayLike, captions: Sequence[str], labels: ArrayLike
) -> Image.Image:
    """A copy of an RGB picture with boxes (K, 4), x1, y1, x2, y2, in their labels' colours.

    An empty caption draws the box alone. A picture with a long side under ``MIN_LONG_SIDE`` is enlarged to it.
    """
    picture = _as_picture(image)
    scale = max(MIN_LONG_SIDE / max(picture.size), 1)
    picture = picture.resize((round(picture.width * scale), round(picture.height * scale)))
    line = max(2, round(max(picture.size) / 400))
    font_size = max(12, round(max(picture.size) / 55))
    points = (np.asarray(boxes, float).reshape(-1, 2, 2) * scale).clip(0, np.subtract(picture.size, 1))
    corners = np.sort(points, axis=1).reshape(-1, 4).tolist()
    colours = [label_colour(int(label)) for label in np.asarray(labels)]
    draw = ImageDraw.Draw(picture)
    for (x1, y1, x2, y2), colour in zip(corners, colours, strict=True):
        draw.rectangle((x1, y1, max(x2, x1 + 2 * line), max(y2, y1 + 2 * line)), outline=colour, width=line)
    for (x1, y1, _, _), colour, caption in zip(corners, colours, captions, strict=True):  # above all outlines
        if caption := _printable(caption):
            letters = lettering(caption, font_size)
            width, height = letters.width + 2 * line, letters.height
            left, top = max(min(x1, picture.width - width), 0), y1 - height if y1 >= height else y1
            draw.rectangle((left, top, left + width, top + height), fill=colour)
            picture.paste("black", (round(left) + line, round(top)), letters)
    return picture


def contact_sheet(
    images: Sequence[np.ndarray | Image.Image],
    captions: Sequence[str],
    *,
    cell: int = MIN_LONG_SIDE,
    columns: int | None = None,
) -> Image.Image:
    """A grid of pictures, each fitted into ``cell`` pixels above its caption. A caption may have several lines."""
    gap, line_height, font_size = 8, 17, 13
    lines_per_image = [caption.splitlines() for caption in captions]
    tiles = [ImageOps.pad(_as_picture(image), _tile_size(images, cell), color="#eeeeee") for image in images]
    tile_height = tiles[0].height if tiles else cell
    columns = columns or max(min(ceil(sqrt(len(tiles))), 6), 1)
    step_x, step_y = cell + gap, tile_height + line_height * max(map(len, lines_per_image), default=0) + 2 * gap
    sheet = Image.new("RGB", (gap + columns * step_x, gap + ceil(len(tiles) / columns) * step_y), "white")
    for index, (tile, lines) in enumerate(zip(tiles, lines_per_image, strict=True)):
        left, top = gap + index % columns * step_x, gap + index // columns * step_y
        sheet.paste(tile, (left, top))
        for row, text in enumerate(lines):
            position = (left, top + tile_height + 3 + row * line_height)
            if text := _printable(text):
                sheet.paste("black", position, _shortened(text, font_size, cell))
    return sheet


def _tile_size(images: Sequence[np.ndarray | Image.Image], cell: int) -> tuple[int, int]:
    """Square, unless all pictures are wider than tall."""
    sizes = [image.size if isinstance(image, Image.Image) else image.shape[1::-1] for image in images]
    return cell, min(cell, ceil(cell * max(height / width for width, height in sizes)))


def _as_picture(image: np.ndarray | Image.Image) -> Image.Image:
    return (image if isinstance(image, Image.Image) else Image.fromarray(image)).convert("RGB")


def _printable(text: str) -> str:
    return legible(readable_name(text[:200]))


def _shortened(text: str, font_size: int, width: int) -> Image.Image:
    while (letters := lettering(text, font_size)).width > width and len(text) > 1:
        text = text[: min(len(text) * width // letters.width, len(text) - 2)] + "…"
    return letters
