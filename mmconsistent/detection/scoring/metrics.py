"""COCO's box metrics, and the score thresholds at which each class does best."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval

from mmconsistent.data.detection_set import DetectionSet

COCO_SCORES = (
    *("mAP", "AP50", "AP75", "coco/AP_small", "coco/AP_medium", "coco/AP_large"),
    *("coco/AR1", "coco/AR10", "coco/AR100", "coco/AR_small", "coco/AR_medium", "coco/AR_large"),
)
UNSCORED_THRESHOLD = 0.5  # for a class that has no validation box, or none that was found


class BoxScores(NamedTuple):
    scores: dict[str, float]  # COCO's twelve, without the sizes that the truth lacks
    per_class: dict[str, dict[str, float]]  # for the classes in the truth
    thresholds: list[float]  # for every class: the lowest score to keep for the best F1 at IoU 0.5


def score_boxes(truth: DetectionSet, detections: np.ndarray) -> BoxScores:
    """``detections`` is (K, 7): the image's position in ``truth``, x1, y1, x2, y2, score and label."""
    count, num_classes = len(truth), len(truth.classes)
    numbered = replace(truth, image_ids=np.arange(1, count + 1), category_ids=tuple(range(1, num_classes + 1)))
    coco = COCO(numbered.to_coco())
    rows = detections.astype(np.float64)
    rows[:, 3:5] -= rows[:, 1:3]
    rows[:, [0, 6]] += 1
    evaluation: Any = COCOeval(coco, coco.load_res(rows), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summary_lines()
    scores = {name: float(value) for name, value in zip(COCO_SCORES, evaluation.stats, strict=True) if value >= 0}

    # (IoU thresholds, 101 recalls, classes), over all sizes and up to 100 detections an image.
    precision, score_at = (np.asarray(evaluation.eval[key])[..., 0, -1] for key in ("precision", "scores"))
    recall = np.linspace(0, 1, precision.shape[1])
    boxes = np.bincount(truth.labels[~truth.crowd], minlength=num_classes)
    per_class, thresholds = {}, [UNSCORED_THRESHOLD] * num_classes
    for label in np.flatnonzero(boxes):
        f1 = 2 * precision[0, :, label] * recall / np.maximum(precision[0, :, label] + recall, 1e-9)
        if f1.max() > 0:
            thresholds[label] = math.floor(score_at[0, f1.argmax(), label] * 1e4) / 1e4
        per_class[truth.classes[label]] = {
            "boxes": int(boxes[label]),
            "AP": float(precision[:, :, label].mean()),
            "AP50": float(precision[0, :, label].mean()),
            "best F1": float(f1.max()),
            "at threshold": thresholds[label],
        }
    return BoxScores(scores, per_class, thresholds)
