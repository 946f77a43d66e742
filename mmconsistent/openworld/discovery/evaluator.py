"""Scoring the groups, and writing them out."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from torch import Tensor

from mmconsistent.classification.inference import map_images, unit_rows
from mmconsistent.data.drawing import contact_sheet
from mmconsistent.data.outputs import save_picture
from mmconsistent.data.writers import relative_to_file, write_csv
from mmconsistent.engine.interfaces import Evaluation, Evaluator
from mmconsistent.engine.registry import EVALUATORS
from mmconsistent.openworld.discovery.data import DiscoveryData
from mmconsistent.openworld.discovery.losses import TEMPERATURE
from mmconsistent.openworld.discovery.model import Discoverer
from mmconsistent.scoring.class_metrics import confusion_matrix

SHOWN_PER_GROUP, MAX_SHOWN_GROUPS, CELL = 10, 100, 110


def clustering_accuracy(truth: np.ndarray, groups: np.ndarray) -> float:
    """Under the best one-to-one map from groups to classes. A negative group is always wrong."""
    placed = groups >= 0
    counts = confusion_matrix(truth[placed], groups[placed], max(truth.max(), groups.max()) + 1)
    return float(counts[linear_sum_assignment(counts, maximize=True)].sum() / len(truth))


def kmeans_groups(features: np.ndarray, count: int) -> np.ndarray:
    """The yardstick: the best of ten starts, on features of unit length."""
    return KMeans(count, n_init=10, random_state=0).fit_predict(unit_rows(np.nan_to_num(features)))


@EVALUATORS.register_module()
class DiscoveryEvaluator(Evaluator):
    """``known_accuracy`` on validation images; and where the new classes' labels exist, the groups against them.

    ``accuracy``, ``nmi`` and ``ari`` are task-aware, for the head with the lowest training loss. No label picks
    best.pth, which is the latest model.
    """

    main_score = ""

    def __init__(self, data: DiscoveryData) -> None:
        self.data = data

    def evaluate(self, model: Discoverer) -> Evaluation:
        data = self.data

        def outputs(images: Tensor) -> list[Tensor]:
            features = model.encoder(images)
            return [features, *model.head.cosines(features)[:2]]

        features, known, groups = map_images(outputs, data.unlabeled.read, len(data.unlabeled), data.image_size)
        best = groups[:, int(model.head.losses.argmin())]  # (B, K)
        self._probabilities = softmax(best / TEMPERATURE, axis=1)
        sizes = np.bincount(best.argmax(1), minlength=data.new_classes)
        scores = {}
        if (truth := data.hidden_labels) is not None:
            scores = {
                "accuracy": clustering_accuracy(truth, best.argmax(1)),
                "nmi": float(normalized_mutual_info_score(truth, best.argmax(1))),
                "ari": float(adjusted_rand_score(truth, best.argmax(1))),
                "mean_head_accuracy": float(np.mean([clustering_accuracy(truth, own) for own in groups.argmax(2).T])),
                "task_agnostic_accuracy": clustering_accuracy(
                    truth, np.hstack([known, best]).argmax(1) - known.shape[1]
                ),
                "kmeans_accuracy": clustering_accuracy(truth, kmeans_groups(features, data.new_classes)),
            }
        if len(data.val):
            on_known = map_images(outputs, data.val.read, len(data.val), data.image_size)[1]
            scores["known_accuracy"] = float((on_known.argmax(1) == data.val.labels).mean())
        table = {name: {"images": int(size)} for name, size in zip(self._group_names, sizes, strict=True)}
        return Evaluation(scores, {"tables": {"Group sizes": table}})

    def figures(self, model: Discoverer) -> dict[str, Image.Image]:
        return {"A row for each group, from its surest image to its least sure": self._sheet()}

    def write_files(self, model: Discoverer, folder: Path) -> None:
        samples, out = self.data.unlabeled, folder / "groups.csv"
        boxes = [()] * len(samples) if samples.crops is None else samples.crops.round().astype(int).tolist()
        rows = [
            (relative_to_file(path, out), self._group_names[own.argmax()], round(float(own.max()), 4), *box)
            for path, own, box in zip(samples.paths, self._probabilities, boxes, strict=True)
        ]
        out.unlink(missing_ok=True)
        write_csv(out, ("image", "label", "score", *(() if samples.crops is None else ("x1", "y1", "x2", "y2"))), rows)
        save_picture(self._sheet(), folder / "groups.jpg", quality=90)

    @property
    def _group_names(self) -> tuple[str, ...]:
        return self.data.classes[-self.data.new_classes :]

    def _sheet(self) -> Image.Image:
        pictures, captions = [], []
        for group, name in enumerate(self._group_names[:MAX_SHOWN_GROUPS]):
            members = np.flatnonzero(self._probabilities.argmax(1) == group)
            ranked = members[np.argsort(-self._probabilities[members, group], kind="stable")]
            shown = ranked[np.linspace(0, len(ranked) - 1, min(len(ranked), SHOWN_PER_GROUP)).astype(int)]
            blanks = SHOWN_PER_GROUP - len(shown)
            pictures += [self.data.unlabeled.read(i, CELL) for i in shown] + [
                np.full((1, 1, 3), 255, np.uint8)
            ] * blanks
            captions += [f"{name}\n{self._probabilities[i, group]:.0%}" for i in shown] + [""] * blanks
        return contact_sheet(pictures, captions, cell=CELL, columns=SHOWN_PER_GROUP)
