"""Thresholds chosen on a few images of a simulated detector, and judged on many others."""

import numpy as np
import pytest
from scipy.special import expit

from mmconsistent.scoring.thresholds import choose_thresholds

OBJECTS_PER_IMAGE = np.array([2, 1, 0.5, 0.25])
GRID = np.arange(1, 200) / 200
# The mean logit of a hit and of a false box, their deviation, and false boxes for each object.
DETECTORS = {
    "calibrated": (2, -2, 0.8, 1),
    "almost no false boxes": (2, -1.5, 0.8, 0.1),
    "scores run low": (-1.1, -2.6, 0.4, 3),
    "scores run high": (4, 0, 1, 1),
}


def detections(detector, images, rng, class_shifts=(0, 0, 0, 0)):
    hit_logit, false_logit, deviation, false_share = DETECTORS[detector]
    objects = rng.poisson(images * OBJECTS_PER_IMAGE)
    counts = np.concatenate([rng.binomial(objects, 0.97), rng.poisson(images * OBJECTS_PER_IMAGE * false_share)])
    labels, hits = np.repeat([0, 1, 2, 3] * 2, counts), np.repeat([True] * 4 + [False] * 4, counts)
    scores = expit(rng.normal(np.where(hits, hit_logit, false_logit) + np.array(class_shifts)[labels], deviation))
    return scores[scores > 0.05], labels[scores > 0.05], hits[scores > 0.05], objects


def f1_curves(scores, labels, hits, objects):
    kept = (labels == np.arange(4)[:, None, None]) & (scores >= GRID[:, None])  # (classes, thresholds, boxes)
    return 2 * (kept & hits).sum(2) / (kept.sum(2) + objects[:, None]).clip(min=1)


def best_f1_thresholds(*found):
    return GRID[::-1][f1_curves(*found)[:, ::-1].argmax(1)]


def lost_f1(choose, detector, images, **options):
    """(draws, classes) how far each class stays below its best possible F1 on unseen images."""
    rng = np.random.default_rng(0)
    unseen = f1_curves(*detections(detector, 2000, rng, **options))
    chosen = np.array([choose(*detections(detector, images, rng, **options)) for _ in range(100)])
    return unseen.max(1) - unseen[np.arange(4), np.abs(chosen[..., None] - GRID).argmin(2)]


@pytest.mark.parametrize("detector", DETECTORS)
def test_thresholds_from_four_images_hold_on_unseen_ones(detector):
    lost = lost_f1(choose_thresholds, detector, images=4)
    assert lost.mean() < 0.02
    assert lost.max() < 0.2
    assert lost_f1(best_f1_thresholds, detector, images=4).mean() > 0.1


def test_with_evidence_each_class_gets_its_own():
    lost = lost_f1(choose_thresholds, "calibrated", images=200, class_shifts=(1.5, 0, -1, -2))
    assert lost.mean(0).max() < 0.04


def test_a_class_that_was_never_seen_gets_the_common_threshold():
    scores, labels, hits, objects = detections("scores run low", 50, np.random.default_rng(0))
    thresholds = choose_thresholds(scores, labels, hits, np.append(objects, 0))
    assert thresholds[:4].min() <= thresholds[4] <= thresholds[:4].max() < 0.2
