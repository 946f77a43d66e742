"""How good a teacher's pseudo boxes are, for the report. Nothing here reaches training.

Boxes are (K, 7) rows, sorted by image: the image's position, x1, y1, x2, y2, score and label.
"""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.scoring.box_metrics import mean_ap


def rows_per_image(rows: np.ndarray, images: int) -> list[np.ndarray]:
    return np.split(rows, np.searchsorted(rows[:, 0], np.arange(1, images)))


def count_outcomes(truth: DetectionSet, rows: np.ndarray) -> np.ndarray:
    """(images, 3) how many objects were found at IoU 0.5, how many were missed, and how many boxes are false."""
    outcomes = []
    for index, own in enumerate(rows_per_image(rows, len(truth))):
        fits = _class_ious(truth, index, own) >= 0.5
        hits = int(fits[linear_sum_assignment(fits, maximize=True)].sum())
        outcomes.append((hits, fits.shape[1] - hits, len(own) - hits))
    return np.array(outcomes)


def pseudo_box_quality(truth: DetectionSet, rows: np.ndarray) -> dict[str, float]:
    """Precision and recall at IoU 0.5, and COCO's mAP, of the accepted boxes."""
    hits, missed, false = count_outcomes(truth, rows).sum(0).tolist()
    if hits + missed == 0:
        return {}
    return {"precision": hits / max(1, hits + false), "recall": hits / (hits + missed), "mAP": mean_ap(truth, rows)}


def inconsistency(images: DetectionSet, earlier: np.ndarray, later: np.ndarray) -> float:
    """The paper's measure: 1 − the mAP of a teacher's boxes, with an earlier teacher's taken as the truth."""
    if len(earlier) == 0:
        return float(len(later) > 0)
    as_truth = DetectionSet.build(
        classes=images.classes,
        paths=images.paths,
        sizes=images.sizes,
        owners=earlier[:, 0],
        boxes=earlier[:, 1:5],
        labels=earlier[:, 6],
    )
    return 1 - mean_ap(as_truth, later)


def best_ious(truth: DetectionSet, rows: np.ndarray) -> np.ndarray:
    """(K,) each box's highest IoU with an object of its class."""
    per_image = enumerate(rows_per_image(rows, len(truth)))
    return np.concatenate([_class_ious(truth, index, own).max(1, initial=0) for index, own in per_image])


def _class_ious(truth: DetectionSet, index: int, rows: np.ndarray) -> np.ndarray:
    """(boxes, objects) IoUs; 0 between different classes."""
    span = truth.span(index)
    objects = ~truth.crowd[span]
    ious = box_iou(torch.tensor(rows[:, 1:5]).float(), torch.tensor(truth.boxes[span][objects])).numpy()
    return ious * (rows[:, 6:] == truth.labels[span][objects])
