"""How far a difference in mAP could be owed to the choice of validation images."""

from typing import NamedTuple

import numpy as np
from scipy.stats import t as student_t

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.detection.scoring.metrics import score_boxes

BLOCKS = 20


class Difference(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%; None with fewer than two images that have objects


def map_difference(truth: DetectionSet, first: np.ndarray, second: np.ndarray) -> Difference:
    """mAP of ``first`` minus mAP of ``second``, which are detections as ``score_boxes`` takes them.

    The interval is a paired jackknife over blocks of images. It does not cover the luck of the training seed.
    """

    def difference(kept: np.ndarray) -> float:
        subset, positions = truth.subset(kept), np.cumsum(kept) - 1
        scores = []
        for detections in (first, second):
            rows = detections[kept[detections[:, 0].astype(int)]]
            rows[:, 0] = positions[rows[:, 0].astype(int)]
            scores.append(score_boxes(subset, rows).scores["mAP"])
        return scores[0] - scores[1]

    value = difference(np.ones(len(truth), bool))
    has_objects = np.bincount(truth.owners[~truth.crowd], minlength=len(truth)) > 0
    blocks = min(BLOCKS, int(has_objects.sum()))
    if blocks < 2:
        return Difference(value, None)
    block_of = np.argsort(np.argsort(~has_objects, kind="stable")) % blocks  # every block gets images with objects
    partial = [difference(block_of != block) for block in range(blocks)]
    margin = float(student_t.ppf(0.975, blocks - 1) * np.sqrt((blocks - 1) * np.var(partial)))
    return Difference(value, (value - margin, value + margin))
