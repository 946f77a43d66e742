"""COCO's box metrics.

Detections are (K, 7) rows: the image's position in the truth, x1, y1, x2, y2, score and label.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from hotcoco import COCO, COCOeval

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.scoring.thresholds import choose_thresholds

COCO_SCORES = (
    *("mAP", "AP50", "AP75", "coco/AP_small", "coco/AP_medium", "coco/AP_large"),
    *("coco/AR1", "coco/AR10", "coco/AR100", "coco/AR_small", "coco/AR_medium", "coco/AR_large"),
)
COCO_BOX_LIMIT = 100
CROWD_MARGIN = 1.5  # room for false boxes, and for unseen images that are fuller still
_ERROR_KINDS = {"Loc": "loose", "Cls": "wrong class", "Both": "both", "Dupe": "twice", "Bkg": "false", "Miss": "missed"}
_ALL_SIZES = {"area_rng": [[0, 1e10]], "area_rng_lbl": ["all"]}


class BoxScores(NamedTuple):
    scores: dict[str, float]  # COCO's twelve, without the sizes that the truth lacks
    per_class: dict[str, dict[str, float]]  # for the classes in the truth
    thresholds: list[float]  # for every class: the lowest score to keep


def objects_per_image(truth: DetectionSet) -> np.ndarray:
    return np.bincount(truth.owners[~truth.crowd], minlength=len(truth))


def box_limit(truth: DetectionSet) -> int:
    """The most boxes of an image that count: COCO's 100, unless an image has more objects, as none of COCO's has."""
    fullest = int(objects_per_image(truth).max(initial=0))
    return COCO_BOX_LIMIT if fullest <= COCO_BOX_LIMIT else math.ceil(CROWD_MARGIN * fullest)


def score_boxes(truth: DetectionSet, detections: np.ndarray) -> BoxScores:
    limit = box_limit(truth)
    evaluation = _matched(truth, detections, max_dets=[1, 10, limit])
    evaluation.accumulate()
    evaluation.summary_lines()
    names = [name.replace("AR100", f"AR{limit}") for name in COCO_SCORES]
    scores = {name: float(value) for name, value in zip(names, evaluation.stats, strict=True) if value >= 0}

    # A detection on a crowd has no outcome. Ids count the rows from 1.
    outcomes = evaluation.image_diagnostics(iou_thr=0.5, score_thr=math.inf)["dt_status"]
    judged = detections[np.fromiter(outcomes, np.int64) - 1]
    hits, labels = np.array([outcome == "tp" for outcome in outcomes.values()], bool), judged[:, 6].astype(int)
    objects = np.bincount(truth.labels[~truth.crowd], minlength=len(truth.classes))
    thresholds = choose_thresholds(judged[:, 5], labels, hits, objects)
    passing = judged[:, 5] >= thresholds[labels]
    found, kept = (np.bincount(labels[rows], minlength=len(objects)) for rows in (passing & hits, passing))

    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]  # (IoUs, 101 recalls, classes), over all sizes
    per_class = {
        truth.classes[label]: {
            "boxes": int(objects[label]),
            "AP": float(precision[:, :, label].mean()),
            "AP50": float(precision[0, :, label].mean()),
            "F1": float(2 * found[label] / (kept[label] + objects[label])),
            "at threshold": float(thresholds[label]),
        }
        for label in np.flatnonzero(objects)
    }
    return BoxScores(scores, per_class, thresholds.tolist())


def precision_curves(truth: DetectionSet, detections: np.ndarray) -> dict[str, np.ndarray]:
    """For each class in the truth, (101,) COCO's precision at IoU 0.5 and at recalls from 0 to 1."""
    evaluation = _matched(truth, detections, max_dets=[box_limit(truth)], iou_thrs=[0.5], **_ALL_SIZES)
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[0, :, :, 0, 0]
    return {name: curve for name, curve in zip(truth.classes, precision.T, strict=True) if curve[0] >= 0}


def box_confusion(truth: DetectionSet, detections: np.ndarray) -> np.ndarray:
    """(C + 1, C + 1) boxes paired with objects at IoU 0.5, whatever their class. Rows are the true classes.

    The last row counts the boxes without an object, and the last column the objects without a box.
    """
    matrix = _evaluation(truth, detections).confusion_matrix(iou_thr=0.5, max_det=box_limit(truth))["matrix"]
    return np.asarray(matrix, np.int64)


def error_costs(truth: DetectionSet, detections: np.ndarray, overlap: float) -> dict[str, float]:
    """The AP at this IoU, and how much mending each of TIDE's kinds of error would add to it."""
    errors = _matched(truth, detections, max_dets=[box_limit(truth)]).tide_errors(pos_thr=overlap)
    return {"AP": errors["ap_base"]} | {kind: errors["delta_ap"][name] for name, kind in _ERROR_KINDS.items()}


def mean_aps(truth: DetectionSet, detections: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """(S,) the mAP of the images under each of the (S, images) masks. The boxes are matched only once."""
    evaluation = _matched(truth, detections, max_dets=[box_limit(truth)], **_ALL_SIZES)
    image_ids = {str(number): (np.flatnonzero(mask) + 1).tolist() for number, mask in enumerate(masks)}
    scores = evaluation.slice_by(image_ids)
    return np.array([scores[name]["AP"] for name in image_ids])


def mean_ap(truth: DetectionSet, detections: np.ndarray) -> float:
    return float(mean_aps(truth, detections, np.ones((1, len(truth)), bool))[0])


def _evaluation(truth: DetectionSet, detections: np.ndarray) -> Any:
    count, num_classes = len(truth), len(truth.classes)
    numbered = replace(truth, image_ids=np.arange(1, count + 1), category_ids=tuple(range(1, num_classes + 1)))
    coco = COCO(numbered.to_coco())
    rows = detections.astype(np.float64)
    rows[:, 3:5] -= rows[:, 1:3]
    rows[:, [0, 6]] += 1
    return COCOeval(coco, coco.load_res(rows), "bbox")


def _matched(truth: DetectionSet, detections: np.ndarray, **parameters: Any) -> Any:
    evaluation = _evaluation(truth, detections)
    for name, value in parameters.items():
        setattr(evaluation.params, name, value)
    evaluation.evaluate()
    return evaluation
