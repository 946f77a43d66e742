"""A classifier's scores, from its (N,) labels and answers. scikit-learn is slow to import, so it is imported late."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmconsistent.engine.intervals import deal_blocks, score_interval, share_interval


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    """Rows are the true classes."""
    if not len(labels):
        return np.zeros((class_count, class_count), int)
    return _metric("confusion_matrix", labels, predicted, labels=range(class_count))


def overall_scores(labels: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Accuracy, and the mean F1 of the classes that occur or are predicted."""
    macro_f1 = _metric("f1_score", labels, predicted, average="macro", zero_division=0)
    return {"accuracy": float((labels == predicted).mean()), "macro_f1": float(macro_f1)}


def main_interval(name: str, labels: np.ndarray, predicted: np.ndarray) -> list[float]:
    """The 95% interval of the macro-F1 if that is ``name``, and otherwise of the accuracy."""
    if name != "macro_f1" or len(labels) < 2:
        return share_interval(float((labels == predicted).mean()), len(labels))
    blocks = deal_blocks(np.ones(len(labels), bool))
    whole, *without_each = (
        overall_scores(labels[blocks != block], predicted[blocks != block])[name]
        for block in range(-1, blocks.max() + 1)
    )
    return score_interval(whole, without_each, len(labels))


def per_class_scores(labels: np.ndarray, predicted: np.ndarray, classes: Sequence[str]) -> dict[str, dict[str, float]]:
    """A row for each class that has images."""
    columns = _metric("precision_recall_fscore_support", labels, predicted, labels=range(len(classes)), zero_division=0)
    return {
        name: {"images": int(images), "recall": recall, "precision": precision, "f1": f1}
        for name, precision, recall, f1, images in zip(classes, *(column.tolist() for column in columns), strict=True)
        if images
    }


def _metric(name: str, *answers: np.ndarray, **options: Any) -> Any:
    from sklearn import metrics

    with warnings.catch_warnings():  # it takes a set with few images a class for a regression problem
        warnings.filterwarnings("ignore", "The number of unique classes|A single label")
        return getattr(metrics, name)(*answers, **options)
