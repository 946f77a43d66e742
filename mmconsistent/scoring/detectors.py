"""Scoring any detector on any labelled set. Detections are rows, as ``score_boxes`` takes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mmconsistent.data.class_matching import ClassMatch, match_classes
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.formats import choose_source, read_detection
from mmconsistent.engine.evaluation import Evaluation, ScoringRequest
from mmconsistent.errors import UserError
from mmconsistent.scoring.box_metrics import mean_aps, objects_per_image, score_boxes
from mmconsistent.scoring.results import write_results
from mmconsistent.scoring.significance import map_interval


def score_detector(
    request: ScoringRequest,
    evaluate: Callable[[DetectionSet], tuple[Evaluation, np.ndarray]],
    was_trained_on: Callable[[Sequence[str]], np.ndarray] | None = None,
) -> Evaluation:
    """``evaluate`` runs the detector, and gives its scores and its detections."""
    truth, unlabeled = read_truth(request)
    evaluation, detections = evaluate(truth)
    if was_trained_on and (seen := was_trained_on(truth.paths)).any():
        evaluation.details["images_trained_on"] = int(seen.sum())
        if objects_per_image(truth)[~seen].any():
            evaluation.scores["mAP_unseen_images"] = float(mean_aps(truth, detections, ~seen[None])[0])
    if unlabeled:
        evaluation.details["images_without_labels"] = unlabeled
    if request.out:
        source = choose_source(request.path, request.split, "detection")
        evaluation.details |= write_results(truth, detections, request.out, source, request.images)
    return evaluation


def read_truth(request: ScoringRequest) -> tuple[DetectionSet, int]:
    """The upright set, and how many further images have no labels."""
    options: dict[str, Any] = {"split": request.split, "missing_labels": request.missing_labels, "validation": True}
    labelled = read_detection(request.path, request.images, **options)
    truth = labelled.upright().without_empty_boxes()
    if truth.crowd.all():
        raise UserError(f"The {len(truth)} images of {request.path} have no boxes, so nothing can be scored.")
    return truth, len(labelled.unlabeled)


def match_to(truth: DetectionSet, classes: Sequence[str], rename: Mapping[str, str] | None = None) -> ClassMatch:
    return match_classes(classes, truth.classes, truth.labels[~truth.crowd], rename)


def in_labels_of_set(detections: np.ndarray, match: ClassMatch) -> np.ndarray:
    """From the detector's labels. Boxes of classes that the set lacks are dropped."""
    labels = match.set_labels[detections[:, 6].astype(int)]
    return np.column_stack([detections[:, :6], labels])[labels >= 0]


def evaluate_boxes(
    truth: DetectionSet, detections: np.ndarray, match: ClassMatch, settings: Mapping[str, Any]
) -> Evaluation:
    """``settings`` say how the detector was run."""
    scores, per_class, thresholds = score_boxes(truth, detections)
    if match.unknown:
        shared = [row["AP"] for name, row in per_class.items() if name not in match.unknown]
        scores["mAP_shared_classes"] = float(np.mean(shared))
    details = {
        "interval": map_interval(truth, detections),
        "images": len(truth),
        "boxes": len(truth.boxes),
        **settings,
        **match.details,
        "class_thresholds": dict(zip(truth.classes, thresholds, strict=True)),
        "per_class": per_class,
    }
    return Evaluation(scores, details)
