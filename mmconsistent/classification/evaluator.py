"""Scoring a classifier and its features."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmconsistent.classification.data import ClassificationData
from mmconsistent.classification.embedding_metrics import centroid_metrics, silhouettes, tsc_metrics
from mmconsistent.classification.figures import embedding_figure
from mmconsistent.classification.inference import map_images, probabilities_and_features, unit_rows
from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.drawing import contact_sheet
from mmconsistent.engine.checks import check_choice, check_count
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS
from mmconsistent.errors import UserError
from mmconsistent.reports.pictures import confusion_figure
from mmconsistent.scoring.class_metrics import confusion_matrix, main_interval, overall_scores, per_class_scores

MAX_FEATURES = 5000  # the feature metrics compare all pairs
_SHOWN_IMAGES = 12
_CELL = 224


@EVALUATORS.register_module()
class ClassificationEvaluator(Evaluator):
    """Accuracy and macro-F1 on the validation set, on the hard set if there is one, and on both; and feature metrics.

    Args:
        main_score: "accuracy" or "macro_f1" picks best.pth. None keeps the latest model, so no label picks it.
        flips: Average each prediction with the mirror image's.
        neighbours, class_distances: As in ``tsc_metrics``.
    """

    def __init__(
        self,
        data: ClassificationData,
        main_score: str | None = "accuracy",
        flips: bool = False,
        batch_size: int = 32,
        neighbours: int = 10,
        class_distances: Sequence[Sequence[float]] | None = None,
    ) -> None:
        if main_score is not None:
            check_choice("evaluator.main_score", main_score, ("accuracy", "macro_f1"))
        check_count("evaluator.batch_size", batch_size)
        check_count("evaluator.neighbours", neighbours)
        count = len(data.classes)
        if class_distances is not None and [len(row) for row in class_distances] != [count] * count:
            raise UserError(f"evaluator.class_distances must be {count} × {count}, in the order {data.classes}.")
        self.data, self.main_score, self.flips, self.batch_size = data, main_score or "", flips, batch_size
        self.neighbours = neighbours
        self.class_distances = None if class_distances is None else np.array(class_distances, float)

    def evaluate(self, model: Any) -> Evaluation:
        classes, val, hard = self.data.classes, self.data.val_set, self.data.hard_set
        self._probabilities, features = self._predict(model, val)
        answers = np.stack([val.labels, self._probabilities.argmax(axis=1)])  # (2, N) true and predicted
        self._confusion = confusion_matrix(val.labels, answers[1], len(classes))
        scores, per_class = overall_scores(*answers), per_class_scores(val.labels, answers[1], classes)

        measured = np.sort(np.random.RandomState(0).permutation(len(val))[:MAX_FEATURES])
        self._features, self._labels = unit_rows(np.nan_to_num(features[measured])), val.labels[measured]
        silhouette = silhouettes(self._features, self._labels)
        scores["silhouette"] = float(silhouette.mean())
        for label in np.unique(self._labels):
            per_class[classes[label]]["silhouette"] = float(silhouette[self._labels == label].mean())
        self._feature_scores = {"silhouette": scores["silhouette"]} | tsc_metrics(
            self._features, self._labels, neighbours=self.neighbours, class_distances=self.class_distances
        )

        if hard is not None:
            on_hard = np.stack([hard.labels, self._predict(model, hard)[0].argmax(axis=1)])
            for name, part in (("hard", on_hard), ("combined", np.hstack([on_hard, answers]))):
                scores |= {f"{name}_{key}": value for key, value in overall_scores(*part).items()}
        details = {
            "interval": main_interval(self.main_score, *answers),
            "images": len(val),
            "classes": list(classes),
            "label_numbers": self.data.label_numbers,
            "per_class": per_class,
            "confusion_matrix": self._confusion.tolist(),
            "embedding": self._feature_scores | centroid_metrics(self._features, self._labels),
        }
        return Evaluation(scores, details)

    def figures(self, model: Any) -> dict[str, Image.Image]:
        caption = ",  ".join(
            f"{name} {100 * value:.1f}" if name == "silhouette" else f"{name.replace('_', ' ')} {value:.3f}"
            for name, value in self._feature_scores.items()
        )
        wrong = self._probabilities.argmax(axis=1) != self.data.val_set.labels
        figures = {
            "Confusion matrix": confusion_figure(self._confusion, self.data.classes),
            "Validation features": embedding_figure(self._features, self._labels, self.data.classes, caption),
            "Most confident mistakes": self._most_confident(np.flatnonzero(wrong)),
            "Most confident right answers": self._most_confident(np.flatnonzero(~wrong)),
        }
        return {title: figure for title, figure in figures.items() if figure is not None}

    def _predict(self, model: Any, samples: ClassificationSet) -> list[np.ndarray]:
        return map_images(
            lambda images: probabilities_and_features(model, images, self.flips),
            samples.read,
            len(samples),
            self.data.image_size,
            self.batch_size,
        )

    def _most_confident(self, positions: np.ndarray) -> Image.Image | None:
        val, classes = self.data.val_set, self.data.classes
        confidence, predicted = self._probabilities.max(axis=1), self._probabilities.argmax(axis=1)
        shown = positions[np.argsort(-confidence[positions], kind="stable")[:_SHOWN_IMAGES]]
        captions = [
            f"{Path(val.paths[index]).name}\nlabel: {classes[val.labels[index]]}\n"
            f"{confidence[index]:.0%} {classes[predicted[index]]}"
            for index in shown
        ]
        return contact_sheet([val.read(index, _CELL) for index in shown], captions, cell=_CELL) if captions else None
