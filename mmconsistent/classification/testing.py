"""Scoring any classifier on any labelled set."""

from dataclasses import replace

import numpy as np

from mmconsistent.classification.inference import map_images
from mmconsistent.classification.predictor import ClassifierPredictor
from mmconsistent.data.class_matching import match_classes
from mmconsistent.data.formats import read_classification
from mmconsistent.engine.checkpoint import Checkpoint
from mmconsistent.engine.evaluation import ScoringRequest
from mmconsistent.engine.interfaces import Evaluation
from mmconsistent.engine.scoring import was_trained_on
from mmconsistent.errors import UserError
from mmconsistent.scoring.class_metrics import confusion_matrix, main_interval, overall_scores, per_class_scores


def score_classifier(checkpoint: Checkpoint, request: ScoringRequest) -> Evaluation:
    """An answer that is no class of the set is wrong, and so is every image of a class that the model lacks."""
    if request.missing_labels != "auto":
        raise UserError("--missing-labels applies to detectors only.")
    samples = read_classification(request.path, request.images, split=request.split)
    if not len(samples):
        raise UserError(f"{request.path} has no labelled images, so nothing can be scored.")
    samples = replace(samples, pixel_range=checkpoint.meta.pixel_range)
    predictor = ClassifierPredictor([checkpoint])
    match = match_classes(predictor.classes, samples.classes, samples.labels, request.rename)
    size = request.image_size or predictor.image_size
    model = predictor.models[0]
    (logits,) = map_images(lambda images: [model.predict_logits(images)], samples.read, len(samples), size)

    others = np.flatnonzero(match.set_labels < 0)  # they get labels after the set's own
    classes, labels = [*samples.classes, *(predictor.classes[label] for label in others)], match.set_labels.copy()
    labels[others] = np.arange(len(samples.classes), len(classes))
    predicted = labels[logits.argmax(axis=1)]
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
    if (seen := was_trained_on(checkpoint, samples.paths)).any():
        details["images_trained_on"] = int(seen.sum())
        if not seen.all():
            scores["accuracy_unseen_images"] = float((predicted == samples.labels)[~seen].mean())
    if len(samples.unlabeled):
        details["images_without_labels"] = len(samples.unlabeled)
    return Evaluation(scores, details)
