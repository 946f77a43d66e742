"""Labels for unlabelled images, from their frozen features and those of the labelled ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from mmconsistent.classification.inference import unit_rows

ROUNDS = (0.1, 0.2, 0.3, 0.5, 0.7, 0.9)  # the share of each class that is trusted, round by round
FEW_LABELS = 10  # a class; the next two constants are for this many or fewer
LEAST_LABELED_WEIGHT = 0.3  # of the trusted pseudo labels' weight
RIDGE = 0.003
SHARPNESS = 10.0  # turns least-squares scores, which lie near 0 to 1, into logits


class Teacher(NamedTuple):
    """A least-squares classifier on the principal components of all the images, labelled or not."""

    components: int  # raised to twice the classes
    whitening: float  # each component is divided by its variance to this power


# One sees fine detail, at its natural scale. The other sees the main directions, with nearly equal say.
TEACHERS = (Teacher(384, 0.0), Teacher(96, 0.5))


def pseudo_labels(
    labeled: np.ndarray, labels: np.ndarray, pool: np.ndarray, teachers: Sequence[Teacher] = TEACHERS
) -> np.ndarray:
    """(M,) a class for each row of ``pool`` (M, D), or −1 where the teachers are least sure.

    The teachers learn ``labeled`` (N, D) and ``labels`` (N,). In each round their answers are averaged, and they learn
    again with a larger share of the surest ones.
    """
    classes, known = np.unique(labels, return_inverse=True)
    views = _views(np.concatenate([labeled, pool]), teachers, len(classes))
    guessed, plenty = np.full(len(pool), -1), label_plenty(labels)
    for share in ROUNDS:
        labeled_weight = max(1.0, plenty * LEAST_LABELED_WEIGHT * (guessed >= 0).sum() / len(known))
        weights = np.concatenate([np.full(len(known), labeled_weight), guessed >= 0])
        targets = np.concatenate([known, guessed.clip(min=0)])
        answers = [_least_squares(view, targets, weights, RIDGE / plenty)[len(known) :] for view in views]
        probabilities = np.mean(answers, axis=0)
        guessed = probabilities.argmax(axis=1)
        guessed[probabilities.max(axis=1) < class_thresholds(probabilities, share)[guessed]] = -1
    return np.where(guessed >= 0, classes[guessed], -1)


def label_plenty(labels: np.ndarray) -> float:
    """How many times ``FEW_LABELS`` the mean class has, from 1 up. The more labels, the less guesses may count."""
    return max(1.0, len(labels) / len(np.unique(labels)) / FEW_LABELS)


def class_thresholds(probabilities: np.ndarray, share: float) -> np.ndarray:
    """(C,) the confidence that ``share`` of the rows given to each class reach, so that no easy class takes over."""
    confidence, guessed = probabilities.max(axis=1), probabilities.argmax(axis=1)
    thresholds = np.ones(probabilities.shape[1])
    for label in np.unique(guessed):
        thresholds[label] = np.quantile(confidence[guessed == label], 1 - share)
    return thresholds


def _views(features: np.ndarray, teachers: Sequence[Teacher], class_count: int) -> list[np.ndarray]:
    from sklearn.decomposition import PCA

    counts = [min(max(teacher.components, 2 * class_count), *features.shape) for teacher in teachers]
    standardised = (features - features.mean(axis=0)) / features.std(axis=0).clip(min=1e-6)
    components = PCA(max(counts), svd_solver="randomized", iterated_power=2, random_state=0).fit_transform(standardised)
    variances = components.var(axis=0) + 1e-12
    # The added variance keeps whitening from raising the faintest components, which are noise.
    damped = variances + variances[len(variances) // 6]
    return [
        unit_rows(components[:, :count] / damped[:count] ** teacher.whitening)
        for teacher, count in zip(teachers, counts, strict=True)
    ]


def _least_squares(view: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    """(rows, C) probabilities from ridge regression on one-hot targets, in which every class weighs the same."""
    from sklearn.linear_model import Ridge

    used, totals = weights > 0, np.bincount(targets, weights)
    balanced = (weights / totals[targets] / len(totals))[used]
    ridge = Ridge(penalty).fit(view[used], np.eye(len(totals), dtype=view.dtype)[targets[used]], balanced)
    return softmax(SHARPNESS * ridge.predict(view), axis=1)
