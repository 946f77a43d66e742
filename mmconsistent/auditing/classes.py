"""Doubts about a classification set's labels."""

from collections.abc import Mapping

import numpy as np

from mmconsistent.auditing.findings import WRONG_CLASS, Doubts, Evidence, Finding
from mmconsistent.auditing.second_opinion import (
    FrozenFeatures,
    class_doubts,
    deal_folds,
    may_have_trained_on,
    out_of_fold,
    standardised,
)
from mmconsistent.classification.inference import map_images
from mmconsistent.classification.predictor import ClassifierPredictor
from mmconsistent.data.class_matching import match_classes
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.images import StrPath
from mmconsistent.engine.checkpoint import Checkpoint

PRIOR = -0.5  # log odds: where the witnesses are undecided, the label stands
LEAST_SIDE = 112  # a smaller image has too few of a ViT's patches


def doubt_classes(
    checkpoint: Checkpoint, samples: ClassificationSet, backbone: StrPath | None, rename: Mapping[str, str] | None
) -> Evidence:
    predictor, labels, count = ClassifierPredictor([checkpoint]), samples.labels, len(samples)
    match = match_classes(predictor.classes, samples.classes, labels, rename)
    frozen, model, size = FrozenFeatures(backbone), predictor.models[0], predictor.image_size

    by_model, is_shared = np.full((count, len(samples.classes)), np.nan), match.set_labels >= 0
    (own,) = map_images(lambda images: [model.predict_logits(images).softmax(dim=1)], samples.read, count, size)
    by_model[:, match.set_labels[is_shared]] = own[:, is_shared]
    (features,) = map_images(
        lambda images: [frozen(images).mean(dim=(2, 3))], samples.read, count, max(size, LEAST_SIDE)
    )
    by_second = out_of_fold(standardised(features), labels, len(samples.classes), deal_folds(samples.paths))

    rivals, by_model, by_second = class_doubts(by_model, by_second, labels)
    doubts = Doubts(by_model, by_second, np.full(count, PRIOR), may_have_trained_on(checkpoint, samples.paths))
    suspects = [
        Finding(path, WRONG_CLASS, 0.0, None, samples.classes[label], samples.classes[rival] * (rival != label))
        for path, label, rival in zip(samples.paths, labels.tolist(), rivals.tolist(), strict=True)
    ]
    return Evidence(suspects, doubts, match.unknown)
