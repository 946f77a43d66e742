"""One fault in each of a tenth of a set's images."""

from dataclasses import replace

import numpy as np
import torch
from torchvision.ops import box_iou

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet

FAULTY_SHARE = 0.1
KINDS = ("missed object", "wrong class", "loose box", "spurious box")
LOOSE_IOUS = (0.25, 0.5)  # of a loosened box with the true one

Planted = dict[str, str]  # the kind of fault, by the image's path


def plant_classes(samples: ClassificationSet, rng: np.random.Generator) -> tuple[ClassificationSet, Planted]:
    chosen = rng.permutation(len(samples))[: round(FAULTY_SHARE * len(samples))]
    labels = samples.labels.copy()
    labels[chosen] = (labels[chosen] + rng.integers(1, len(samples.classes), len(chosen))) % len(samples.classes)
    return replace(samples, labels=labels), {samples.paths[index]: "wrong class" for index in chosen}


def plant_boxes(truth: DetectionSet, rng: np.random.Generator) -> tuple[DetectionSet, Planted]:
    """The kinds take turns. Any box of an image may be the one, however small or hard to see."""
    chosen = rng.permutation(np.flatnonzero(np.diff(truth.offsets)))[: round(FAULTY_SHARE * len(truth))]
    owners, boxes, labels = truth.owners, truth.boxes.copy(), truth.labels.copy()
    kept, planted = np.ones(len(boxes), bool), {}
    for turn, index in enumerate(chosen):
        kind, span, size = KINDS[turn % len(KINDS)], truth.span(index), truth.sizes[index]
        row = rng.integers(span.start, span.stop)
        if kind == "missed object":
            kept[row] = False
        elif kind == "wrong class":
            labels[row] = (labels[row] + rng.integers(1, len(truth.classes))) % len(truth.classes)
        elif kind == "loose box":
            boxes[row] = _loosened(boxes[row], size, rng)
        else:
            box, label = _spurious(truth, index, rng)
            owners, labels, kept = np.append(owners, index), np.append(labels, label), np.append(kept, True)
            boxes = np.vstack([boxes, box])
        planted[truth.paths[index]] = kind
    parts = {"owners": owners[kept], "boxes": boxes[kept], "labels": labels[kept]}
    return DetectionSet.build(classes=truth.classes, paths=truth.paths, sizes=truth.sizes, **parts), planted


def _loosened(box: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each side moves on its own."""
    while True:
        moved = (box + rng.normal(0, 0.3, 4) * np.tile(box[2:] - box[:2], 2)).clip(0, np.tile(size, 2))
        if (moved[2:] > moved[:2]).all() and LOOSE_IOUS[0] <= _best_iou(moved, box[None]) < LOOSE_IOUS[1]:
            return moved


def _spurious(truth: DetectionSet, index: int, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """The shape and class of any box of the set, at a place where this image has none."""
    while True:
        row = rng.integers(len(truth.boxes))
        sides = np.minimum(truth.boxes[row, 2:] - truth.boxes[row, :2], truth.sizes[index])
        corner = rng.random(2) * (truth.sizes[index] - sides)
        if _best_iou(box := np.r_[corner, corner + sides], truth.boxes[truth.span(index)]) < 0.1:
            return box, truth.labels[row]


def _best_iou(box: np.ndarray, others: np.ndarray) -> float:
    return float(box_iou(torch.tensor(box[None]).float(), torch.tensor(others).float()).max())
