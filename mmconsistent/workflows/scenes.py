"""A small detection set that needs no download: scikit-learn's handwritten digits, inked on its two sample photos."""

import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from mmconsistent.data.outputs import write_text
from mmconsistent.data.samplers import keyed_rng

SIDE = 96
DIGITS_PER_SCENE = 4
VAL_SHARE = 0.25


def write_scenes(root: Path, train: int, val: int, seed: int = 0) -> None:
    """Write train/, val/ and COCO annotations. No handwritten digit appears in both splits."""
    digits, photos = load_digits(), load_sample_images().images
    order = keyed_rng(seed, "digits").permutation(len(digits.target))
    val_digits, train_digits = np.split(order, [round(VAL_SHARE * len(order))])
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for split, count, pool in (("train", train, train_digits), ("val", val, val_digits)):
        (root / split).mkdir(exist_ok=True)
        images: list[dict[str, object]] = []
        annotations: list[dict[str, object]] = []
        for number in range(1, count + 1):
            rng = keyed_rng(seed, split, number)
            chosen = rng.choice(pool, DIGITS_PER_SCENE, replace=False)
            scene, boxes = draw_scene(photos[rng.integers(len(photos))], digits.images[chosen] / 16, rng)
            name = f"{split}_{number:04d}.png"
            Image.fromarray(scene).save(root / split / name, compress_level=1)
            images.append({"id": number, "file_name": name, "width": SIDE, "height": SIDE})
            for box, label in zip(boxes, digits.target[chosen].tolist(), strict=True):
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": label + 1}
                annotations.append({**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": 0})
        categories = [{"id": digit + 1, "name": str(digit)} for digit in range(10)]
        labels = {"images": images, "annotations": annotations, "categories": categories}
        write_text(root / "annotations" / f"instances_{split}.json", json.dumps(labels))


def draw_scene(photo: np.ndarray, glyphs: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, list[list[int]]]:
    """One (8, 8) glyph in each quarter of a dimmed crop of the photo. Boxes are x, y, width, height."""
    crop = int(rng.integers(SIDE, 3 * SIDE))
    top, left = rng.integers(np.array(photo.shape[:2]) - crop)
    scene = 0.6 * cv2.resize(photo[top : top + crop, left : left + crop], (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    quarter, boxes = SIDE // 2, []
    for position, glyph in enumerate(glyphs):
        side = int(rng.integers(20, 37))
        ink = cv2.resize(glyph, (side, side), interpolation=cv2.INTER_CUBIC).clip(0, 1)
        y, x = quarter * np.array(divmod(position, 2)) + rng.integers(quarter - side + 1, size=2)
        patch = scene[y : y + side, x : x + side]
        patch += ink[..., None] * (rng.uniform(170, 255, 3) - patch)
        box_x, box_y, width, height = cv2.boundingRect((ink > 0.25).astype(np.uint8))
        boxes.append([int(x + box_x), int(y + box_y), width, height])
    return scene.round().astype(np.uint8), boxes
