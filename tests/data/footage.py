"""Videos, versions of photos and fixed cameras, as 64 px files."""

import numpy as np
from PIL import Image, ImageDraw

from mmconsistent.data.detection_set import DetectionSet


def landscape(seed, width=64):
    colours = np.random.RandomState(seed).randint(0, 256, (8, width // 8, 3), np.uint8)
    return Image.fromarray(colours).resize((width, 64), Image.Resampling.BICUBIC)


def pan(seed, frames, step=2):
    """A camera that moves sideways."""
    wide = landscape(seed, 64 + 8 * (frames * step // 8 + 1))
    return [wide.crop((step * frame, 0, step * frame + 64, 64)) for frame in range(frames)]


def with_objects(background, seed, time=0, count=3):
    """Squares that drift by a pixel in a unit of time."""
    rng, scene = np.random.RandomState(seed), background.copy()
    for _ in range(count):
        x, y = rng.randint(8, 44, 2) + time * rng.choice([-1, 1], 2)
        ImageDraw.Draw(scene).rectangle((x, y, x + 10, y + 10), fill=tuple(rng.choice([0, 255], 3).tolist()))
    return scene


def saved(folder, pictures, names=None):
    paths = [folder / name for name in names or (f"{number}.png" for number in range(len(pictures)))]
    for picture, path in zip(pictures, paths, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, compress_level=0, quality=92)
    return list(map(str, paths))


def shuffled_names(count):
    return [f"{number}.png" for number in np.random.RandomState(0).permutation(count)]


def boxes_on(paths, owners=None, labels=None):
    owners = range(len(paths)) if owners is None else owners
    return DetectionSet.build(
        classes="abc",
        paths=paths,
        sizes=[(64, 64)] * len(paths),
        owners=owners,
        boxes=[(8, 8, 30, 30)] * len(owners),
        labels=[0] * len(owners) if labels is None else labels,
    )
