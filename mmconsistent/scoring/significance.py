"""How far an mAP, or a difference of two, could be owed to the choice of validation images.

Both intervals are jackknives over blocks of images. Neither covers the luck of the training seed.
"""

from statistics import fmean
from typing import NamedTuple

import numpy as np

from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.engine.intervals import deal_blocks, jackknife_margin, score_interval
from mmconsistent.scoring.box_metrics import mean_aps, objects_per_image


class Difference(NamedTuple):
    value: float
    interval: tuple[float, float] | None  # 95%; None with fewer than two images that have objects


def map_interval(truth: DetectionSet, detections: np.ndarray) -> list[float] | None:
    """The 95% interval of the mAP on many such images; None with fewer than two images that have objects.

    COCO's AP takes the best precision at or beyond each recall, which flatters a class with few objects. So the lower
    end gives way by that bias. It falls like 1 / √images, and is therefore twice the jackknife's usual estimate.
    """
    whole, *without_each = mean_aps(truth, detections, _samples(truth)).tolist()
    if not without_each:
        return None
    bias = 2 * (len(without_each) - 1) * max(0.0, fmean(without_each) - whole)
    objects = int((~truth.crowd).sum())
    return [score_interval(whole - bias, without_each, objects)[0], score_interval(whole, without_each, objects)[1]]


def map_difference(truth: DetectionSet, first: np.ndarray, second: np.ndarray) -> Difference:
    """mAP of ``first`` minus mAP of ``second``, which are detections as ``score_boxes`` takes them."""
    samples = _samples(truth)
    value, *without_each = (mean_aps(truth, first, samples) - mean_aps(truth, second, samples)).tolist()
    if not without_each:
        return Difference(value, None)
    margin = jackknife_margin(without_each)
    return Difference(value, (value - margin, value + margin))


def _samples(truth: DetectionSet) -> np.ndarray:
    """Masks of all the images, and then of all but each block, if there are several."""
    has_objects = objects_per_image(truth) > 0
    if has_objects.sum() < 2:
        return np.ones((1, len(truth)), bool)
    blocks = deal_blocks(has_objects)
    return blocks != np.arange(-1, blocks.max() + 1)[:, None]
