"""Small generated data sets, and the real ones where they are present."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

REAL_DATA = Path(__file__).resolve().parents[3] / "shared" / "data"


def real(name):
    if not (REAL_DATA / name).exists():
        pytest.skip(f"needs the data set ../shared/data/{name}")
    return REAL_DATA / name


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def photo(path, size=(64, 48), seed=0):
    """Smooth random colours, different for each seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    colours = np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def marked_photo(path, box, size=(80, 40), orientation=1):
    """A white box on black in the stored pixels, with an EXIF orientation."""
    image = Image.new("RGB", size)
    ImageDraw.Draw(image).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), fill="white")
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.save(path, exif=exif)
    return path


def bright_box(pixels):
    rows, columns = np.nonzero(pixels[..., 0] > 127)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def coco(names=("a.jpg",), classes=("cat", "dog")):
    """Each image has one box, x, y, w, h = 4, 6, 20, 10; the classes take turns."""
    return {
        "images": [{"id": i + 1, "file_name": name, "width": 64, "height": 48} for i, name in enumerate(names)],
        "annotations": [
            {"id": i + 1, "image_id": i + 1, "category_id": i % len(classes) + 1, "bbox": [4, 6, 20, 10]}
            for i in range(len(names))
        ],
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(classes)],
    }


def voc(filename="a.jpg", name="cat", box=(4, 6, 24, 16), extra=""):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box)
    return (
        f"<annotation><filename>{filename}</filename><size><width>64</width><height>48</height></size>"
        f"<object><name>{name}</name>{extra}<bndbox>{corners}</bndbox></object></annotation>"
    )


def names_of(labelled):
    return [labelled.classes[label] for label in labelled.labels]


def labelme(image="a.jpg", shapes=None, **more):
    shapes = [("cat", "rectangle", [[24, 16], [4, 6]])] if shapes is None else shapes
    listed = [dict(zip(("label", "shape_type", "points", "group_id"), shape, strict=False)) for shape in shapes]
    return {"flags": {}, "shapes": listed, "imagePath": image, "imageHeight": 48, "imageWidth": 64, **more}


def tree(root, files):
    """Writes a folder from a mapping of paths to contents. ``None`` stands for a photo, each another one."""
    for seed, (name, content) in enumerate(files.items()):
        photo(root / name, seed=seed) if content is None else write(root / name, content)
    return root


def stems(paths):
    return [Path(path).stem for path in paths]


YOLO_CAT = f"0 {14 / 64} {11 / 48} {20 / 64} {10 / 48}"  # the box of `coco`, `voc` and `labelme`
