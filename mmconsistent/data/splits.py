"""Seeded splits, and a hash that tells whether two runs used the same one."""

import hashlib
import json
import os
from fractions import Fraction
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

from mmconsistent.data.classification_set import ClassificationSet
from mmconsistent.data.detection_set import DetectionSet
from mmconsistent.data.images import PathList
from mmconsistent.errors import UserError

# Every draw uses RandomState: NumPy promises that its stream never changes, which it does not for Generator.


def draw_fold(count: int, percent: float, fold: int) -> np.ndarray:
    """The sorted positions of the labelled images among ``count``, as Soft Teacher and Consistent-Teacher draw them.

    Within a fold, a smaller percentage is a subset of a larger one.
    """
    if not 0 < percent <= 100:
        raise UserError(f"The labelled percentage must be above 0 and at most 100, not {percent}.")
    if not 0 <= fold < 2**32:
        raise UserError(f"The fold seeds the draw and must be between 0 and {2**32 - 1}, not {fold}.")
    labelled = Fraction(str(percent)) * count // 100  # in floats, 29% of 100 would be 28
    if labelled < 1:
        raise UserError(f"{percent:g}% of {count} images is less than one image. Use a larger percentage.")
    return np.sort(np.random.RandomState(fold).permutation(count)[:labelled])


def stratified_fold(
    labels: ArrayLike, folds: int, fold: int, seed: int = 0, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Sorted training and validation positions of one fold, 0 to ``folds - 1``, with each class dealt evenly.

    Samples with one id in ``groups`` stay together. A class with a single group stays in training in every fold.
    """
    labels = np.asarray(labels)
    if folds < 2 or not 0 <= fold < folds:
        raise UserError(f"Fold {fold} of {folds} does not exist: use at least 2 folds, and count them from 0.")
    groups = np.arange(len(labels)) if groups is None else groups
    sizes = np.bincount(groups)
    order = np.random.RandomState(seed).permutation(len(labels))
    order = order[np.lexsort((-sizes[groups[order]], labels[order]))]
    firsts = order[np.sort(np.unique(groups[order], return_index=True)[1])]  # a group counts for one class
    fold_of, totals = np.full(len(sizes), -1), [0] * folds
    for _, members in groupby(firsts.tolist(), labels.__getitem__):
        own, class_groups = [0] * folds, groups[list(members)].tolist()
        for group in class_groups if len(class_groups) > 1 else ():
            fold_of[group] = emptiest = min(zip(own, totals, range(folds), strict=True))[2]
            own[emptiest] += sizes[group]
            totals[emptiest] += sizes[group]
    in_val = fold_of[groups] == fold
    if not in_val.any():
        raise UserError(
            f"{len(labels)} images, in {len(firsts)} groups of like images, are too few for {folds} folds. "
            "Add images or give a validation set."
        )
    return np.flatnonzero(~in_val), np.flatnonzero(in_val)


def split_hash(*parts: DetectionSet | ClassificationSet | PathList | None) -> str:
    """Twelve hex digits over the parts' file names, classes and labels, in order. Folder names do not count."""
    digest = hashlib.sha256()
    for part in parts:
        paths = part.paths if isinstance(part, DetectionSet | ClassificationSet) else part or PathList()
        names = [path.rpartition(os.sep)[2] for path in paths]
        digest.update(json.dumps([names, getattr(part, "classes", None)]).encode())
        arrays = []
        if isinstance(part, DetectionSet):
            arrays = [part.offsets, part.boxes, part.labels, part.crowd]
        elif isinstance(part, ClassificationSet):
            arrays = [part.labels] if part.crops is None else [part.labels, part.crops]
        for array in arrays:
            digest.update(array.astype("<f8").tobytes())
    return digest.hexdigest()[:12]
