"""The score threshold of each class, from however little evidence the validation images hold."""

import numpy as np
from scipy.special import expit, softmax

UNSCORED_THRESHOLD = 0.5  # where no object at all was found

_LOGITS = np.linspace(-7, 7, 701)
_THRESHOLDS = expit(_LOGITS)
# Both were chosen on simulated detectors, like those in tests/detection/test_thresholds.py.
_WEIGHT_OF_A_HIT = 2.0
_CLASS_SPREAD = 0.45  # how far, in logits, a class's best threshold is expected to lie from the common one


def choose_thresholds(scores: np.ndarray, labels: np.ndarray, hits: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """(C,) thresholds for a high F1 on unseen images.

    The threshold with the best F1 on a few images is the score of their weakest hit, which unseen objects often fall
    below. So each threshold gets a weight that grows with its F1, the more steeply the more objects were found, and
    the weighted median is taken: the middle of a range of equally good thresholds. That is done for all classes
    together, and then for each class with the common threshold as its prior.

    Args:
        scores, labels, hits: (K,) of the detections; ``hits`` says which found an object.
        objects: (C,) how many each class has.
    """
    if not hits.any():
        return np.full(len(objects), UNSCORED_THRESHOLD)
    found, kept = (_counts_above(scores[rows], labels[rows], len(objects)) for rows in (hits, slice(None)))  # (C, T)
    even_in_score = np.log(_THRESHOLDS * (1 - _THRESHOLDS))
    common = _median_logit(even_in_score + _evidence(found.sum(0), kept.sum(0) + objects.sum()))
    near_common = -0.5 * ((_LOGITS - common) / _CLASS_SPREAD) ** 2
    return expit(_median_logit(near_common + _evidence(found, kept + objects[:, None]))).round(4)


def _counts_above(scores: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    counts = np.zeros((class_count, len(_THRESHOLDS) + 1))
    np.add.at(counts, (labels, np.searchsorted(_THRESHOLDS, scores, side="right")), 1)
    return counts[:, ::-1].cumsum(1)[:, ::-1][:, 1:]


def _evidence(found: np.ndarray, kept_and_objects: np.ndarray) -> np.ndarray:
    """(..., T) log weights. F1 counts against its best, so a weak detector's hits weigh as much as any."""
    f1 = 2 * found / kept_and_objects.clip(min=1)
    return _WEIGHT_OF_A_HIT * found[..., :1] * f1 / f1.max(-1, keepdims=True).clip(min=1e-9)


def _median_logit(log_weights: np.ndarray) -> np.ndarray:
    return _LOGITS[(softmax(log_weights, -1).cumsum(-1) >= 0.5).argmax(-1)]
