"""Harder forms of a fold: a pool that is mostly without objects, and photos laid out as large scenes."""

from pathlib import Path

import numpy as np
from PIL import Image

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import read_image

SCENE = 4000, 3000
TRIES = 100


def write_empty_pool(hidden: DetectionSet, folder: Path, empty_share: float = 0.9) -> None:
    """Most photos give way to a part of themselves that has no object, so the empty ones show the same places."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, emptied = np.random.default_rng(0), 0
    windows = [_empty_window(hidden.boxes[hidden.span(index)], size, rng) for index, size in enumerate(hidden.sizes)]
    for index in rng.permutation(len(hidden)):
        photo, name = Image.fromarray(read_image(hidden.paths[index])), "objects"
        if windows[index] is not None and emptied < empty_share * len(hidden):
            photo, name, emptied = photo.crop(windows[index]).resize(photo.size), "empty", emptied + 1
        photo.save(folder / f"{name}_{index}.jpg", quality=95)


def as_scenes(photos: DetectionSet, folder: Path) -> DetectionSet:
    """The photos side by side, at their own scale, on grey."""
    folder.mkdir(parents=True, exist_ok=True)
    cell = photos.sizes.max(0)
    columns, rows = np.array(SCENE) // cell
    scenes, slots = np.divmod(np.arange(len(photos)), columns * rows)
    corners = np.column_stack([slots % columns, slots // columns]) * cell
    paths = [str(folder / f"{folder.name}_{scene}.jpg") for scene in range(scenes[-1] + 1)]
    for scene, path in enumerate(paths):
        canvas = Image.new("RGB", SCENE, "grey")
        for index in np.flatnonzero(scenes == scene):
            canvas.paste(Image.fromarray(read_image(photos.paths[index])), tuple(corners[index].tolist()))
        canvas.save(path, quality=95)
    moved = photos.clipped_boxes() + np.tile(corners[photos.owners], 2)
    return DetectionSet.build(
        classes=photos.classes,
        paths=paths,
        sizes=[SCENE] * len(paths),
        owners=scenes[photos.owners],
        boxes=moved,
        labels=photos.labels,
    )


def _empty_window(boxes: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> tuple[int, ...] | None:
    """The largest that a random search finds, down to a quarter of each side."""
    for share in np.linspace(0.8, 0.25, 12):
        starts = rng.random((TRIES, 1, 2)) * (1 - share) * size
        ends = starts + share * size
        is_free = ~((starts < boxes[:, 2:]) & (ends > boxes[:, :2])).all(2).any(1)
        if is_free.any():
            return tuple(np.concatenate([starts, ends], 2)[is_free][0, 0].astype(int).tolist())
    return None
