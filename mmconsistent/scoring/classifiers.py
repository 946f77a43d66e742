"""Scoring any classifier on any labelled set."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.data.class_matching import ClassMatch
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.formats import read_classification
from mmconsistent.engine.evaluation import Evaluation, ScoringRequest
from mmconsistent.errors import UserError
from mmconsistent.scoring.class_metrics import confusion_matrix, main_interval, overall_scores, per_class_scores


def read_samples(request: ScoringRequest) -> ClassificationSet:
    if request.missing_labels != "auto":
        raise UserError("--missing-labels applies to detectors only.")
    samples = read_classification(request.path, request.images, split=request.split)
    if not len(samples):
        raise UserError(f"{request.path} has no labelled images, so nothing can be scored.")
    return samples


def evaluate_answers(
    samples: ClassificationSet,
    answers: np.ndarray,
    model_classes: Sequence[str],
    match: ClassMatch,
    size: int,
    seen: np.ndarray | None = None,
) -> Evaluation:
    """An answer that is no class of the set is wrong, and so is every image of a class that the model lacks.

    Args:
        answers: (N,) positions in ``model_classes``.
        seen: (N,) whether the model was trained on the image, where that is known.
    """
    others = np.flatnonzero(match.set_labels < 0)  # they get labels after the set's own
    classes, labels = [*samples.classes, *(model_classes[label] for label in others.tolist())], match.set_labels.copy()
    labels[others] = np.arange(len(samples.classes), len(classes))
    predicted = labels[answers]
    confusion = confusion_matrix(samples.labels, predicted, len(classes))
    scores = overall_scores(samples.labels, predicted)
    if match.unknown:
        shared = np.isin(samples.labels, match.set_labels)
        scores["accuracy_shared_classes"] = float((predicted == samples.labels)[shared].mean())
    details = {
        "interval": main_interval("accuracy", samples.labels, predicted),
        "images": len(samples),
        "image_size": size,
        **match.details,
        "classes": classes,
        "per_class": per_class_scores(samples.labels, predicted, classes),
        "confusion_matrix": confusion.tolist(),
    }
    if seen is not None and seen.any():
        details["images_trained_on"] = int(seen.sum())
        if not seen.all():
            scores["accuracy_unseen_images"] = float((predicted == samples.labels)[~seen].mean())
    if len(samples.unlabeled):
        details["images_without_labels"] = len(samples.unlabeled)
    return Evaluation(scores, details)
