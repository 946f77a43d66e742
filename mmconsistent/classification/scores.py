"""Scores from a confusion matrix, whose rows are the true classes."""

from collections.abc import Sequence

import numpy as np

from mmconsistent.engine.intervals import deal_blocks, score_interval, share_interval


def confusion_matrix(labels: np.ndarray, predicted: np.ndarray, class_count: int) -> np.ndarray:
    return np.bincount(labels * class_count + predicted, minlength=class_count**2).reshape(class_count, class_count)


def overall_scores(confusion: np.ndarray) -> dict[str, float]:
    """Accuracy, and the mean F1 of the classes that occur or are predicted, as in scikit-learn."""
    hits, involved = confusion.diagonal(), confusion.sum(axis=0) + confusion.sum(axis=1)
    f1 = 2 * hits[involved > 0] / involved[involved > 0]
    return {"accuracy": float(hits.sum() / confusion.sum()), "macro_f1": float(f1.mean())}


def main_interval(name: str, labels: np.ndarray, predicted: np.ndarray, class_count: int) -> list[float]:
    """The 95% interval of the macro-F1 if that is ``name``, and otherwise of the accuracy."""
    if name != "macro_f1" or len(labels) < 2:
        return share_interval(float((labels == predicted).mean()), len(labels))
    blocks = deal_blocks(np.ones(len(labels), bool))
    whole, *without_each = (
        overall_scores(confusion_matrix(labels[blocks != block], predicted[blocks != block], class_count))[name]
        for block in range(-1, blocks.max() + 1)
    )
    return score_interval(whole, without_each, len(labels))


def per_class_scores(confusion: np.ndarray, classes: Sequence[str]) -> dict[str, dict[str, float]]:
    """A row for each class that has images."""
    counts = zip(
        classes, *(part.tolist() for part in (confusion.diagonal(), confusion.sum(1), confusion.sum(0))), strict=True
    )
    return {
        name: {
            "images": images,
            "recall": hits / images,
            "precision": hits / max(predicted, 1),
            "f1": 2 * hits / (images + predicted),
        }
        for name, hits, images, predicted in counts
        if images
    }
